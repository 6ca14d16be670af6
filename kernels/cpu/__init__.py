"""The `cpu` device and the refiner, in C++."""
