"""Translates between a conversation and the model's text: prompts, tool calls, reasoning and grammars."""
