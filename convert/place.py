"""Where a conversion's tensors are held."""

import logging

import numpy as np
import torch

from rapidmoe.convert.codebooks import BASE, RESIDUAL
from rapidmoe.convert.host import local_host
from rapidmoe.convert.quantize import feedback_matrix, quantize
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.reference.device import HOST
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)


def checked_place(gpu: str | None) -> torch.device:
    """That GPU, if its codebook search agrees with the CPU's. A wrong code would show only after hours."""
    if gpu is None:
        return HOST
    try:
        _check_search(place := Gpu(gpu).device)
    except Exception as error:  # Triton's compiler and the C compiler that it calls raise many kinds
        log.warning("Converting on the CPU, because %s failed: %s", gpu, error)
        return HOST
    log.info("Converting on %s.", gpu)
    return place


def _check_search(place: torch.device) -> None:
    stream, normal = local_host().stream, np.random.default_rng(0).standard_normal((272, 256), np.float32)
    vectors, mixing = torch.from_numpy(normal).tensor_split([16])
    for book in (BASE, RESIDUAL):
        for feedback in (None, feedback_matrix(mixing @ mixing.T / 256 + torch.eye(256), book)):
            found = quantize(stream, vectors.to(place), book, None if feedback is None else feedback.to(place))
            same = (found.codes.cpu() == quantize(stream, vectors, book, feedback).codes).all(1)
            if same.sum() < len(same) - 2:  # a near tie may fall the other way
                raise RapidMoEError("its codebook search is wrong")
