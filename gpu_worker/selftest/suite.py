"""Lists the kernel checks that a model needs, and the sizes of step at which they run."""

from collections.abc import Iterator

from rapidmoe.gpu_worker.selftest.check import KernelCheck
from rapidmoe.gpu_worker.selftest.expert_checks import ExpertChecks
from rapidmoe.gpu_worker.selftest.layer_checks import LayerChecks
from rapidmoe.gpu_worker.selftest.operands import RandomOperands
from rapidmoe.protocols.plan import KvBits
from rapidmoe.store.model_store import ModelSpec

# A GPU has kernels for steps of up to 8 rows and for longer ones. Dense products also specialize on the row count.
_ROW_COUNTS = (2, 11)
_PRODUCT_ROW_COUNTS = (1, 2, 3, 8, 11)


class KernelChecks:
    """Yields checks on random operands for the device operations that a model uses."""

    def __init__(self, spec: ModelSpec, kv_bits: KvBits = 16) -> None:
        random = RandomOperands()
        self.layers = LayerChecks(spec, kv_bits, random)
        self.experts = ExpertChecks(spec, random)

    def __iter__(self) -> Iterator[KernelCheck]:
        for rows in _PRODUCT_ROW_COUNTS:
            yield from self.layers.products(rows)
        for rows in _ROW_COUNTS:
            yield from self.layers.row_operations(rows)
            yield from self.experts.kernels(rows)
            yield self.experts.hand_off(rows)
        yield self.experts.misses(rows=3)
        yield from self.layers.block_operations(_ROW_COUNTS)
