"""Holds one file for each family of models. `common` holds what they share, and finds them."""
