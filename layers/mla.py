"""Implements multi-head latent attention (MLA; DeepSeek-AI, 2024), whose heads share one cached vector a token."""

from typing import TYPE_CHECKING, Self

import numpy as np

from rapidmoe.layers.common.rope import Rope
from rapidmoe.layers.common.spec import (
    Attention,
    Carried,
    KernelUse,
    LayerSource,
    LazyTensors,
    Paged,
    StateSpec,
    TensorSpecs,
    matrix,
    require_whole_groups,
)
from rapidmoe.protocols.keys import Positive, Size, SizeOrZero
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Cache, Device
    from rapidmoe.layers.common.decoder import Layer

# DeepSeek's code uses this in the norms of both latents, whatever the config says.
_LATENT_EPS = 1e-6


class LatentAttention(Attention, frozen=True, kw_only=True, tag="mla"):
    """Runs in the absorbed form: queries go into the latent space and results come out, so the cache is not expanded.

    A head's query and key have `nope_dim` elements without RoPE, and then `rope.dim` with it. One matrix, `qkv`, gives
    the query latent, then the KV latent, and then the part of the key that RoPE rotates, which all heads share.
    """

    heads: Size
    q_rank: SizeOrZero  # With 0 there is no query latent, and `qkv` gives the queries themselves.
    kv_rank: Size
    nope_dim: Size
    value_dim: Size
    scale: Positive  # It multiplies the scores before the softmax.
    rope: Rope

    def __post_init__(self) -> None:
        require_whole_groups("query rank", self.q_rank)
        require_whole_groups("KV rank", self.kv_rank)
        require_whole_groups("head size without RoPE", self.nope_dim)
        require_whole_groups("head size with RoPE", self.rope.dim)
        require_whole_groups("value size", self.value_dim)

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        ops = layer.ops
        projected = ops.linear(x, layer.matrices["qkv"])
        q, latent, k_rope = projected.tensor_split([-self._cache_width, -self.rope.dim], 1)
        if self.q_rank:
            q = ops.rms_norm(q, layer.tensors["query_norm"], _LATENT_EPS)
            q = ops.linear(q, layer.matrices["query_up"])
        q_nope, q_rope = q.tensor_split([self.heads * self.nope_dim], 1)
        q_latent = ops.linear(q_nope.view(len(x), self.heads, -1), layer.matrices["key_up"])
        q_rope = self.rope.apply(layer, q_rope.view(len(x), self.heads, -1), batch)
        latent = ops.rms_norm(latent, layer.tensors["latent_norm"], _LATENT_EPS)
        k_rope = self.rope.apply(layer, k_rope[:, None], batch)[:, 0]
        out = ops.latent_attention(
            q_latent, q_rope, latent, k_rope, cache=layer.state["kv"], batch=batch, scale=self.scale
        )
        out = ops.linear(out, layer.matrices["value_up"])
        return ops.linear(out.flatten(1), layer.matrices["attention_output"])

    def tensors(self, hidden_size: int) -> TensorSpecs:
        tensors = {}
        if self.q_rank:
            tensors["query_norm"] = floats(self.q_rank)
            tensors["query_up"] = matrix(self._query_width, self.q_rank)
        return tensors | {
            "qkv": matrix((self.q_rank or self._query_width) + self._cache_width, hidden_size),
            "latent_norm": floats(self.kv_rank),
            "key_up": matrix(self.heads * self.kv_rank, self.nope_dim),
            "value_up": matrix(self.heads * self.value_dim, self.kv_rank),
            "attention_output": matrix(hidden_size, self.heads * self.value_dim),
        }

    def matrix_heads(self) -> dict[str, int]:
        return {"key_up": self.heads, "value_up": self.heads}

    def constants(self) -> dict[str, "Tensor"]:
        return self.rope.constants()

    def state(self) -> dict[str, StateSpec]:
        return {"kv": Paged(width=self._cache_width)}

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts each head's query, its rotated part again, its two vectors in the latent space, and its output."""
        return self.heads * (self.nope_dim + 2 * self.rope.dim + 2 * self.kv_rank + self.value_dim)

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the block's tensors, and joins the first projections of the queries and the KV latent into `qkv`.

        Rows are reordered so that the parts that RoPE rotates come last, in the pairing that `Rope` uses.
        """

        def rope_rows_last(tensor: LazyTensor, heads: int, plain_rows: int) -> LazyTensor:
            """Puts every head's rows without RoPE first, and then every head's rotated rows."""
            rows = np.arange(heads * (plain_rows + self.rope.dim)).reshape(heads, -1)
            rotated = rows[:, plain_rows + self.rope.source_order(source.interleaved_rope)]
            return tensor.select_rows(np.concatenate([rows[:, :plain_rows].ravel(), rotated.ravel()]), rows.size)

        tensors = self._read_up_projections(source)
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
        return [cls(heads=16, q_rank=0, kv_rank=512, nope_dim=128, value_dim=128, scale=1, rope=rope)]

    def kernel_uses(self) -> list[KernelUse]:
        """Lists RoPE and attention for the self-test. The scale is chosen to suit its random inputs."""

        def attend(device: "Device", batch: "Batch", cache: "Cache", *inputs: "Tensor") -> "Tensor":
            q_latent, q_rope, latent, k_rope = inputs
            return device.dense.latent_attention(
                q_latent, q_rope, latent, k_rope, cache=cache, batch=batch, scale=self.kv_rank**-0.5
            )

        row_shapes = [(self.heads, self.kv_rank), (self.heads, self.rope.dim), (self.kv_rank,), (self.rope.dim,)]
        return [
            self.rope.kernel_use(self.heads, self.rope.dim),
            KernelUse(name="latent_attention", row_shapes=row_shapes, state=self.state()["kv"], call=attend),
        ]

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
    def _query_width(self) -> int:
        return self.heads * (self.nope_dim + self.rope.dim)

    @property
    def _cache_width(self) -> int:
        return self.kv_rank + self.rope.dim
