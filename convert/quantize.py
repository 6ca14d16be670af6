"""Quantizes rotated weight vectors to codebook codes, with error feedback where their inputs' covariance is known.

One code stands for `dims` weights, and 64 codes make a tile. The error feedback is GPTQ's (Frantar et al., 2022), a
code at a time: the weights that are not yet coded make up for each code's error, as far as their inputs predict that
code's inputs. A vector's tail is searched as one more tile, which zeros fill up.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rapidmoe.convert.codebooks import Codebook
from rapidmoe.convert.products import Multiplier, in_floats
from rapidmoe.kernels.cpu import _native
from rapidmoe.weights.planes import OCTET_CODES, TILE_CODES, Code

_MIN_SCALE = 1e-20  # This keeps a vector of zeros from being divided by zero.


class Quantized(NamedTuple):
    """Holds quantized vectors, one in each row."""

    codes: Tensor  # The shape is [vectors, bytes of one vector].
    scales: Tensor  # The shape is [vectors].
    values: Tensor  # These are what the codes and scales decode to, with the shape [vectors, hidden].


class TileFeedback(NamedTuple):
    """Says how much of each earlier weight's error a weight of one tile loses before it is coded."""

    within: Tensor  # [to, from]: both are the tile's weights, code by code
    from_earlier: Callable[[Tensor], Tensor] | None  # It takes the errors of all earlier tiles, if there are any.


def error_feedback(covariance: Tensor, codebook: Codebook, multiplier: Multiplier = in_floats) -> list[TileFeedback]:
    """Returns the feedback for each tile. `covariance` is that of the inputs which the weights multiply."""
    hidden = len(covariance)
    dims = codebook.code.dims
    codes = hidden // dims
    order = _search_order(hidden, codebook.code)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance[order][:, order].double()))
    rows_by_code = torch.linalg.cholesky(inverse, upper=True).reshape(codes, dims, hidden)
    # GPTQ divides each row of the factor by its diagonal entry. Here a code's rows are divided by their diagonal block.
    diagonal_blocks = rows_by_code.view(codes, dims, codes, dims).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    factors = torch.linalg.solve_triangular(diagonal_blocks, rows_by_code, upper=True).reshape(hidden, hidden).float()

    tile_weights = codebook.code.tile_weights
    padding = -hidden % tile_weights
    factors = pad(factors.T, (0, padding, 0, padding))  # [to, from]
    by_column = _search_order(hidden + padding, codebook.code).argsort()
    feedback = []
    for start in range(0, hidden, tile_weights):
        tile = slice(start, start + tile_weights)
        from_earlier = multiplier(factors[by_column[tile]][:, by_column[:start]]) if start else None
        feedback.append(TileFeedback(within=factors[tile, tile].contiguous(), from_earlier=from_earlier))
    return feedback


def quantize(
    stream: _native.Stream, vectors: Tensor, codebook: Codebook, feedback: list[TileFeedback] | None = None
) -> Quantized:
    """Quantizes each row of `vectors`, on the torch device that holds them. On the CPU, `stream` runs the search.

    `feedback` comes from `error_feedback`. Without it, no code makes up for the errors of earlier ones.
    """
    count, hidden = vectors.shape
    code = codebook.code
    # Dividing by its scale brings each vector to the size that the codebook's integer entries were designed for.
    scales = torch.linalg.vector_norm(vectors, dim=1) * (codebook.step / hidden**0.5)
    weights = _as_tiles(vectors / scales.clamp_min(_MIN_SCALE)[:, None], code)
    padded_count, tiles, _ = weights.shape
    codes = vectors.new_empty(tiles, padded_count, code.tile_bytes, dtype=torch.uint8)
    errors = torch.empty_like(weights)
    entries = torch.from_numpy(codebook.entries).to(vectors.device)
    for tile in range(tiles):
        # One matrix product feeds in the errors of all earlier tiles, and the search those within the tile.
        within, from_earlier = feedback[tile] if feedback else (None, None)
        if from_earlier:
            weights[:, tile] -= from_earlier(errors[:, :tile].flatten(1))
        _search(stream, entries, tile, weights, within, codes=codes[tile], errors=errors)
    return Quantized(
        codes=_as_stored(codes[:, :count].transpose(0, 1), hidden, code),
        scales=scales,
        values=_as_vectors(weights[:count], hidden, code).mul_(scales[:, None]),
    )


