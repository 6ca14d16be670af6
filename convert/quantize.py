"""Codes rotated vectors, with error feedback where their inputs' covariance is known.

Error feedback is GPTQ's (Frantar et al., 2022), a code at a time: each code's error is made up for by the weights not
yet coded, as far as their inputs predict its own.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.convert.codebooks import Codebook
from rapidmoe.kernels.cpu import _native
from rapidmoe.weights.planes import TILE_CODES, tile_bytes


class Quantized(NamedTuple):
    codes: Tensor  # [n, B]
    scales: Tensor  # [n]
    values: Tensor  # [n, H], what they decode to


def _search_order(hidden: int, dims: int) -> Tensor:
    """The coordinates, code by code: a code's weights lie 64 apart within its tile."""
    return torch.arange(hidden).view(-1, dims, TILE_CODES).mT.flatten()


def feedback_matrix(covariance: Tensor, book: Codebook) -> Tensor:
    """[from, to] in search order: how much of one weight's error to take off a later weight."""
    hidden, order = len(covariance), _search_order(len(covariance), book.dims)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance[order][:, order].double()))
    rows = torch.linalg.cholesky(inverse, upper=True).reshape(-1, book.dims, hidden)
    own = rows.view(len(rows), book.dims, len(rows), book.dims).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    feedback: Tensor = torch.linalg.solve_triangular(own, rows, upper=True).reshape(hidden, hidden).float()
    return feedback


def _searcher(stream: _native.Stream, book: Codebook, vectors: Tensor) -> Callable[..., None]:
    """For the device that holds the vectors."""
    if not vectors.is_cpu:
        from rapidmoe.kernels.cuda.search import search

        return partial(search, torch.from_numpy(book.entries).to(vectors.device))

    def on_host(targets: Tensor, feedback: Tensor | None, *outputs: Tensor) -> None:
        within = None if feedback is None else feedback.numpy()
        _native.search(stream, book.entries, targets.numpy(), within, *(output.numpy() for output in outputs))

    return on_host


def quantize(stream: _native.Stream, vectors: Tensor, book: Codebook, feedback: Tensor | None = None) -> Quantized:
    count, hidden = vectors.shape
    size = TILE_CODES * book.dims
    scales = torch.linalg.vector_norm(vectors, dim=1) * (book.step / hidden**0.5)

    # The search wants [weight in search order, vector].
    targets = vectors.new_zeros(hidden // size, TILE_CODES, book.dims, count + -count % _native.SEARCH_ROWS)
    unit = vectors / scales.clamp_min(1e-20)[:, None]
    targets[..., :count] = unit.T.contiguous().view(-1, book.dims, TILE_CODES, count).transpose(1, 2)
    targets = targets.view(hidden, -1)
    chosen, errors = torch.empty_like(targets), torch.empty_like(targets[:size])
    codes = vectors.new_empty(hidden // size, targets.shape[1], tile_bytes(book.dims), dtype=torch.uint8)
    search = _searcher(stream, book, vectors)
    for tile, start in enumerate(range(0, hidden, size)):
        here, later = slice(start, start + size), slice(start + size, None)
        within = None if feedback is None else feedback[here, here].contiguous()
        search(targets[here], within, codes[tile], chosen[here], errors)
        if feedback is not None:
            targets[later].addmm_(feedback[here, later].T, errors, alpha=-1)

    values = chosen[_search_order(hidden, book.dims).argsort(), :count].T.contiguous() * scales[:, None]
    return Quantized(codes[:, :count].transpose(0, 1).flatten(1), scales, values)
