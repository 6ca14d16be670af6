"""The process that holds one NUMA node's residuals, refines from them, and computes the expert cache's misses."""
