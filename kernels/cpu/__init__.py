"""Implements the `cpu` device and the refiner, whose kernels are written in C++."""
