"""Implements grouped-query attention (GQA), in which several query heads share each head of keys and values."""

from typing import TYPE_CHECKING, Self

import numpy as np

from rapidmoe.layers.common.kernel_uses import ramp, sigmoid_gate_use
from rapidmoe.layers.common.rope import Rope
from rapidmoe.layers.common.spec import (
    Attention,
    Carried,
    ContextWork,
    KernelUse,
    LayerSource,
    LazyTensors,
    Paged,
    Recurrent,
    StateSpec,
    TensorSpecs,
    matrix,
    require,
    require_whole_groups,
)
from rapidmoe.layers.indexer import Indexer
from rapidmoe.protocols.keys import Positive, Size
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Cache, DenseOps, Device
    from rapidmoe.kernels.sparse import ChosenGroups
    from rapidmoe.layers.common.decoder import Layer


class GroupedQueryAttention(Attention, frozen=True, kw_only=True, tag="gqa"):
    """Declares and runs a GQA block.

    One matrix, `qkv`, gives every head's query, then the keys, then the values, and then any output gates.
    """

    heads: Size
    kv_heads: Size
    head_dim: Size
    scale: Positive  # It multiplies the scores before the softmax.
    rope: Rope
    qkv_bias: bool = False
    qk_norm: bool = False  # Each head's query and key pass an RMS norm before RoPE.
    joint_qk_norm: bool = False  # Instead, one RMS norm spans all the queries, and one all the keys.
    output_gate: bool = False  # Each element of a head's output is multiplied by the sigmoid of its own gate.
    output_bias: bool = False
    window: Size | None = None  # A token sees only this many tokens, itself included, and older ones are not kept.
    sinks: bool = False  # Each head has a learned score that joins its softmax and adds nothing to its output.
    indexer: Indexer | None = None  # A token sees only the groups that this chooses, and its own unfinished group.

    def __post_init__(self) -> None:
        require_whole_groups("head size", self.head_dim)
        require(self.heads % self.kv_heads == 0, f"{self.heads} heads do not divide among {self.kv_heads} KV heads")
        require(self.rope.dim <= self.head_dim, f"its RoPE rotates {self.rope.dim} of {self.head_dim} elements")
        if self.indexer is not None:
            require(self.window is None, "it has both a window and an indexer in one block")
            require(not self.indexer.q_rank, "its indexer needs a query latent, which GQA does not have")

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        ops = layer.ops
        projected = ops.linear(x, layer.matrices["qkv"])
        if self.qkv_bias:
            projected = ops.add(projected, layer.tensors["qkv_bias"].expand_as(projected))
        qk_heads = self.heads + self.kv_heads
        by_head = projected.view(len(x), -1, self.head_dim)
        qk, v, gate = by_head.tensor_split([qk_heads, qk_heads + self.kv_heads], 1)
        q, k = self._queries_and_keys(layer, qk, batch)
        sinks = layer.tensors["sinks"] if self.sinks else None
        chosen = self.indexer.choose(layer, x, None, batch) if self.indexer else None
        kv = layer.state["kv"]
        out = self._attend(ops, q, k, v, kv=kv, batch=batch, scale=self.scale, sinks=sinks, chosen=chosen).flatten(1)
        if self.output_gate:
            out = ops.sigmoid_gate(out, gate.flatten(1))
        out = ops.linear(out, layer.matrices["attention_output"])
        if self.output_bias:
            out = ops.add(out, layer.tensors["attention_output_bias"].expand_as(out))
        return out

    def tensors(self, hidden_size: int) -> TensorSpecs:
        rows = (self._query_parts * self.heads + 2 * self.kv_heads) * self.head_dim
        tensors = {
            "qkv": matrix(rows, hidden_size, Kind.Q5_0),
            "attention_output": matrix(hidden_size, self.heads * self.head_dim, Kind.Q5_0),
        }
        if self.qkv_bias:
            tensors["qkv_bias"] = floats(rows)
        if self.output_bias:
            tensors["attention_output_bias"] = floats(hidden_size)
        if self.sinks:
            tensors["sinks"] = floats(self.heads)
        if self.qk_norm:
            tensors["qk_norm"] = floats(self.heads + self.kv_heads, self.head_dim)
        if self.joint_qk_norm:
            tensors["query_norm"] = floats(self.heads * self.head_dim)
            tensors["key_norm"] = floats(self.kv_heads * self.head_dim)
        if self.indexer:
            tensors |= self.indexer.tensors(hidden_size)
        return tensors

    def constants(self) -> dict[str, "Tensor"]:
        return self.rope.constants()

    def state(self) -> dict[str, StateSpec]:
        width = 2 * self.kv_heads * self.head_dim
        kv = Paged(width) if self.window is None else Recurrent((self.window, width))
        return {"kv": kv, **(self.indexer.state() if self.indexer else {})}

    def context_work(self, tokens: int) -> ContextWork:
        if self.window is not None:
            return ContextWork()
        seen = self.indexer.chosen_tokens(tokens) if self.indexer else tokens
        work = ContextWork(2 * seen * self.kv_heads * self.head_dim, 2 * seen * self.heads * self.head_dim)
        return work.plus(self.indexer.context_work(tokens)) if self.indexer else work

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts two copies of the queries, keys, values and any gates, and two of the heads' outputs."""
        own_floats = (2 * (1 + self._query_parts) * self.heads + 4 * self.kv_heads) * self.head_dim
        return own_floats + (self.indexer.scratch_floats() if self.indexer else 0)

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the block's tensors, and joins the projections into `qkv`.

        If the source's RoPE is interleaved, each head's query and key rows are reordered into the pairing that `Rope`
        uses, and so are their norms' weights. Those weights are repeated for each head.
        """
        order = np.arange(self.head_dim)
        order[: self.rope.dim] = self.rope.source_order(source.interleaved_rope)

        def stack(suffix: str, *columns: int) -> LazyTensor:
            """Stacks the weights or the biases of the projections. A source has each head's gate after its query."""
            query_rows = np.arange(self.heads * self._query_parts * self.head_dim).reshape(self.heads, -1)
            key_rows = np.arange(self.kv_heads * self.head_dim).reshape(self.kv_heads, -1)
            row_counts = [query_rows.size, key_rows.size, key_rows.size]
            queries, keys, values = _find_projections(source, suffix, row_counts, columns)
            parts = [
                queries.select_rows(query_rows[:, order].ravel(), query_rows.size),
                keys.select_rows(key_rows[:, order].ravel(), key_rows.size),
                values,
            ]
            if self.output_gate:
                parts.append(queries.select_rows(query_rows[:, self.head_dim :].ravel(), query_rows.size))
            return LazyTensor.concatenate(parts)

        tensors = {
            "qkv": stack("", hidden_size),
            "attention_output": source.tensor("attn_output", hidden_size, self.heads * self.head_dim),
        }
        if self.qkv_bias:
            tensors["qkv_bias"] = stack(".bias")
        if self.output_bias:
            tensors["attention_output_bias"] = source.tensor("attn_output.bias", hidden_size)
        if self.sinks:
            tensors["sinks"] = source.tensor("attn_sinks", self.heads)
        if self.qk_norm:
            query_norm = source.tensor("attn_q_norm", self.head_dim).select_rows(order, self.head_dim)
            key_norm = source.tensor("attn_k_norm", self.head_dim).select_rows(order, self.head_dim)
            tensors["qk_norm"] = LazyTensor.concatenate([query_norm] * self.heads + [key_norm] * self.kv_heads)
        if self.joint_qk_norm:
            for name, role, heads in (
                ("query_norm", "attn_q_norm", self.heads),
                ("key_norm", "attn_k_norm", self.kv_heads),
            ):
                elements = np.arange(heads * self.head_dim).reshape(heads, -1)
                tensors[name] = source.tensor(role, elements.size).select_rows(
                    elements[:, order].ravel(), elements.size
                )
        if self.indexer:
            tensors |= self.indexer.read(source, hidden_size)
        return tensors

    @classmethod
    def samples(cls) -> list[Self]:
        rope = Rope(dim=64, theta=1e4)
        return [
            cls(heads=16, kv_heads=1, head_dim=128, scale=1, rope=rope, output_gate=True),
            cls(heads=8, kv_heads=1, head_dim=64, scale=1, rope=rope, window=128, sinks=True),
        ]

    def kernel_uses(self) -> list[KernelUse]:
        """Lists RoPE, attention and any output gate for the self-test. The scale suits that test's random inputs."""

        def attend(device: "Device", batch: "Batch", kv: "Cache", q: "Tensor", k: "Tensor", v: "Tensor") -> "Tensor":
            sinks = ramp(device, -2, 4, self.heads) if self.sinks else None
            chosen = self.indexer.sample_choice(device, len(q)) if self.indexer else None
            scale = self.head_dim**-0.5
            return self._attend(device.dense, q, k, v, kv=kv, batch=batch, scale=scale, sinks=sinks, chosen=chosen)

        query_shape = (self.heads, self.head_dim)
        kv_shape = (self.kv_heads, self.head_dim)
        uses = [
            self.rope.kernel_use(self.heads, self.head_dim),
            KernelUse(
                name="attention" if self.window is None else "window_attention",
                row_shapes=[query_shape, kv_shape, kv_shape],
                state=self.state()["kv"],
                call=attend,
            ),
        ]
        if self.output_gate:
            uses.append(sigmoid_gate_use(self.heads * self.head_dim))
        if self.indexer:
            uses += self.indexer.kernel_uses()
        return uses

    def _attend(
        self,
        ops: "DenseOps",
        q: "Tensor",
        k: "Tensor",
        v: "Tensor",
        *,
        kv: "Cache",
        batch: "Batch",
        scale: float,
        sinks: "Tensor | None",
        chosen: "ChosenGroups | None",
    ) -> "Tensor":
        """Attends to the window or, without one, to all or the `chosen` part of the context. `kv` is their state."""
        if self.window is not None:
            return ops.window_attention(q, k, v, state=kv, batch=batch, scale=scale, sinks=sinks)
        return ops.attention(q, k, v, cache=kv, batch=batch, scale=scale, sinks=sinks, chosen=chosen)

    def _queries_and_keys(self, layer: "Layer", qk: "Tensor", batch: "Batch") -> list["Tensor"]:
        """Applies any norms and then RoPE to `qk` [T, heads + KV heads, D], and returns its queries and its keys."""
        ops = layer.ops
        eps = layer.config.norm_eps
        if self.joint_qk_norm:
            q, k = qk.tensor_split([self.heads], 1)
            q = ops.rms_norm(q.flatten(1), layer.tensors["query_norm"], eps).view(q.shape)
            k = ops.rms_norm(k.flatten(1), layer.tensors["key_norm"], eps).view(k.shape)
            return [self.rope.apply(layer, q, batch), self.rope.apply(layer, k, batch)]
        if self.qk_norm:
            qk = ops.rms_norm(qk, layer.tensors["qk_norm"], eps)
        return list(self.rope.apply(layer, qk, batch).tensor_split([self.heads], 1))

    @property
    def _query_parts(self) -> int:
        """Returns how many vectors the query projection gives for each head: the query, and any output gate."""
        return 2 if self.output_gate else 1


def _find_projections(
    source: LayerSource, suffix: str, row_counts: list[int], columns: tuple[int, ...]
) -> list[LazyTensor]:
    """Returns the weights or the biases of queries, keys and values. A GGUF may have the three in one tensor."""
    if not source.has(f"attn_qkv{suffix}"):
        parts = zip("qkv", row_counts, strict=True)
        return [source.tensor(f"attn_{part}{suffix}", rows, *columns) for part, rows in parts]
    total_rows = sum(row_counts)
    fused = source.tensor(f"attn_qkv{suffix}", total_rows, *columns)
    row_ranges = np.split(np.arange(total_rows), np.cumsum(row_counts[:-1]))
    return [fused.select_rows(rows, total_rows) for rows in row_ranges]
