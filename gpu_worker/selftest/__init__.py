"""Tests a GPU before it serves, by comparing the kernels that a model uses with the reference device."""
