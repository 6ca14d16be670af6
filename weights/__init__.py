"""Reads and writes model files: checkpoints, bundles and the formats of their weights."""
