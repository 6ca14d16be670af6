"""The process that holds one NUMA node's residuals and refines from them."""
