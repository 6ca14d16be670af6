"""Holds the stored forms of a model that can be served: a bundle, or a GGUF file as it is."""
