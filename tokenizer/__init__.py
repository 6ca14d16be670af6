"""Turns text into tokens: a model's tokenizer, chat templates, end tokens and sampling defaults."""
