"""Implements DeepSeek-V4's attention, which sees a window of tokens and pooled entries for the whole context.

Its publisher calls the form with an indexer compressed sparse attention (CSA), and the form with long groups and no
indexer heavily compressed attention (HCA).
"""

from typing import TYPE_CHECKING, Any, Self

from rapidmoe.kernels.sparse import EntryCache
from rapidmoe.layers.common.kernel_uses import ramp
from rapidmoe.layers.common.pooling import Pooling
from rapidmoe.layers.common.rope import Rope
from rapidmoe.layers.common.spec import (
    Attention,
    Carried,
    ContextWork,
    Entries,
    KernelUse,
    LayerSource,
    LazyTensors,
    Recurrent,
    StateSpec,
    TensorSpecs,
    matrix,
    require,
    require_whole_groups,
)
from rapidmoe.layers.indexer import Indexer
from rapidmoe.protocols.keys import Size
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device
    from rapidmoe.layers.common.decoder import Layer

_POOL = "attn_compressor"


class CompressedAttention(Attention, frozen=True, kw_only=True, tag="compressed"):
    """Declares and runs attention in which all heads share one vector for each token, as both its key and its value.

    One softmax covers the latest `window` tokens, the head's sink, and any entries. A value is also a key, so it
    carries RoPE, and the output is rotated back by its own position.

    One matrix, `qkv`, gives the query latent, the token's vector, and then any values and gates for pooling.

    Attributes:
        output_groups: The heads are divided into this many groups. Each group's output is projected to `output_rank`
            values, and one more matrix takes all of those to the hidden size.
        pooling: It makes an entry of each group of tokens. Without it, the block sees only its window.
        indexer: It chooses the entries that a token sees. Without it, a token sees those of all the ended groups.
    """

    heads: Size
    head_dim: Size
    q_rank: Size
    window: Size
    output_groups: Size
    output_rank: Size
    rope: Rope
    pooling: Pooling | None = None
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        require_whole_groups("head size", self.head_dim)
        require_whole_groups("query rank", self.q_rank)
        require_whole_groups("output rank", self.output_rank)
        require(self.heads % self.output_groups == 0, f"{self.heads} heads do not make {self.output_groups} groups")
        require(self.rope.dim <= self.head_dim, f"its RoPE rotates {self.rope.dim} of {self.head_dim} elements")
        require(self.pooling is None or self.pooling.gated, "its entries are pooled without gates")
        if self.indexer is not None:
            same_groups = self.pooling is not None and self.pooling.group_tokens == self.indexer.group_tokens
            require(same_groups, "its indexer and its entries have different groups of tokens")
            require(self.indexer.rope == self.rope, "its indexer and its attention differ in RoPE")

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        ops = layer.ops
        eps = layer.config.norm_eps
        projected = ops.linear(x, layer.matrices["qkv"])
        q_latent, kv, to_pool = projected.tensor_split([self.q_rank, self.q_rank + self.head_dim], 1)
        q_latent = ops.rms_norm(q_latent, layer.tensors["query_norm"], eps)
        q = ops.linear(q_latent, layer.matrices["query_up"]).view(len(x), self.heads, -1)
        q = self.rope.apply(layer, ops.rms_norm(q, layer.tensors["head_norm"], eps), batch)
        kv = self.rope.apply(layer, ops.rms_norm(kv, layer.tensors["kv_norm"], eps)[:, None], batch)

        if self.pooling is not None:
            self._append_entries(layer, self.pooling, to_pool, batch)
        out = ops.window_attention(
            q,
            kv,
            None,
            state=layer.state["window"],
            batch=batch,
            scale=self._scale,
            sinks=layer.tensors["sinks"],
            entries=layer.state.get("entries"),
            chosen=None if self.indexer is None else self.indexer.choose(layer, x, q_latent, batch),
        )

        out = self.rope.apply_inverse(layer, out, batch)
        out = ops.linear(out.view(len(x), self.output_groups, -1), layer.matrices["grouped_output"])
        return ops.linear(out.flatten(1), layer.matrices["attention_output"])

    def tensors(self, hidden_size: int) -> TensorSpecs:
        tensors = {
            "qkv": matrix(sum(self._input_rows.values()), hidden_size),
            "query_norm": floats(self.q_rank),
            "query_up": matrix(self._query_width, self.q_rank, Kind.Q5_0),
            "kv_norm": floats(self.head_dim),
            "sinks": floats(self.heads),
            "grouped_output": matrix(self._output_width, self._query_width // self.output_groups),
            "attention_output": matrix(hidden_size, self._output_width, Kind.Q5_0),
        }
        if self.pooling is not None:
            tensors["entry_norm"] = floats(self.head_dim)
            tensors |= self.pooling.tensors(_POOL, self.head_dim)
        if self.indexer is not None:
            tensors |= self.indexer.tensors(hidden_size)
        return tensors

    def matrix_heads(self) -> dict[str, int]:
        return {"grouped_output": self.output_groups}

    def constants(self) -> dict[str, "Tensor"]:
        """Returns RoPE's frequencies, and ones for the norm of each head's query, which has no learned weights."""
        import torch

        head_norm = torch.ones(self.heads, self.head_dim)
        return self.rope.constants() | self.rope.inverse_constants() | {"head_norm": head_norm}

    def state(self) -> dict[str, StateSpec]:
        state: dict[str, StateSpec] = {"window": Recurrent((self.window, self.head_dim))}
        if self.pooling is not None:
            state["entries"] = Entries(self.head_dim, self.pooling.group_tokens)
            state |= self.pooling.state(_POOL, self.head_dim)
        if self.indexer is not None:
            state |= self.indexer.state()
        return state

    def context_work(self, tokens: int) -> ContextWork:
        if self.pooling is None:
            return ContextWork()
        seen = self.indexer.chosen_tokens(tokens) if self.indexer else tokens
        values = seen // self.pooling.group_tokens * self.head_dim
        work = ContextWork(values, 2 * self.heads * values)
        return work.plus(self.indexer.context_work(tokens)) if self.indexer else work

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts the projections, three copies of the queries or the outputs, and the steps to an entry."""
        own = sum(self._input_rows.values()) + 3 * (self._query_width + self.head_dim) + self._output_width
        return own if self.indexer is None else own + self.indexer.scratch_floats()

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the block's tensors, and joins the projections of x into `qkv`."""
        inputs = [source.tensor(role, rows, hidden_size) for role, rows in self._input_rows.items()]
        group_inputs = self._query_width // self.output_groups
        tensors = {
            "qkv": LazyTensor.concatenate(inputs),
            "query_norm": source.tensor("attn_q_a_norm", self.q_rank),
            "query_up": source.tensor("attn_q_b", self._query_width, self.q_rank),
            "kv_norm": source.tensor("attn_kv_a_norm", self.head_dim),
            "sinks": source.tensor("attn_sinks", self.heads),
            "grouped_output": source.tensor("attn_output_a", self._output_width, group_inputs),
            "attention_output": source.tensor("attn_output_b", hidden_size, self._output_width),
        }
        if self.pooling is not None:
            tensors["entry_norm"] = source.tensor(f"{_POOL}_norm", self.head_dim)
            tensors |= self.pooling.read(source, _POOL, self.head_dim)
        if self.indexer is not None:
            tensors |= self.indexer.read(source, hidden_size)
        return tensors

    @classmethod
    def samples(cls) -> list[Self]:
        rope = Rope(dim=64, theta=1e4, trailing_neighbours=True)
        pooling = Pooling(group_tokens=4, gated=True, overlapping=True)
        indexer = Indexer(
            heads=16,
            head_dim=128,
            top_k=64,
            q_rank=256,
            layer_norm=False,
            head_weights=True,
            rope=rope,
            pooling=pooling,
        )
        block = cls(
            heads=16,
            head_dim=512,
            q_rank=256,
            window=128,
            output_groups=4,
            output_rank=256,
            rope=rope,
            pooling=pooling,
            indexer=indexer,
        )
        return [block]

    def kernel_uses(self) -> list[KernelUse]:
        """Lists RoPE, attention, and any pooling and indexer. In the self-test, a group's last token is its entry."""

        def attend(device: "Device", batch: "Batch", state: list[Any], q: "Tensor", kv: "Tensor") -> "Tensor":
            entries: EntryCache | None = state[1] if len(state) > 1 else None
            if entries is not None:
                device.dense.append_entries(kv[:, 0], entries, batch)
            return device.dense.window_attention(
                q,
                kv,
                None,
                state=state[0],
                batch=batch,
                scale=self._scale,
                sinks=ramp(device, -2, 4, self.heads),
                entries=entries,
                chosen=None if self.indexer is None else self.indexer.sample_choice(device, len(q)),
            )

        attended = [spec for name, spec in self.state().items() if name in ("window", "entries")]
        row_shapes: list[tuple[int, ...]] = [(self.heads, self.head_dim), (1, self.head_dim)]
        uses = [
            self.rope.kernel_use(self.heads, self.head_dim),
            KernelUse(name="window_attention", row_shapes=row_shapes, state=attended, call=attend),
        ]
        if self.pooling is not None:
            uses.append(self.pooling.kernel_use(self.head_dim))
            uses.append(self.rope.kernel_use(1, self.head_dim, lag=self.pooling.group_tokens - 1))
        if self.indexer is not None:
            uses += self.indexer.kernel_uses()
        return uses

    def _append_entries(self, layer: "Layer", pooling: Pooling, to_pool: "Tensor", batch: "Batch") -> None:
        """Caches the entry of each group that ends in this step. It takes the position of the group's first token."""
        values, gates = to_pool.chunk(2, 1)
        entries = pooling.apply(layer, _POOL, values, gates, batch)
        entries = layer.ops.rms_norm(entries, layer.tensors["entry_norm"], layer.config.norm_eps)
        entries = self.rope.apply(layer, entries[:, None], batch, lag=pooling.group_tokens - 1)[:, 0]
        layer.ops.append_entries(entries, layer.state["entries"], batch)

    @property
    def _input_rows(self) -> dict[str, int]:
        """Names the parts of `qkv` by their roles, in order, with each one's number of rows."""
        rows = {"attn_q_a": self.q_rank, "attn_kv": self.head_dim}
        if self.pooling is not None:
            rows[f"{_POOL}_kv"] = self.pooling.value_width(self.head_dim)
            rows[f"{_POOL}_gate"] = self.pooling.value_width(self.head_dim)
        return rows

    @property
    def _scale(self) -> float:
        return float(self.head_dim**-0.5)

    @property
    def _query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def _output_width(self) -> int:
        return self.output_groups * self.output_rank
