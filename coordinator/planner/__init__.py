"""Decides which process holds which layers. It works on integers, and loads no weights."""
