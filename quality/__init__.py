"""Measures what a bundle loses against its source, and calibrates its thresholds."""
