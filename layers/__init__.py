"""Holds the kinds of layer that models are built from. Importing them does not load torch."""
