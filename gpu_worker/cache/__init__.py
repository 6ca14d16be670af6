"""The expert cache (docs/memory.md). `eviction`, `timelines` and `keeper` decide, without tensors; the rest act."""
