"""Quantizes rotated weight vectors to codebook codes, with error feedback where their inputs' covariance is known.

One code stands for `dims` weights, and 64 codes make a tile. The error feedback is GPTQ's (Frantar et al., 2022), a
code at a time: the weights that are not yet coded make up for each code's error, as far as their inputs predict that
code's inputs. A vector's tail is searched as one more tile, which zeros fill up.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rapidmoe.convert.codebooks import Codebook
from rapidmoe.kernels.cpu import _native
from rapidmoe.weights.planes import OCTET_CODES, TILE_CODES, tail_weights, tile_bytes

_MIN_SCALE = 1e-20  # This keeps a vector of zeros from being divided by zero.


class Quantized(NamedTuple):
    """Holds quantized vectors, one in each row."""

    codes: Tensor  # The shape is [vectors, bytes of one vector].
    scales: Tensor  # The shape is [vectors].
    values: Tensor  # These are what the codes and scales decode to, with the shape [vectors, hidden].


def feedback_matrix(covariance: Tensor, codebook: Codebook) -> Tensor:
    """Returns a matrix whose entry [i, j] says how much of weight i's error to subtract from a later weight j.

    Both axes are in search order, and are padded to whole tiles. `covariance` is that of the inputs which the weights
    multiply.
    """
    hidden = len(covariance)
    dims = codebook.dims
    codes = hidden // dims
    order = _search_order(hidden, dims)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance[order][:, order].double()))
    rows_by_code = torch.linalg.cholesky(inverse, upper=True).reshape(codes, dims, hidden)
    # GPTQ divides each row of the factor by its diagonal entry. Here a code's rows are divided by their diagonal block.
    diagonal_blocks = rows_by_code.view(codes, dims, codes, dims).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    feedback: Tensor = torch.linalg.solve_triangular(diagonal_blocks, rows_by_code, upper=True)
    padding = -hidden % (TILE_CODES * dims)
    return pad(feedback.reshape(hidden, hidden).float(), (0, padding, 0, padding))


def quantize(stream: _native.Stream, vectors: Tensor, codebook: Codebook, feedback: Tensor | None = None) -> Quantized:
    """Quantizes each row of `vectors`, on the torch device that holds them. On the CPU, `stream` runs the search.

    `feedback` comes from `feedback_matrix`. Without it, no code makes up for the errors of earlier ones.
    """
    count, hidden = vectors.shape
    tile_weights = TILE_CODES * codebook.dims
    tiles = -(-hidden // tile_weights)
    # Dividing by its scale brings each vector to the size that the codebook's integer entries were designed for.
    scales = torch.linalg.vector_norm(vectors, dim=1) * (codebook.step / hidden**0.5)
    # The search wants [hidden, vectors], with the number of vectors padded.
    targets = _to_search_layout(vectors / scales.clamp_min(_MIN_SCALE)[:, None], codebook.dims)

    padded_count = targets.shape[1]
    codes = vectors.new_empty(tiles, padded_count, tile_bytes(codebook.dims), dtype=torch.uint8)
    chosen = torch.empty_like(targets)
    errors = torch.empty_like(targets[:tile_weights])
    searcher = _TileSearcher(stream, codebook, vectors.device)
    for tile in range(tiles):
        current = slice(tile * tile_weights, (tile + 1) * tile_weights)
        later = slice(current.stop, None)
        # The search feeds errors forward within the tile, and one matrix product then feeds them to all later tiles.
        tile_feedback = None if feedback is None else feedback[current, current].contiguous()
        searcher.search(targets[current], tile_feedback, codes=codes[tile], chosen=chosen[current], errors=errors)
        if feedback is not None:
            targets[later].addmm_(feedback[current, later].T, errors, alpha=-1)

    stored_order = _search_order(hidden, codebook.dims).argsort()
    return Quantized(
        codes=_as_stored(codes[:, :count].transpose(0, 1), hidden, codebook.dims),
        scales=scales,
        values=chosen[stored_order, :count].T.contiguous() * scales[:, None],
    )


class _TileSearcher:
    """Runs the codebook search in C++ for tensors on the CPU, and in Triton for tensors on a GPU."""

    def __init__(self, stream: _native.Stream, codebook: Codebook, torch_device: torch.device) -> None:
        self._stream = stream
        self._entries = torch.from_numpy(codebook.entries).to(torch_device)

    def search(
        self, targets: Tensor, feedback: Tensor | None, *, codes: Tensor, chosen: Tensor, errors: Tensor
    ) -> None:
        """Codes one tile of every vector. It writes the codes, the values that they decode to, and their errors.

        `targets`, `chosen` and `errors` are [weight of the tile, vector], and `codes` is [vector, byte]. `feedback` is
        the tile's own block of the feedback matrix, or None for no error feedback.
        """
        if targets.is_cpu:
            _native.search(
                self._stream,
                self._entries.numpy(),
                targets.numpy(),
                None if feedback is None else feedback.numpy(),
                codes.numpy(),
                chosen.numpy(),
                errors.numpy(),
            )
        else:
            # A host without a GPU need not have Triton.
            from rapidmoe.kernels.cuda.search import search

            search(self._entries, targets, feedback, codes=codes, chosen=chosen, errors=errors)


def _search_order(hidden: int, dims: int) -> Tensor:
    """Returns the indices of a vector's weights, code by code.

    One code's weights lie 64 apart within a tile, and 8 apart within an octet of the tail.
    """
    in_tiles, in_tail = torch.arange(hidden).tensor_split([hidden - tail_weights(dims, hidden)])
    return torch.cat(
        [in_tiles.view(-1, dims, TILE_CODES).mT.flatten(), in_tail.view(-1, dims, OCTET_CODES).mT.flatten()]
    )


def _to_search_layout(vectors: Tensor, dims: int) -> Tensor:
    """Returns the vectors as [weight in search order, vector]. Zeros fill the last tile and the search's lanes."""
    count, hidden = vectors.shape
    tail_start = hidden - tail_weights(dims, hidden)
    targets = vectors.new_zeros(hidden + -hidden % (TILE_CODES * dims), count + -count % _native.SEARCH_ROWS)
    by_weight = vectors.T.contiguous()
    for weights, codes in ((slice(tail_start), TILE_CODES), (slice(tail_start, hidden), OCTET_CODES)):
        source = by_weight[weights].view(-1, dims, codes, count)
        targets[weights].view(-1, codes, dims, targets.shape[1])[..., :count] = source.transpose(1, 2)
    return targets


def _as_stored(tiles: Tensor, hidden: int, dims: int) -> Tensor:
    """Joins the search's `tiles` [vectors, tiles, bytes] into coded vectors. A last, partial tile becomes a tail."""
    tail_codes = tail_weights(dims, hidden) // dims
    if not tail_codes:
        return tiles.flatten(1)
    entry_bytes, flip_bytes = tiles[:, -1].tensor_split([TILE_CODES // 2], 1)
    entries = torch.cat([entry_bytes & 15, entry_bytes >> 4], 1)
    bit_numbers = torch.arange(8, dtype=torch.uint8, device=tiles.device)[:, None]
    planes = (flip_bytes.reshape(-1, dims - 1, 1, 8) >> bit_numbers & 1).flatten(2)
    flips = (planes << bit_numbers[: dims - 1]).sum(1, dtype=torch.uint8)
    by_octet = [torch.unflatten(each[:, :tail_codes], 1, (-1, OCTET_CODES)) for each in (entries, flips)]
    nibbles = torch.cat(by_octet, 2).flatten(1)
    return torch.cat([tiles[:, :-1].flatten(1), nibbles[:, 0::2] | nibbles[:, 1::2] << 4], 1)
