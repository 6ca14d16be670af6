"""What the launcher and `rapidmoe doctor` learn of one GPU, from a process of its own."""

from msgspec import Struct


class GpuCheckup(Struct, frozen=True):
    device: str
    name: str = ""
    capability: str = ""
    memory_bytes_per_s: float = 0.0  # read plus written, in a large copy
    upload_bytes_per_s: float = 0.0  # over PCIe, from pinned memory
    download_bytes_per_s: float = 0.0
    self_test_s: float = 0.0
    eager_because: str | None = None
    fault: str | None = None  # why it cannot serve
