"""Implements multi-head latent attention (MLA; DeepSeek-AI, 2024), whose heads share one cached vector a token."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Self

import numpy as np

from rapidmoe.kernels.latent import LatentWeights
from rapidmoe.kernels.sparse import ChosenGroups
from rapidmoe.layers.common.pooling import Pooling
from rapidmoe.layers.common.rope import Rope
from rapidmoe.layers.common.spec import (
    Attention,
    Carried,
    ContextWork,
    KernelUse,
    LayerSource,
    LazyTensors,
    Paged,
    StateSpec,
    TensorSpecs,
    matrix,
    require,
    require_whole_groups,
)
from rapidmoe.layers.indexer import Indexer
from rapidmoe.protocols.keys import Positive, Size, SizeOrZero
from rapidmoe.weights import synthetic
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Cache, Device
    from rapidmoe.layers.common.decoder import Layer

_SELECTION = "selection"  # Layers pass an indexer's choice on under this name.


class LatentAttention(Attention, frozen=True, kw_only=True, tag="mla"):
    """Caches a latent for each token, of which every head's key and value are projections.

    A head's query and key have `nope_dim` elements without RoPE, and then any `rope.dim` with it. One matrix, `qkv`,
    gives the query latent, then the KV latent, and then the part of the key that RoPE rotates, which all heads share.
    """

    heads: Size
    q_rank: SizeOrZero  # With 0 there is no query latent, and `qkv` gives the queries themselves.
    kv_rank: Size
    nope_dim: Size
    value_dim: Size
    scale: Positive  # It multiplies the scores before the softmax.
    rope: Rope | None
    latent_eps: Positive = 1e-6  # DeepSeek's code uses this in the norms of both latents, whatever the config says.
    indexer: Indexer | None = None  # With one, a query sees only the tokens that it chooses.
    reuses_selection: bool = False  # The indexer does not run. The choice of the last layer that ran one is used.

    def __post_init__(self) -> None:
        require_whole_groups("query rank", self.q_rank)
        require_whole_groups("KV rank", self.kv_rank)
        require_whole_groups("head size without RoPE", self.nope_dim)
        require_whole_groups("head size with RoPE", self._rope_dim)
        require_whole_groups("value size", self.value_dim)
        require(not (self.rope and self.rope.trailing_neighbours), "its RoPE must pair the two halves of a head")
        if self.indexer is not None:
            require(self.indexer.q_rank == self.q_rank, "its indexer and its attention differ in their query rank")

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        ops = layer.ops
        projected = ops.linear(x, layer.matrices["qkv"])
        widths = [self.q_rank or self._query_width, self.kv_rank, self._rope_dim]
        q, latent, shared_key = projected.split_with_sizes(widths, 1)
        if self.q_rank:
            q = ops.rms_norm(q, layer.tensors["query_norm"], self.latent_eps)
        chosen = self._choose(layer, x, q, batch, carried)
        if self.q_rank:
            q = ops.linear(q, layer.matrices["query_up"])
        q_nope, q_rest = q.tensor_split([self.heads * self.nope_dim], 1)
        weights = LatentWeights(
            norm=layer.tensors["latent_norm"],
            eps=self.latent_eps,
            key_up=layer.matrices["key_up"],
            value_up=layer.matrices["value_up"],
            frequencies=self.rope.loaded_frequencies(layer) if self.rope else None,
            rope_gain=self.rope.gain if self.rope else 1.0,
        )
        out = ops.mla(
            q=q_nope.view(len(x), self.heads, -1),
            q_rope=q_rest.view(len(x), self.heads, -1) if self.rope else None,
            latent=latent,
            k_rope=shared_key if self.rope else None,
            weights=weights,
            cache=layer.state["kv"],
            batch=batch,
            scale=self.scale,
            chosen=chosen,
        )
        return ops.linear(out, layer.matrices["attention_output"])

    def tensors(self, hidden_size: int) -> TensorSpecs:
        tensors = {}
        if self.q_rank:
            tensors["query_norm"] = floats(self.q_rank)
            tensors["query_up"] = matrix(self._query_width, self.q_rank, Kind.Q5_0)
        if self._own_indexer is not None:
            tensors |= self._own_indexer.tensors(hidden_size)
        return tensors | {
            "qkv": matrix((self.q_rank or self._query_width) + self._cache_width, hidden_size),
            "latent_norm": floats(self.kv_rank),
            "key_up": matrix(self.heads * self.kv_rank, self.nope_dim),
            "value_up": matrix(self.heads * self.value_dim, self.kv_rank),
            "attention_output": matrix(hidden_size, self.heads * self.value_dim, Kind.Q5_0),
        }

    def matrix_heads(self) -> dict[str, int]:
        return {"key_up": self.heads, "value_up": self.heads}

    def constants(self) -> dict[str, "Tensor"]:
        """Returns RoPE's frequencies, which any indexer shares."""
        return {} if self.rope is None else self.rope.constants()

    def state(self) -> dict[str, StateSpec]:
        state: dict[str, StateSpec] = {"kv": Paged(width=self._cache_width)}
        if self._own_indexer is not None:
            state |= self._own_indexer.state()
        return state

    def carried_widths(self) -> dict[str, int]:
        return {_SELECTION: self.indexer.top_k} if self.indexer is not None and self.reuses_selection else {}

    def context_work(self, tokens: int) -> ContextWork:
        seen = self.indexer.chosen_tokens(tokens) if self.indexer else tokens
        work = ContextWork(seen * self._cache_width, seen * self.heads * (self._cache_width + self.kv_rank))
        return work.plus(self._own_indexer.context_work(tokens)) if self._own_indexer else work

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts each head's query, its rotated part again, its two vectors in the latent space, and its output.

        Any indexer's values come on top.
        """
        own = self.heads * (self.nope_dim + 2 * self._rope_dim + 2 * self.kv_rank + self.value_dim)
        return own if self.indexer is None else own + self.indexer.scratch_floats()

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the block's tensors, and joins the first projections of the queries and the KV latent into `qkv`.

        Rows are reordered so that the parts that RoPE rotates come last, in the pairing that `Rope` uses.
        """

        def rope_rows_last(tensor: LazyTensor, heads: int, plain_rows: int) -> LazyTensor:
            """Puts every head's rows without RoPE first, and then every head's rotated rows."""
            if self.rope is None:
                return tensor
            rows = np.arange(heads * (plain_rows + self.rope.dim)).reshape(heads, -1)
            rotated = rows[:, plain_rows + self.rope.source_order(source.interleaved_rope)]
            return tensor.select_rows(np.concatenate([rows[:, :plain_rows].ravel(), rotated.ravel()]), rows.size)

        tensors = self._read_up_projections(source)
        if self._own_indexer is not None:
            tensors |= self._own_indexer.read(source, hidden_size)
        elif self.indexer is not None:
            self.indexer.skip(source)
        if self.q_rank:
            queries = source.tensor("attn_q_b", self._query_width, self.q_rank)
            tensors["query_norm"] = source.tensor("attn_q_a_norm", self.q_rank)
            tensors["query_up"] = rope_rows_last(queries, self.heads, self.nope_dim)
            query_rows = source.tensor("attn_q_a", self.q_rank, hidden_size)
        else:
            queries = source.tensor("attn_q", self._query_width, hidden_size)
            query_rows = rope_rows_last(queries, self.heads, self.nope_dim)
        latent_rows = rope_rows_last(source.tensor("attn_kv_a_mqa", self._cache_width, hidden_size), 1, self.kv_rank)
        return tensors | {
            "qkv": LazyTensor.concatenate([query_rows, latent_rows]),
            "latent_norm": source.tensor("attn_kv_a_norm", self.kv_rank),
            "attention_output": source.tensor("attn_output", hidden_size, self.heads * self.value_dim),
        }

    @classmethod
    def samples(cls) -> list[Self]:
        rope = Rope(dim=64, theta=1e4)
        pooling = Pooling(group_tokens=4, gated=True)
        indexer = Indexer(
            heads=32, head_dim=128, top_k=16, q_rank=256, layer_norm=True, head_weights=True, pooling=pooling
        )
        return [
            cls(heads=16, q_rank=0, kv_rank=512, nope_dim=128, value_dim=128, scale=1, rope=rope),
            cls(heads=16, q_rank=256, kv_rank=512, nope_dim=128, value_dim=128, scale=1, rope=None, indexer=indexer),
        ]

    def kernel_uses(self) -> list[KernelUse]:
        """Lists attention and any indexer for the self-test. The scale is chosen to suit its random inputs."""
        weights_on: Callable[..., LatentWeights] = cache(self._random_weights)

        def attend(
            device: "Device",
            batch: "Batch",
            pages: "Cache",
            q: "Tensor",
            latent: "Tensor",
            q_rope: "Tensor | None" = None,
            k_rope: "Tensor | None" = None,
        ) -> "Tensor":
            chosen = None if self.indexer is None else self.indexer.sample_choice(device, len(latent))
            scale = self.kv_rank**-0.5
            return device.dense.mla(q, q_rope, latent, k_rope, weights_on(device), pages, batch, scale, chosen)

        row_shapes = [(self.heads, self.nope_dim), (self.kv_rank,)]
        if self.rope is not None:
            row_shapes += [(self.heads, self.rope.dim), (self.rope.dim,)]
        uses = [KernelUse(name="mla", row_shapes=row_shapes, state=self.state()["kv"], call=attend)]
        if self._own_indexer is not None:
            uses += self._own_indexer.kernel_uses()
        return uses

    def _random_weights(self, device: "Device") -> LatentWeights:
        """Loads random weights, which are the same for every device."""
        random = np.random.default_rng(0)
        return LatentWeights(
            norm=device.load_array(random.uniform(0.5, 1.5, self.kv_rank).astype(np.float32)),
            eps=self.latent_eps,
            key_up=device.dense.load_matrix(synthetic.matrix(random, self.heads * self.kv_rank, self.nope_dim)),
            value_up=device.dense.load_matrix(synthetic.matrix(random, self.heads * self.value_dim, self.kv_rank)),
            frequencies=device.load_array(self.rope.frequencies().numpy()) if self.rope else None,
            rope_gain=self.rope.gain if self.rope else 1.0,
        )

    def _choose(
        self, layer: "Layer", x: "Tensor", q_latent: "Tensor", batch: "Batch", carried: Carried
    ) -> ChosenGroups | None:
        """Returns the groups of tokens that each row sees, or None if it sees them all."""
        if self.indexer is None:
            return None
        if self.reuses_selection:
            return ChosenGroups(carried[_SELECTION].view(batch.positions.dtype), self.indexer.group_tokens)
        chosen = self.indexer.choose(layer, x, q_latent, batch)
        if _SELECTION in carried:  # Some layer of the model reuses it.
            carried[_SELECTION] = chosen.indices.view(x.dtype)
        return chosen

    def _read_up_projections(self, source: LayerSource) -> LazyTensors:
        """Finds `key_up` and `value_up`. A GGUF has them joined as published, or apart and ready for use, or both.

        In the joined matrix, each head's key part is transposed here, because `key_up` takes queries into the latent
        space.
        """
        heads = self.heads
        rank = self.kv_rank
        nope_dim = self.nope_dim
        has_keys = source.has("attn_k_b")
        has_values = source.has("attn_v_b")
        if (has_keys or has_values) and not source.has("attn_kv_b"):
            return {
                "key_up": source.tensor("attn_k_b", heads, rank, nope_dim),
                "value_up": source.tensor("attn_v_b", heads, self.value_dim, rank),
            }
        rows = np.arange(heads * (nope_dim + self.value_dim)).reshape(heads, -1)
        joined = source.tensor("attn_kv_b", rows.size, rank)
        return {
            "key_up": joined.map(lambda flat: flat.reshape(heads, -1, rank)[:, :nope_dim].mT.reshape(-1, nope_dim)),
            "value_up": joined.select_rows(rows[:, nope_dim:].ravel(), rows.size),
        }

    @property
    def _own_indexer(self) -> Indexer | None:
        """Returns the indexer if this block runs one."""
        return None if self.reuses_selection else self.indexer

    @property
    def _rope_dim(self) -> int:
        return 0 if self.rope is None else self.rope.dim

    @property
    def _query_width(self) -> int:
        return self.heads * (self.nope_dim + self._rope_dim)

    @property
    def _cache_width(self) -> int:
        return self.kv_rank + self._rope_dim
