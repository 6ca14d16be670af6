"""Chooses the torch device on which a conversion runs."""

import logging

import numpy as np
import torch

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE, Codebook
from rapidmoe.convert.host import local_host
from rapidmoe.convert.quantize import error_feedback, quantize
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.reference.device import HOST
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)

_TEST_VECTORS = 16
_TEST_HIDDEN = 256
_MAX_DIFFERING_VECTORS = 2  # A near tie between two codes may fall the other way on a GPU.


def choose_torch_device(gpu: str | None) -> torch.device:
    """Returns the named GPU if its codebook search agrees with the CPU's, and otherwise the CPU.

    A `gpu` of None asks for the CPU. Without the check, a wrong code would show only after hours.
    """
    if gpu is None:
        return HOST
    try:
        torch_device = Gpu(gpu).device
        _check_search(torch_device)
    except Exception as error:  # Triton's compiler, and the C compiler that it calls, raise many kinds of error.
        log.warning("Converting on the CPU, because %s failed: %s", gpu, error)
        return HOST
    log.info("Converting on %s.", gpu)
    return torch_device


def _check_search(torch_device: torch.device) -> None:
    """Quantizes random vectors on the device and on the CPU, with each codebook, with and without error feedback."""
    stream = local_host().stream
    normal = np.random.default_rng(0).standard_normal((_TEST_VECTORS + _TEST_HIDDEN, _TEST_HIDDEN), np.float32)
    vectors, mixing = torch.from_numpy(normal).tensor_split([_TEST_VECTORS])
    covariance = mixing @ mixing.T / _TEST_HIDDEN + torch.eye(_TEST_HIDDEN)

    def codes_on(device: torch.device, codebook: Codebook, has_feedback: bool) -> torch.Tensor:
        feedback = error_feedback(covariance.to(device), codebook) if has_feedback else None
        return quantize(stream, vectors.to(device), codebook, feedback).codes.cpu()

    for codebook in (BASE, FIRST_STAGE, SECOND_STAGE):
        for has_feedback in (False, True):
            cpu_codes, device_codes = (codes_on(each, codebook, has_feedback) for each in (HOST, torch_device))
            differing_vectors = (device_codes != cpu_codes).any(dim=1).sum()
            if differing_vectors > _MAX_DIFFERING_VECTORS:
                raise RapidMoEError("its codebook search is wrong")
