"""Recognizes a source's family, and reads what families have in common: keys, tensor names and tensors."""
