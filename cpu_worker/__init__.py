"""The process that holds one NUMA node's residuals and refines from them, and computes the cache's misses."""
