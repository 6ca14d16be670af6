"""Implements the indexer of sparse attention (DeepSeek-AI, 2025), which chooses the tokens that a query sees."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from rapidmoe.kernels.sparse import ChosenGroups, EntryCache
from rapidmoe.layers.common.kernel_uses import ramp
from rapidmoe.layers.common.pooling import Pooling
from rapidmoe.layers.common.rope import Rope
from rapidmoe.layers.common.spec import (
    ContextWork,
    Entries,
    KernelUse,
    LayerSource,
    LazyTensors,
    StateSpec,
    TensorSpecs,
    matrix,
    require,
    require_whole_groups,
)
from rapidmoe.protocols.keys import Size, SizeOrZero
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device
    from rapidmoe.layers.common.decoder import Layer

_LAYER_NORM_EPS = 1e-6  # The publishers' code uses this, whatever the config says.
_POOL = "indexer_compressor"
_ROLES = (
    *(f"indexer.{name}" for name in ("attn_q_b", "q_proj", "qk_proj", "q_norm")),
    *(f"indexer.{name}" for name in ("attn_k", "k_norm", "k_norm.bias", "proj")),
    f"{_POOL}_gate",
    f"{_POOL}_ape",
)
_FEW_GROUPS = 5  # The self-test's short context has more groups than this, so some are left out.


class Indexer(Struct, frozen=True, kw_only=True):
    """Declares and runs an indexer for the attention block that embeds it.

    It caches one small key for each group of tokens, which without `pooling` is a single token. A group's score is
    the sum over the heads of relu(query . key), and attention sees the best `top_k` groups. The publishers also
    multiply the scores by positive constants, which are left out because they do not change the order.

    One matrix, `indexer_input`, gives all that is projected from x: any queries, the key, any gates for pooling, and
    any weights of the heads.

    Attributes:
        top_k: How many groups it chooses.
        q_rank: The size of the block's query latent, from which the queries come. With 0 they come from x, and pass an
            RMS norm.
        layer_norm: Each token's key passes a LayerNorm before any pooling. Otherwise a key passes an RMS norm after it.
        head_weights: Each head's part of the score is multiplied by a weight that is projected from x.
        rope: It must be the block's own, if that has one. A pooled key takes the position of its group's first token.
        interleaved_rope: The source's RoPE pairs element 2i with 2i + 1, so its rows are reordered as they are read.
            A source may differ in this between its attention and its indexer.
    """

    heads: Size
    head_dim: Size
    top_k: Size
    q_rank: SizeOrZero
    layer_norm: bool
    head_weights: bool
    rope: Rope | None = None
    interleaved_rope: bool = False
    pooling: Pooling | None = None

    def __post_init__(self) -> None:
        require_whole_groups("indexer's head size", self.head_dim)
        if self.rope is not None:
            rotated = self.rope.dim
            require(rotated <= self.head_dim, f"its indexer's RoPE rotates {rotated} of {self.head_dim} elements")
        if self.pooling is not None:
            require(not self.interleaved_rope, "its indexer has both pooled keys and interleaved RoPE")
            require(not (self.layer_norm and self.pooling.overlapping), "its indexer's LayerNorm spans two groups")

    @property
    def group_tokens(self) -> int:
        return 1 if self.pooling is None else self.pooling.group_tokens

    def chosen_tokens(self, tokens: int) -> int:
        """Returns how many of a context's tokens a row sees."""
        return min(tokens, self.top_k * self.group_tokens)

    def context_work(self, tokens: int) -> ContextWork:
        values = tokens // self.group_tokens * self.head_dim
        return ContextWork(values, self.heads * values)

    def choose(self, layer: "Layer", x: "Tensor", q_latent: "Tensor | None", batch: "Batch") -> ChosenGroups:
        """Caches the step's keys, and returns each row's best groups. `q_latent` [T, `q_rank`] is normalised."""
        ops = layer.ops
        widths = self._input_widths
        projected = ops.linear(x, layer.matrices["indexer_input"])
        parts = dict(zip(widths, projected.split_with_sizes(list(widths.values()), 1), strict=True))

        if self.q_rank:
            assert q_latent is not None
            q = ops.linear(q_latent, layer.matrices["indexer_query_up"]).view(len(x), self.heads, -1)
        else:
            q = parts["queries"].view(len(x), self.heads, -1)
            q = ops.rms_norm(q, layer.tensors["indexer_query_norm"], layer.config.norm_eps)
        if self.rope is not None:
            q = self.rope.apply(layer, q, batch)

        cache = layer.state["indexer_keys"]
        ops.append_entries(self._keys(layer, parts["key"], parts.get("gates"), batch), cache, batch)
        return ChosenGroups(ops.select_entries(q, parts.get("weights"), cache, batch, self.top_k), self.group_tokens)

    def tensors(self, hidden_size: int) -> TensorSpecs:
        tensors = {
            "indexer_input": matrix(sum(self._input_widths.values()), hidden_size),
            "indexer_key_norm": floats(self.head_dim),
        }
        if self.layer_norm:
            tensors["indexer_key_bias"] = floats(self.head_dim)
        if self.q_rank:
            tensors["indexer_query_up"] = matrix(self._query_width, self.q_rank)
        else:
            tensors["indexer_query_norm"] = floats(self.heads, self.head_dim)
        if self.pooling is not None:
            tensors |= self.pooling.tensors(_POOL, self.head_dim)
        return tensors

    def constants(self) -> dict[str, "Tensor"]:
        return {} if self.rope is None else self.rope.constants()

    def state(self) -> dict[str, StateSpec]:
        state: dict[str, StateSpec] = {"indexer_keys": Entries(self.head_dim, self.group_tokens)}
        if self.pooling is not None:
            state |= self.pooling.state(_POOL, self.head_dim)
        return state

    def scratch_floats(self) -> int:
        """Counts the projections, two more copies of the queries and of the key, and the chosen indices."""
        return sum(self._input_widths.values()) + 2 * (self._query_width + self.head_dim) + self.top_k

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds its tensors, and joins the projections of x.

        The roles are the names in GLM's GGUFs. Queries that come from x have `indexer.q_proj` and `indexer.q_norm`, and
        a checkpoint may have them and the key in one matrix, `indexer.qk_proj`.
        """
        tensors = {
            "indexer_input": LazyTensor.concatenate(self._read_input(source, hidden_size)),
            "indexer_key_norm": self._in_rope_order(source.tensor("indexer.k_norm", self.head_dim), heads=1),
        }
        if self.layer_norm:
            bias = source.tensor("indexer.k_norm.bias", self.head_dim)
            tensors["indexer_key_bias"] = self._in_rope_order(bias, heads=1)
        if self.q_rank:
            queries = source.tensor("indexer.attn_q_b", self._query_width, self.q_rank)
            tensors["indexer_query_up"] = self._in_rope_order(queries, self.heads)
        else:
            norm = self._in_rope_order(source.tensor("indexer.q_norm", self.head_dim), heads=1)
            tensors["indexer_query_norm"] = LazyTensor.concatenate([norm] * self.heads)
        if self.pooling is not None:
            tensors |= self.pooling.read(source, _POOL, self.head_dim)
        return tensors

    def skip(self, source: LayerSource) -> None:
        """Lets a source hold its tensors in a layer that does not run it."""
        source.ignore(_ROLES)

    def kernel_uses(self) -> list[KernelUse]:
        """Lists the selection and the steps before it for the self-test."""

        def normalize(device: "Device", batch: "Batch", state: None, key: "Tensor") -> "Tensor":
            weight = ramp(device, 0.5, 2, self.head_dim)
            bias = ramp(device, -1, 1, self.head_dim)
            return device.dense.layer_norm(key, weight, bias, _LAYER_NORM_EPS)

        def select(count: int, device: "Device", batch: "Batch", cache: EntryCache, *inputs: "Tensor") -> "Tensor":
            # Small integers survive rounding to bf16 and add up exactly, so every device must choose alike.
            q, key, weights = (each.round() for each in inputs)
            device.dense.append_entries(key, cache, batch)
            return device.dense.select_entries(q, weights if self.head_weights else None, cache, batch, count)

        uses = [
            KernelUse(
                name="select_entries",
                row_shapes=[(self.heads, self.head_dim), (self.head_dim,), (self.heads,)],
                state=self.state()["indexer_keys"],
                call=partial(select, count),
            )
            for count in sorted({min(_FEW_GROUPS, self.top_k), self.top_k})
        ]
        if self.layer_norm:
            uses.append(KernelUse(name="layer_norm", row_shapes=[(self.head_dim,)], call=normalize))
        if self.pooling is not None:
            uses.append(self.pooling.kernel_use(self.head_dim))
        if self.rope is not None:
            uses.append(self.rope.kernel_use(self.heads, self.head_dim))
            uses.append(self.rope.kernel_use(1, self.head_dim, lag=self.group_tokens - 1))
        return uses

    def sample_choice(self, device: "Device", rows: int) -> ChosenGroups:
        """Chooses every third group for each row. A block's self-test of its attention uses this for `choose`."""
        indices = np.tile(3 * np.arange(self.top_k, dtype=np.int32), (rows, 1))
        return ChosenGroups(device.load_array(indices), self.group_tokens)

    def _keys(self, layer: "Layer", key: "Tensor", gates: "Tensor | None", batch: "Batch") -> "Tensor":
        """Returns [T, head_dim], in which each row that ends a group has that group's key."""
        ops = layer.ops
        norm = layer.tensors["indexer_key_norm"]
        if self.layer_norm:
            key = ops.layer_norm(key, norm, layer.tensors["indexer_key_bias"], _LAYER_NORM_EPS)
        if self.pooling is not None:
            key = self.pooling.apply(layer, _POOL, key, gates, batch)
        if not self.layer_norm:
            key = ops.rms_norm(key, norm, layer.config.norm_eps)
        if self.rope is not None:
            key = self.rope.apply(layer, key[:, None], batch, lag=self.group_tokens - 1)[:, 0]
        return key

    def _read_input(self, source: LayerSource, hidden_size: int) -> list[LazyTensor]:
        """Returns the parts of `indexer_input`, in the order of `_input_widths`."""
        widths = self._input_widths
        parts = []
        if source.has("indexer.qk_proj"):
            joined = source.tensor("indexer.qk_proj", self._query_width + self.head_dim, hidden_size)
            parts.append(self._in_rope_order(joined, self.heads + 1))
        else:
            if "queries" in widths:
                queries = source.tensor("indexer.q_proj", widths["queries"], hidden_size)
                parts.append(self._in_rope_order(queries, self.heads))
            parts.append(self._in_rope_order(source.tensor("indexer.attn_k", widths["key"], hidden_size), heads=1))
        if "gates" in widths:
            parts.append(source.tensor(f"{_POOL}_gate", widths["gates"], hidden_size))
        if "weights" in widths:
            parts.append(source.tensor("indexer.proj", widths["weights"], hidden_size))
        return parts

    def _in_rope_order(self, tensor: LazyTensor, heads: int) -> LazyTensor:
        """Reorders the rows of each head into the pairing that `Rope` uses."""
        if self.rope is None or not self.interleaved_rope:
            return tensor
        order = np.arange(self.head_dim)
        order[: self.rope.dim] = self.rope.source_order(interleaved=True)
        rows = np.arange(heads * self.head_dim).reshape(heads, -1)
        return tensor.select_rows(rows[:, order].ravel(), rows.size)

    @property
    def _input_widths(self) -> dict[str, int]:
        """Names the parts that `indexer_input` has, in order, with each one's number of rows."""
        widths = {} if self.q_rank else {"queries": self._query_width}
        widths["key"] = self.head_dim if self.pooling is None else self.pooling.value_width(self.head_dim)
        if self.pooling is not None and self.pooling.gated:
            widths["gates"] = widths["key"]
        if self.head_weights:
            widths["weights"] = self.heads
        return widths

    @property
    def _query_width(self) -> int:
        return self.heads * self.head_dim
