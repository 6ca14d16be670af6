"""Implements the process that holds a NUMA node's residuals, refines from them, and computes expert cache misses."""
