"""Turns the model that the user named into a bundle or a GGUF file on disk."""
