"""Implements the reference device, on which every kernel is slow, obvious torch on float weights.

The tests compare the other devices with it, and the converter runs the source model on it.
"""
