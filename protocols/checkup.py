"""Defines what the launcher and `rapidmoe doctor` learn about one GPU from a process that tests it."""

from msgspec import Struct


class GpuCheckup(Struct, frozen=True):
    """Holds one GPU's identity, its measured speeds, and the verdict of its self-test."""

    device: str  # This is the name that torch uses, such as "cuda:0".
    name: str = ""
    capability: str = ""
    memory_bytes_per_s: float = 0.0  # This counts the bytes read plus the bytes written in a large copy.
    upload_bytes_per_s: float = 0.0  # This and the next are measured over PCIe, with pinned host memory.
    download_bytes_per_s: float = 0.0
    self_test_s: float = 0.0
    eager_because: str | None = None  # If the GPU must run without CUDA graphs, this says why.
    fault: str | None = None  # If the GPU cannot serve at all, this says why.
