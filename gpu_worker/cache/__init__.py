"""The expert cache (docs/memory.md). `eviction`, `timelines` and `allocator` decide, without tensors; the rest act."""
