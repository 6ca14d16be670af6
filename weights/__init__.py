"""Reads safetensors and GGUF files, writes a bundle's GGUF files, and defines the formats of quantized weights."""
