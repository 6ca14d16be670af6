"""Holds what blocks share: their declarations, RoPE, the model's config, and the code that loads and runs them."""
