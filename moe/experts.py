"""Defines what a layer asks of its routed experts, and the parts that the recipes' forward passes have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from rapidmoe.moe.profile import RuleName

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Base, Device, Gating, OverlapCallback, PendingMisses, Routing

# A rule takes a layer's scores [T, n] and the thresholds for `refine` [T], and returns those that the rows really get.
Rule: TypeAlias = Callable[["Tensor", "Tensor"], "Tensor"]


def per_token(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Implements the default rule, which judges each row by its own threshold."""
    return thresholds


def named_rule(device: Device, name: RuleName) -> Rule:
    """Returns the rule that a profile names. The averaged one gives rows of equal threshold equal refinement."""
    return device.experts.averaged_thresholds if name == "averaged" else per_token


def no_overlap(out: Tensor) -> Tensor:
    """Implements the `OverlapCallback` of a layer that has nothing to add."""
    return out


class Residency(Protocol):
    """Knows which of a layer's bases are on its device, and in which slots."""

    def submit_misses(
        self, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch
    ) -> PendingMisses | None:
        """Hands the experts whose bases are not on the device to the CPU. Returns None if every base always is.

        x is the router's input, and `inputs` is x as the experts take it, which a recipe may have rotated. `limits` say
        what the CPU refines in those experts: they are thresholds for vectors [T], or the weights of the experts to
        refine whole [T, K].
        """

    def look_up(self, routing: Routing) -> Routing:
        """Replaces each expert by its slot. A miss gets weight 0."""


class _WhollyResident:
    """Implements the `Residency` of a layer that has each base in the slot of its own number."""

    def submit_misses(self, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch) -> None:
        return None

    def look_up(self, routing: Routing) -> Routing:
        return routing


WHOLLY_RESIDENT: Residency = _WhollyResident()


class StreamedRows(NamedTuple):
    """Holds what streamed prefill can compute for some rows before any routed expert has arrived."""

    routing: Routing
    inputs: Tensor  # [T, H]: the rows as the experts take them
    output: Tensor  # [T, H]: the part of the output that needs neither bases nor residuals


class RoutedExperts(Protocol):
    """Computes one layer's routed experts.

    An ordinary step calls the object. Streamed prefill first calls `begin`, which routes the rows and computes what
    needs no base or residual. It calls `refine_fully` as the experts arrive, and last `restore` on the sum.
    """

    @property
    def layer(self) -> int:
        """Returns the layer's index among the MoE layers."""

    @property
    def base(self) -> Base: ...

    @property
    def residency(self) -> Residency: ...

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback = no_overlap) -> Tensor:
        """Routes x, and returns the weighted sum of its experts' outputs plus whatever `overlap` adds."""

    def begin(self, x: Tensor, gating: Gating) -> StreamedRows: ...

    def refine_fully(
        self, x: Tensor, routing: Routing, base_slots: Routing, residual_slots: Routing, residuals: Sequence[Base]
    ) -> Tensor:
        """Computes one expert for each row on the device, from its base and every stage of its residual.

        x [n, H] holds rows of `StreamedRows.inputs`. The three routings are [n, 1]. They give the expert's number, its
        slot in `base` and its slot in each of `residuals`, with its routing weight. The result is [n, H], and weighted.
        """

    def restore(self, out: Tensor) -> Tensor:
        """Brings the experts' output from the space of `StreamedRows.inputs` back to that of the hidden states."""


def add_misses(device: Device, out: Tensor, misses: PendingMisses | None) -> Tensor:
    """Waits for the output of the experts that are not on the device, and adds it to `out`."""
    return device.dense.add(out, misses.join()) if misses else out


def refined_gate_up(
    device: Device, x: Tensor, *, base: Base, base_slots: Routing, residuals: Sequence[Base], residual_slots: Routing
) -> tuple[Tensor, Tensor]:
    """Returns gate and up [T, 1, I] of one expert for each row, from its base plus each stage of its residual.

    `base_slots` and `residual_slots` are routings [T, 1] that name that expert's slot in `base` and in `residuals`.
    """

    def add(rough: Tensor, correction: Tensor) -> Tensor:
        return device.dense.add(rough[:, 0], correction[:, 0])[:, None]

    gate, up = device.experts.base_gate_up(x, base_slots, base)
    for stage in residuals:
        stage_gate, stage_up = device.experts.base_gate_up(x, residual_slots, stage)
        gate = add(gate, stage_gate)
        up = add(up, stage_up)
    return gate, up
