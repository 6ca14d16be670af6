"""Checks the operands of a launch. A kernel takes only addresses, and would read past a tensor that is too small."""

from torch import Tensor


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], strided_rows: bool = False) -> None:
    """Raises ValueError unless the tensor has this shape and is contiguous.

    With `strided_rows`, only each row must be contiguous, as in a slice of a wider matrix.
    """
    packed = tensor[:1] if strided_rows else tensor
    if tensor.shape != shape or not packed.is_contiguous():
        raise ValueError(f"{name} must be a contiguous tensor of shape {shape}, not {tuple(tensor.shape)}")