def _search(
    stream: _native.Stream,
    entries: Tensor,
    tile: int,
    weights: Tensor,
    feedback: Tensor | None,
    *,
    codes: Tensor,
    errors: Tensor,
) -> None:
    """Codes one tile of every vector, in C++ or on a GPU in Triton, and replaces its `weights` by the coded ones.

    `weights` and `errors` are [vector, tile, weight], and `codes` is [vector, byte].
    """
    if weights.is_cpu:
        factors = None if feedback is None else feedback.numpy()
        _native.search(stream, entries.numpy(), tile, weights.numpy(), factors, codes.numpy(), errors.numpy())
    else:
        # A host without a GPU need not have Triton.
        from rapidmoe.kernels.cuda.search import search

        search(entries, tile, weights, feedback, codes=codes, errors=errors)


def _search_order(hidden: int, code: Code) -> Tensor:
    """Returns the indices of a vector's weights, code by code.

    One code's weights lie 64 apart within a tile, and 8 apart within an octet of the tail.
    """
    in_tiles, in_tail = torch.arange(hidden).tensor_split([hidden - code.tail_weights(hidden)])
    return torch.cat(
        [in_tiles.view(-1, code.dims, TILE_CODES).mT.flatten(), in_tail.view(-1, code.dims, OCTET_CODES).mT.flatten()]
    )


def _as_tiles(vectors: Tensor, code: Code) -> Tensor:
    """Returns the vectors as [vector, tile, weight]. Zeros widen a tail to a tile, and fill the search's lanes."""
    count, hidden = vectors.shape
    if tail_weights := code.tail_weights(hidden):
        whole, tail = vectors.tensor_split([-tail_weights], 1)
        by_dim = tail.reshape(count, -1, code.dims, OCTET_CODES).transpose(1, 2).flatten(2)
        vectors = torch.cat([whole, pad(by_dim, (0, TILE_CODES - by_dim.shape[2])).flatten(1)], 1)
    if padding := -count % _native.SEARCH_ROWS:
        vectors = pad(vectors, (0, 0, 0, padding))
    return vectors.contiguous().view(len(vectors), -1, code.tile_weights)


def _as_vectors(tiles: Tensor, hidden: int, code: Code) -> Tensor:
    """Undoes `_as_tiles`, and returns [vector, hidden]."""
    tail_codes = code.tail_weights(hidden) // code.dims
    if not tail_codes:
        return tiles.flatten(1)
    by_dim = tiles[:, -1].view(len(tiles), code.dims, -1, OCTET_CODES)[:, :, : tail_codes // OCTET_CODES]
    return torch.cat([tiles[:, :-1].flatten(1), by_dim.transpose(1, 2).flatten(1)], 1)


def _as_stored(tiles: Tensor, hidden: int, code: Code) -> Tensor:
    """Joins the search's `tiles` [vectors, tiles, bytes] into coded vectors. A last, partial tile becomes a tail."""
    tail_codes = code.tail_weights(hidden) // code.dims
    if not tail_codes:
        return tiles.flatten(1)
    entry_bytes, flip_bytes = tiles[:, -1].tensor_split([TILE_CODES // 2], 1)
    entries = torch.cat([entry_bytes & 15, entry_bytes >> 4], 1)
    words = [entries]
    if code.sign_planes:
        bit_numbers = torch.arange(8, dtype=torch.uint8, device=tiles.device)[:, None]
        planes = (flip_bytes.reshape(-1, code.sign_planes, 1, 8) >> bit_numbers & 1).flatten(2)
        words.append((planes << bit_numbers[: code.sign_planes]).sum(1, dtype=torch.uint8))
    by_octet = [torch.unflatten(each[:, :tail_codes], 1, (-1, OCTET_CODES)) for each in words]
    nibbles = torch.cat(by_octet, 2).flatten(1)
    return torch.cat([tiles[:, :-1].flatten(1), nibbles[:, 0::2] | nibbles[:, 1::2] << 4], 1)
