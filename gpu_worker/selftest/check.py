"""Defines a kernel check, which any two devices can run, and the measure by which their results are compared."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Device, Gating, Routing

# A tolerance is the relative error that is allowed in a row. A wrong answer's error is near 1.
FLOAT_TOLERANCE = 1e-4
# Products round their inputs to 8 bits, and attention rounds to bf16.
ROUNDED_TOLERANCE = 0.03
# A whole expert rounds before each of its products, and its worst row can reach 0.05 with random Q4_K.
WHOLE_EXPERT_TOLERANCE = 0.1


class KernelCheck(NamedTuple):
    """Holds a call of one or more device operations, with its operands in host memory.

    Attributes:
        name: The operations' names, for the message if the check fails.
        tolerance: The largest `worst_error` that passes.
        run: Makes the call, given the device and then the operands. It returns a tensor or a tuple of tensors.
        operands: The arguments of `run` after the device.
    """

    name: str
    tolerance: float
    run: Callable[..., Any]
    operands: tuple[Any, ...]

    def uploaded(self, device: Device) -> list[Any]:
        """Returns the operands on a device. Their tensors are copies, because some operations write to them."""

        def upload(operand: Any) -> Any:
            match operand:
                case Tensor():
                    return device.upload(operand.clone())
                case Batch():
                    return operand.map(upload)
                case Routing() | Gating():
                    return type(operand)(*map(upload, operand))
            return operand

        return [upload(operand) for operand in self.operands]

    def results(self, device: Device) -> list[Tensor]:
        """Runs the check on a device, and returns its outputs in host memory."""
        outputs = self.run(device, *self.uploaded(device))
        if not isinstance(outputs, tuple):
            outputs = (outputs,)
        return [device.download(output) for output in outputs]


def worst_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Returns the largest error of any row, relative to the norm of the expected row.

    The error is infinite if there is a NaN, or if a shape or an integer differs.
    """
    worst = 0.0
    for found_tensor, expected_tensor in zip(found, expected, strict=True):
        if found_tensor.shape != expected_tensor.shape:
            return torch.inf
        if not expected_tensor.is_floating_point() and not torch.equal(found_tensor, expected_tensor):
            return torch.inf
        found_rows = _as_rows(found_tensor)
        expected_rows = _as_rows(expected_tensor)
        errors = (found_rows - expected_rows).norm(dim=1) / expected_rows.norm(dim=1).clamp_min(1e-30)
        worst = max(worst, float(errors.nan_to_num(torch.inf).max()))
    return worst


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1).double()
