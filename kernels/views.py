"""Holds views that the devices share. None of them copies, because a recorded step would not repeat the copy."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

_ALIGNMENT_BYTES = 64


def as_matrices(*tensors: Tensor) -> list[Tensor]:
    """Views tensors of one shape, [T, n] or [T, heads, n], as matrices of one shape.

    Each head becomes a row if the heads of all rows are evenly spaced. In a column slice of a wider projection they
    are not, and there a row's heads stay together.
    """
    evenly_spaced = all(each.ndim == 2 or each.stride(0) == each.shape[1] * each.stride(1) for each in tensors)
    if evenly_spaced or len(tensors[0]) == 1:
        return [each.view(-1, each.shape[-1]) for each in tensors]
    return [each.view(len(each), -1) for each in tensors]


def page_of(cache: Tensor, page: int, rows_per_page: int) -> Tensor:
    """Returns the rows of a KV cache that make up one page."""
    if not 0 <= page < len(cache) // rows_per_page:
        raise IndexError(f"the cache has no page {page}")
    return cache[page * rows_per_page : (page + 1) * rows_per_page]


def packed_bytes(tensors: Sequence[Tensor]) -> int:
    """Returns the size of a buffer from which `cut_like` can cut these tensors."""
    return sum(map(_aligned_bytes, tensors))


def cut_like(buffer: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns consecutive views of a buffer of bytes, with these tensors' types and shapes."""
    starts = accumulate(map(_aligned_bytes, tensors), initial=0)
    pairs = zip(starts, tensors, strict=False)
    return [buffer[start : start + like.nbytes].view(like.dtype).view(like.shape) for start, like in pairs]


def _aligned_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES
