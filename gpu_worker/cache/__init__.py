"""Caches some of the experts' bases on a device that cannot hold them all (docs/internals/expert-cache.md).

`eviction`, `timelines` and `slot_allocator` make the decisions, and use no tensors. `experts` and `copy_thread` carry
them out, and `costs` measures the times that they rest on.
"""
