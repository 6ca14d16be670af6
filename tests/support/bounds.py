"""What a launch may touch."""

import numpy as np
import torch

GRID_LIMITS = (2**31 - 1, 65535, 65535)


def whole_grid(grid):
    grid = (*grid, 1, 1)[:3]
    if not all(0 < size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise ValueError(f"no GPU launches a grid of {grid}")
    return grid


def extent(tensor):
    if not tensor.numel():
        return tensor.data_ptr(), tensor.data_ptr()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


def checker(arguments):
    starts, ends = np.array(sorted(extent(each) for each in arguments if isinstance(each, torch.Tensor)), np.uint64).T
    ends = np.maximum.accumulate(ends)

    def check(addresses, size):
        owners = np.searchsorted(starts, addresses, "right") - 1
        if ((owners < 0) | (addresses + size > ends[owners]) | (addresses % size != 0)).any():
            raise IndexError("an access is misaligned, or outside the launch's tensors")

    return check
