"""Defines what one layer passes to the next, on one device or between two."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Intermediates(Generic[_Value]):
    """Holds the activations that one layer passes to the next.

    Each value is a float32 array or tensor with a row for each token. An `Intermediates[int]` gives their widths.
    Links, recorded steps and streamed prefill go through the values without naming them.

    Attributes:
        hidden: The hidden states. A model that has several residual streams has them side by side here.
        carried: What else a model's blocks pass on, by the names that they declare. Integers travel as their bits.
    """

    hidden: _Value
    carried: Mapping[str, _Value] = field(default_factory=dict)

    def __iter__(self) -> Iterator[_Value]:
        yield self.hidden
        yield from self.carried.values()

    def with_values(self, values: Iterable[_Result]) -> "Intermediates[_Result]":
        """Returns a record of the same names that holds other values, which come in this one's order."""
        hidden, *carried = values
        return Intermediates(hidden, dict(zip(self.carried, carried, strict=True)))

    def map(self, function: Callable[[_Value], _Result]) -> "Intermediates[_Result]":
        return self.with_values(map(function, self))


def concatenate(
    records: Sequence[Intermediates[_Value]], join: Callable[[list[_Value]], _Value]
) -> Intermediates[_Value]:
    """Returns the rows of each record in turn. `join` is numpy's or torch's function for that."""
    return records[0].with_values(join(list(values)) for values in zip(*records, strict=True))
