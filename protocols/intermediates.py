"""Defines what one layer passes to the next, on one device or between two."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


class Intermediates(NamedTuple, Generic[_Value]):
    """Holds the activations that one layer passes to the next.

    Each field is a float32 array or tensor with a row for each token. An `Intermediates[int]` gives their widths.

    Links, recorded steps and streamed prefill go through the fields without naming them. So a model that passes more
    between its layers adds a field here, and its width in `ModelConfig.intermediate_widths`. The embeddings
    (`store/loading.py`, `convert/observe.py`) must also fill it, and the resume files (`convert/pipeline.py`,
    `quality/sweep.py`) must save it.
    """

    hidden: _Value

    def map(self, function: Callable[[_Value], _Result]) -> "Intermediates[_Result]":
        return Intermediates(*map(function, self))


def concatenate(
    records: Sequence[Intermediates[_Value]], join: Callable[[list[_Value]], _Value]
) -> Intermediates[_Value]:
    """Returns the rows of each record in turn. `join` is numpy's or torch's function for that."""
    return Intermediates(*(join(list(values)) for values in zip(*records, strict=True)))
