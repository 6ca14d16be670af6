"""Divides the layers among the stages of the pipeline."""

from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple


class _Candidate(NamedTuple):
    """Describes a way to divide the remaining layers among the remaining devices. The smaller tuple is the better."""

    loads: list[float]  # It says how full each of those devices is, the fullest first.
    ends: list[int]  # It says where the layers of each end.


@lru_cache(maxsize=256)
def partition_layers(layer_bytes: tuple[int, ...], capacity_bytes: tuple[int, ...]) -> list[range]:
    """Returns a non-empty range of layers for each device, such that the fullest device is as empty as it can be.

    `layer_bytes` has the size of each layer, and `capacity_bytes` the memory of each device in pipeline order. Fullness
    is the ratio of the two. It may exceed 1, so the caller has to check that the layers fit.
    """
    bytes_before = [0, *accumulate(layer_bytes)]
    layer_count = len(layer_bytes)

    def load(device: int, first: int, end: int) -> float:
        return (bytes_before[end] - bytes_before[first]) / max(capacity_bytes[device], 1)

    @cache
    def best(device: int, first: int) -> _Candidate:
        """Returns the best way to divide the layers from `first` on among the devices from `device` on."""
        later_devices = len(capacity_bytes) - 1 - device
        if later_devices == 0:
            return _Candidate(loads=[load(device, first, layer_count)], ends=[layer_count])
        candidates = []
        for end in range(first + 1, layer_count - later_devices + 1):
            rest = best(device + 1, end)
            loads = sorted([load(device, first, end), *rest.loads], reverse=True)
            candidates.append(_Candidate(loads=loads, ends=[end, *rest.ends]))
        return min(candidates)

    ends = best(device=0, first=0).ends
    return [range(first, end) for first, end in pairwise([0, *ends])]
