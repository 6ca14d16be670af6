"""Model files: checkpoints, bundles and the formats of their weights."""
