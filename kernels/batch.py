"""Defines the tensors that tell a device which sequence, position and memory each row of a step belongs to."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from torch import Tensor


class Chunk(NamedTuple):
    """Describes many rows of one sequence, which a device may take through attention together."""

    sequence: int
    rows: slice
    start: int  # the position of the first row


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Describes the T rows of one step, which belong to S sequences. A sequence's rows are consecutive.

    Attributes:
        positions: [T], each row's position in its sequence.
        sequences: [T], the index of each row's sequence.
        row_starts: [S + 1], the first row of each sequence, and then T.
        page_tables: [S, pages], the KV pages of each sequence.
        read_slots: [S], the slot that holds each sequence's recurrent state before the step. -1 stands for zeros.
        write_slots: [S], the slot that receives that state after the step. With -1, the state is dropped. A sequence
            may write the slot that it reads, but none that another sequence of the step reads or writes.
        thresholds: [MoE layers of the model, T], the score from which a row's vectors or experts are refined.
        refined: [T], to which each layer adds the cost of what it refined, in the units of kernels/stages.py.
        urgent: The step only decodes, so its requests overtake prefill at the CPU worker.
        chunks: The long runs of rows, in order. Only a step that is not recorded may list any.
    """

    positions: Tensor
    sequences: Tensor
    row_starts: Tensor
    page_tables: Tensor
    read_slots: Tensor
    write_slots: Tensor
    thresholds: Tensor
    refined: Tensor
    urgent: bool
    chunks: tuple[Chunk, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in _TENSOR_FIELDS]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Batch":
        """Returns a batch that holds other tensors, which come in the order of `tensors`."""
        return replace(self, **dict(zip(_TENSOR_FIELDS, tensors, strict=True)))  # type: ignore[arg-type]

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns a batch in which each tensor is replaced by `move(tensor)`, such as its copy on a device."""
        return self.with_tensors(map(move, self.tensors))


_TENSOR_FIELDS = [field.name for field in fields(Batch) if field.type is Tensor]
