"""Discovers the host's cores, memory and GPUs, and checks that they can serve."""
