"""What a GPU worker asks of its device.

Shapes, here and in the models: T rows in a step, S sequences, H hidden size, E experts, K routed experts a row,
I neurons an expert, D head size. Activations are float32 and indices int32.

No operation's shapes depend on values and only `download` returns one to the host, so a step can be replayed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.router_config import Router
from rapidmoe.protocols.plan import KvBits
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Planes

# Each device keeps these in a layout of its own.
Matrix: TypeAlias = Any
Base: TypeAlias = Any  # numbered slots, each with room for an expert's base or residual
Cache: TypeAlias = Any

# Work that the device can do while the CPU refines. It takes part of a layer's output, and returns it with more added.
OverlapCallback = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Weights:
    """A layer's weights apart from its routed experts, or the head's."""

    matrices: Mapping[str, Matrix]  # for `Device.linear`
    tensors: Mapping[str, Tensor]  # norms, biases and routers, which stay float32


class Gating(NamedTuple):
    """A layer's router."""

    matrix: Tensor  # [E, H]
    bias: Tensor  # [E]
    router: Router


class Routing(NamedTuple):
    experts: Tensor  # [T, K]
    weights: Tensor  # [T, K]; an expert of weight 0 is not computed, and gives zeros


class Verdict(NamedTuple):
    """On whole experts. Each has weight 0 in one of `critical` and `rest`."""

    routing: Routing
    shares: Tensor  # [T, K]: the weights, each over its row's sum
    critical: Routing  # those whose share reaches their row's threshold
    rest: Routing


class Device(Protocol):
    @property
    def graph_rows(self) -> Sequence[int]:
        """The sizes of decode step to record, ascending. One of a size in between is padded."""

    def load_matrix(self, blocks: NDArray[np.uint8]) -> Matrix:
        """From Q8_0 blocks, a row of them per output."""

    def load_base(self, source: ExpertSource) -> Base:
        """Each expert in the slot of its own number."""

    def new_base(self, format: ExpertFormat, slots: int) -> Base: ...

    def fill_base(self, base: Base, slot: int, planes: Planes) -> None:
        """Returns once the slot is whole. Another thread may call it during a step that does not read that slot."""

    def load_array(self, array: NDArray[Any]) -> Tensor: ...

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Cache:
        """One layer's KV pages, of `width` values a token."""

    def upload(self, tensor: Tensor) -> Tensor: ...

    def download(self, tensor: Tensor) -> Tensor:
        """Waits for all that was launched, and raises if any of it failed. Every request must have been joined."""

    def warm_up(self, step: Callable[[], Tensor]) -> None:
        """Get ready for steps like this one. It may be run, but without the refiner."""

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Warm up and record `step`. Each call of the result runs it again on what its input tensors then hold."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Given x [T, heads, inputs], each head has its own run of the matrix's rows."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Along the last axis. `weight` has the shape of a row of x: [n], or [heads, D]."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """x + scale * y"""

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        """sigmoid(x . vector) * y"""

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        """Turn element i of each head of x [T, heads, D] with element i + D / 2, and multiply both by `gain`."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, batch: Batch, scale: float) -> Tensor:
        """Append k and v [T, KV heads, D] to the cache, then attend causally from q [T, heads, D]."""

    def latent_attention(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, cache: Cache, batch: Batch, scale: float
    ) -> Tensor:
        """As `attention`, with one KV head. Its key is latent [T, rank] and then k_rope [T, n]; its value is latent."""

    def route(self, x: Tensor, gating: Gating) -> Routing:
        """The best experts, best first."""

    def arbitrate(self, x: Tensor, gating: Gating, thresholds: Tensor) -> Verdict:
        """Route, and judge the routed experts."""

    def rotate(self, x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
        """Flip signs, then apply an orthonormal Hadamard matrix to each block of 256."""

    def kept_neurons(self, x: Tensor, routing: Routing, owners: Tensor, vectors: Tensor) -> Tensor:
        """The output of n unquantized neurons [n, 3, H], each of the expert that `owners` names."""

    def base_gate_up(self, x: Tensor, routing: Routing, base: Base) -> tuple[Tensor, Tensor]:
        """Rough pre-activations, [T, K, I] each."""

    def activate(self, gate: Tensor, up: Tensor, gain: float) -> Tensor:
        """gain * silu(gate) * up"""

    def score_neurons(
        self, gate: Tensor, up: Tensor, routing: Routing, base: Base, noise: float, gain: float
    ) -> tuple[Tensor, Tensor]:
        """What `activate` returns, and the error that each neuron is expected to add if it is left rough.

        With its vectors' scales sg, su and sd, that is routing weight * sd * sigmoid(gate) *
        sqrt((gate * up)^2 + noise * ((sg * up)^2 + (su * gate)^2)). docs/method.md derives it.
        """

    def averaged_thresholds(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        """Thresholds at which each row of scores [T, units] passes as many as the mean of the sorted rows would."""

    def select(
        self,
        layer: int,
        x: Tensor,
        routing: Routing,
        gate: Tensor,
        up: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        batch: Batch,
    ) -> None:
        """Hand the refiner what reaches its row's threshold: neurons by scores [T, K, I], or experts by [T, K, 1]."""

    def begin_down(self, activations: Tensor, routing: Routing, base: Base) -> Tensor | None:
        """Between `select` and `join`: `base_down` of the neurons that stay rough, if the device gains by it."""

    def join(self, activations: Tensor) -> Tensor:
        """Wait for the refiner, correct the selected `activations` in place, and return the residuals' output."""

    def base_down(self, activations: Tensor, routing: Routing, base: Base, begun: Tensor | None = None) -> Tensor:
        """The weighted sum of the experts' outputs. It finishes what `begin_down` has `begun`."""

    def look_up(self, routing: Routing, table: Tensor) -> Routing:
        """The routing by slots, from a table [E]. An expert whose slot is -1 gets weight 0."""

    def send_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, urgent: bool
    ) -> None:
        """Hand the CPU workers the experts that have no slot, and copy the routing into `noted`.

        They refine by the `limits`: thresholds for neurons [T], or the critical experts' weights [T, K].
        """

    def join_misses(self, batch: Batch) -> Tensor:
        """Wait for those experts' output, and count what was refined for it."""


class InHostMemory:
    """For a device that shares the host's memory and cores, and so has nothing to copy, compile or overlap."""

    graph_rows = range(1, 9)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor

    def download(self, tensor: Tensor) -> Tensor:
        return tensor

    def warm_up(self, step: Callable[[], Tensor]) -> None:
        pass

    def begin_down(self, activations: Tensor, routing: Routing, base: Base) -> Tensor | None:
        return None
