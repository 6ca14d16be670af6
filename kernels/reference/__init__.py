"""Implements the reference device, on which every kernel is slow, obvious torch on float weights.

The tests hold the other devices to it, and the converter runs the source model on it.
"""
