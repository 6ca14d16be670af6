"""Implements n-gram embeddings, which add what a table holds for a token's last few tokens to every residual stream."""

from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rapidmoe.layers.common.kernel_uses import convolution_use
from rapidmoe.layers.common.spec import (
    NO_TOKEN,
    Carried,
    Injection,
    KernelUse,
    LayerSource,
    LazyTensors,
    Recurrent,
    StateSpec,
    Table,
    TensorSpecs,
    matrix,
    require,
    require_whole_groups,
)
from rapidmoe.protocols.keys import Size, SizeOrZero
from rapidmoe.weights.kinds import Kind, block_size
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.quant_types import QUANT_TYPES
from rapidmoe.weights.tensor_spec import TensorSpec, floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device
    from rapidmoe.layers.common.decoder import Layer

Int64 = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

_MAX_TAPS = 16
_NORMS = ("key", "query", "conv")


class NgramHash(Struct, frozen=True, kw_only=True):
    """Maps a token and those before it to rows of a table.

    An n-gram's hash is the XOR of each token's id times the multiplier of its place. The heads are divided equally
    among the n-grams of 2 tokens, of 3, and so on. Each head has its own range of rows, and takes the hash modulo that
    range's size.

    Attributes:
        multipliers: There is one for each token of the longest n-gram, the newest first.
        reset_token: An n-gram does not reach back past this token, which stands in for all that came before it.
    """

    multipliers: tuple[Int64, ...]
    head_sizes: tuple[Int64, ...]
    head_offsets: tuple[Int64, ...]
    reset_token: SizeOrZero

    def __post_init__(self) -> None:
        heads = len(self.head_sizes)
        require(self.longest >= 2, "its n-grams have fewer than 2 tokens")
        require(
            heads == len(self.head_offsets) and heads > 0 and heads % (self.longest - 1) == 0,
            f"its n-gram table has {heads} sizes and {len(self.head_offsets)} offsets for {self.longest - 1} n-grams",
        )
        require(min(self.head_sizes) > 0, "one of its n-gram heads has no rows")

    @property
    def longest(self) -> int:
        """Returns the number of tokens in the longest n-gram."""
        return len(self.multipliers)

    @property
    def rows(self) -> int:
        """Returns the number of rows that the table must have."""
        return max(offset + size for offset, size in zip(self.head_offsets, self.head_sizes, strict=True))

    def pick_rows(self, histories: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns each head's row [T, heads], given each token and then the earlier ones [T, `longest`]."""
        tokens = histories.copy()
        earlier = tokens[:, 1:]
        is_reset = (earlier == self.reset_token) | (earlier == NO_TOKEN)
        earlier[np.logical_or.accumulate(is_reset, axis=1)] = self.reset_token
        hashes = np.bitwise_xor.accumulate(tokens * np.array(self.multipliers, np.int64), axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.head_sizes) // (self.longest - 1), axis=1)
        rows: NDArray[np.int64] = by_head % np.array(self.head_sizes) + np.array(self.head_offsets)
        return rows


class NgramEmbedding(Injection, frozen=True, kw_only=True, tag="ngram"):
    """Declares and runs an n-gram block.

    One matrix, `ngram_input`, turns a token's rows of the table into a key for each stream, and then one value:

        gated = value * sigmoid(signed_sqrt(rms_norm(key) . rms_norm(stream) / sqrt(H)))
        out = gated + silu(convolution(rms_norm(gated)))

    The convolution is causal and depthwise. Its taps are as far apart as the longest n-gram is long.
    """

    hashing: NgramHash
    table_rows: Int64
    row_width: Size
    table_kind: Kind = Kind.Q8_0  # A bundle has the table in this type.
    conv_taps: Size

    def __post_init__(self) -> None:
        require_whole_groups("n-gram table's row size", self.row_width)
        require(
            self.table_kind in QUANT_TYPES and self.row_width % block_size(self.table_kind).weights == 0,
            f"its n-gram table's rows cannot be of type {self.table_kind.name}",
        )
        require(
            self.hashing.rows <= self.table_rows,
            f"its n-gram table has {self.table_rows:,} rows, and its heads need {self.hashing.rows:,}",
        )
        require(
            2 <= self.conv_taps <= _MAX_TAPS,
            f"its n-gram convolution has {self.conv_taps} taps, and not 2 to {_MAX_TAPS}",
        )

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        ops = layer.ops
        tokens = len(x)

        def normalized(name: str, by_stream: "Tensor") -> "Tensor":
            return ops.rms_norm(by_stream, layer.tensors[f"ngram_{name}_norm"], layer.config.norm_eps)

        projected = ops.linear(layer.looked_up("ngrams", carried), layer.matrices["ngram_input"])
        keys, value = projected.view(tokens, self.streams + 1, -1).tensor_split([self.streams], 1)
        queries = normalized("query", x.view(tokens, self.streams, -1))
        gated = ops.similarity_gate(value[:, 0], queries, normalized("key", keys))
        convolved = ops.causal_conv(
            normalized("conv", gated).flatten(1),
            weight=layer.tensors["ngram_conv"],
            state=layer.state["ngram_conv"],
            batch=batch,
            dilation=self.hashing.longest,
        )
        return ops.add(gated.flatten(1), convolved)

    def tensors(self, hidden_size: int) -> TensorSpecs:
        return {
            "ngram_input": matrix((self.streams + 1) * hidden_size, self._table.width),
            "ngram_conv": floats(self.conv_taps, self.channels),
            **{f"ngram_{name}_norm": floats(self.streams, hidden_size) for name in _NORMS},
        }

    def tables(self) -> dict[str, Table]:
        return {"ngrams": self._table}

    def state(self) -> dict[str, StateSpec]:
        return {"ngram_conv": Recurrent(((self.conv_taps - 1) * self.hashing.longest, self.channels))}

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts the projection, three normalised copies, the gated values, their convolution and two sums."""
        return (8 * self.streams + 1) * hidden_size

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the block's tensors, and joins its projections. The convolution is transposed to [taps, channels]."""
        self._check_stored_hash(source)
        keys = source.tensor("ple_key", self.channels, self._table.width)
        value = source.tensor("ple_value", hidden_size, self._table.width)
        conv = source.tensor("ple_conv1d", self.channels, self.conv_taps)
        return {
            "ngram_input": LazyTensor.concatenate([keys, value]),
            "ngram_conv": conv.map(lambda flat: flat.reshape(-1, self.conv_taps).T),
            **{f"ngram_{name}_norm": source.tensor(f"ple_norm_{name}", self.channels) for name in _NORMS},
        }

    @classmethod
    def sample(cls, streams: int, hidden_size: int) -> Self:
        hashing = NgramHash(multipliers=(3, 5, 7), head_sizes=(11, 13), head_offsets=(0, 11), reset_token=0)
        return cls(
            hashing=hashing, table_rows=24, row_width=512, streams=streams, channels=streams * hidden_size, conv_taps=4
        )

    def kernel_uses(self) -> list[KernelUse]:
        """Lists the gate and the convolution for the self-test."""

        def gate(device: "Device", batch: "Batch", state: None, *inputs: "Tensor") -> "Tensor":
            return device.dense.similarity_gate(*inputs)

        hidden_size = self.channels // self.streams
        by_stream = (self.streams, hidden_size)
        return [
            KernelUse(name="similarity_gate", row_shapes=[(hidden_size,), by_stream, by_stream], call=gate),
            convolution_use(self.conv_taps, self.channels, dilation=self.hashing.longest),
        ]

    def _check_stored_hash(self, source: LayerSource) -> None:
        """Refuses a checkpoint whose stored constants are not those that its config implies."""
        constants = {
            "ple_multipliers": self.hashing.multipliers,
            "ple_head_sizes": self.hashing.head_sizes,
            "ple_head_offsets": self.hashing.head_offsets,
        }
        for role, implied in constants.items():
            if source.has(role):
                tensor = source.stored_integers(role, len(implied))
                require(
                    tuple(tensor.read_integers().ravel().tolist()) == implied,
                    f"{tensor.name} in {tensor.path} differs from the values that its config.json implies",
                )

    @property
    def _table(self) -> Table:
        return Table(
            role="per_layer_token_embd",
            spec=TensorSpec(self.table_kind, (self.table_rows, self.row_width)),
            preceding_tokens=self.hashing.longest - 1,
            rows_per_token=len(self.hashing.head_sizes),
            pick_rows=self.hashing.pick_rows,
        )
