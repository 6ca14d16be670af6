"""Holds the `Device` interface and its three implementations: `cpu`, `cuda` and the reference."""
