"""A source's weights, as the tensors that `weights.layout` lists. Nothing is read until it is asked for."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rapidmoe.layers.config import GroupedQuery, Latent
from rapidmoe.models.architectures import recognize
from rapidmoe.models.catalogue import Catalogue
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.source import Source
from rapidmoe.weights.tensors import Floats, StoredTensor

Piece = Callable[[], Floats]  # reads a run of a tensor's rows
LazyTensor = list[Piece]

_PIECE_WEIGHTS = 1 << 24


class ExpertMatrix(NamedTuple):
    """A run of a tensor's rows."""

    tensor: StoredTensor
    first: int
    rows: int

    def read(self) -> Floats:
        return self.tensor.read(self.first, self.rows)

    def stored(self) -> NDArray[np.uint8]:
        return self.tensor.stored(range(self.first, self.first + self.rows))


class SourceModel:
    """Opening checks the name, type and shape of every tensor."""

    def __init__(self, source: Source) -> None:
        self.source = source
        architecture, self.config, self._adjacent_pairs, spare_layers = recognize(source)
        self._catalogue = Catalogue(source, architecture.NAMES)
        config, table = self.config, (self.config.vocab_size, self.config.hidden)

        self.embedding = _pieces(self._catalogue.get("token_embd", table))
        if config.tied_head and self._catalogue.find("output"):
            _require_tied(self._catalogue.get("output", table), self.embedding)
        output = self.embedding if config.tied_head else _pieces(self._catalogue.get("output", table))
        self.head = {"output": output, "norm": _pieces(self._catalogue.get("output_norm", (config.hidden,)))}
        self.layers = [self._attention(layer) | self._feed_forward(layer) for layer in range(config.layers)]
        self.experts = {n: [self._expert(n, e) for e in range(config.experts)] for n in config.moe_layers}
        self._catalogue.refuse_leftovers(config.layers, spare_layers)

    def read_expert(self, layer: int, expert: int) -> list[Floats]:
        """Gate [I, H], up [I, H] and down [H, I]."""
        return [matrix.read() for matrix in self.experts[layer][expert]]

    def _get(self, layer: int, role: str, *shape: int) -> LazyTensor:
        return _pieces(self._catalogue.get(role, shape, layer))

    def _attention(self, layer: int) -> dict[str, LazyTensor]:
        shape = self.config.attention
        own = self._latent(layer, shape) if isinstance(shape, Latent) else self._grouped_query(layer, shape)
        return own | {"attention_norm": self._get(layer, "attn_norm", self.config.hidden)}

    def _grouped_query(self, layer: int, shape: GroupedQuery) -> dict[str, LazyTensor]:
        get, hidden, dim = partial(self._get, layer), self.config.hidden, shape.head_dim
        heads = {"q": self.config.heads, "k": shape.kv_heads, "v": shape.kv_heads}

        def stacked(suffix: str, *columns: int) -> LazyTensor:
            q, k, v = (get(f"attn_{part}{suffix}", count * dim, *columns) for part, count in heads.items())
            return self._turning_last(q, heads["q"], 0, dim) + self._turning_last(k, heads["k"], 0, dim) + v

        tensors = {"qkv": stacked("", hidden), "attention_output": get("attn_output", hidden, heads["q"] * dim)}
        if shape.bias:
            tensors["qkv_bias"] = stacked(".bias")
        if shape.qk_norm:
            q_norm, k_norm = (self._turning_last(get(f"attn_{part}_norm", dim), 1, 0, dim) for part in "qk")
            tensors["qk_norm"] = q_norm * heads["q"] + k_norm * heads["k"]
        return tensors

    def _latent(self, layer: int, shape: Latent) -> dict[str, LazyTensor]:
        get, hidden, heads = partial(self._get, layer), self.config.hidden, self.config.heads
        role, inputs = ("attn_q_b", shape.q_rank) if shape.q_rank else ("attn_q", hidden)
        queries = get(role, heads * (shape.nope_dim + shape.rope_dim), inputs)
        queries = self._turning_last(queries, heads, shape.nope_dim, shape.rope_dim)
        latent = self._turning_last(get("attn_kv_a_mqa", shape.cache_width, hidden), 1, shape.kv_rank, shape.rope_dim)
        tensors = self._latent_up(layer, shape) | {
            "qkv": (get("attn_q_a", shape.q_rank, hidden) if shape.q_rank else queries) + latent,
            "latent_norm": get("attn_kv_a_norm", shape.kv_rank),
            "attention_output": get("attn_output", hidden, heads * shape.value_dim),
        }
        if shape.q_rank:
            tensors |= {"query_norm": get("attn_q_a_norm", shape.q_rank), "query_up": queries}
        return tensors

    def _latent_up(self, layer: int, shape: Latent) -> dict[str, LazyTensor]:
        """Each is one piece. A GGUF holds them joined as published, or apart and ready for use, or both ways."""
        catalogue, heads, rank, nope = self._catalogue, self.config.heads, shape.kv_rank, shape.nope_dim
        joined, *apart = (catalogue.find(f"attn_{part}_b", layer) for part in ("kv", "k", "v"))
        if any(apart) and not joined:
            return {
                "key_up": [catalogue.get("attn_k_b", (heads, rank, nope), layer).read],
                "value_up": [catalogue.get("attn_v_b", (heads, shape.value_dim, rank), layer).read],
            }
        read = catalogue.get("attn_kv_b", (heads * (nope + shape.value_dim), rank), layer).read
        return {
            "key_up": [lambda: read().reshape(heads, -1, rank)[:, :nope].mT.reshape(-1, nope)],
            "value_up": [lambda: read().reshape(heads, -1, rank)[:, nope:].reshape(-1, rank)],
        }

    def _turning_last(self, pieces: LazyTensor, heads: int, staying: int, turning: int) -> LazyTensor:
        """Of each head's rows, some stay and the rest turn. Puts all that stay first, and orders the rest for rope."""
        rows = np.arange(heads * (staying + turning)).reshape(heads, -1)
        turned = rows[:, staying:].reshape(heads, -1, 2).mT if self._adjacent_pairs else rows[:, staying:]
        order = np.concatenate([rows[:, :staying].ravel(), turned.ravel()])
        return [lambda: read_whole(pieces).reshape(len(order), -1)[order]]

    def _feed_forward(self, layer: int) -> dict[str, LazyTensor]:
        get, config, hidden = partial(self._get, layer), self.config, self.config.hidden
        tensors, routed = {"mlp_norm": get("ffn_norm", hidden)}, layer in config.moe_layers
        if width := config.mlp_width(layer):
            gate, up, down = (f"ffn_{part}_shexp" if routed else f"ffn_{part}" for part in ("gate", "up", "down"))
            tensors["mlp_gate_up"] = get(gate, width, hidden) + get(up, width, hidden)
            tensors["mlp_down"] = get(down, hidden, width)
        if routed:
            tensors["router"] = get("ffn_gate_inp", config.experts, hidden)
            no_bias: LazyTensor = [lambda: np.zeros(config.experts, np.float32)]
            tensors["router_bias"] = get("exp_probs_b.bias", config.experts) if config.router.sigmoid else no_bias
        if routed and config.shared_gate:
            tensors["shared_gate"] = get("ffn_gate_inp_shexp", hidden)
        return tensors

    def _expert(self, layer: int, expert: int) -> list[ExpertMatrix]:
        """Each matrix may be a tensor of its own, or stacked with the other experts'; gate and up may be fused."""
        catalogue, count = self._catalogue, self.config.experts
        width, hidden = self.config.expert_width, self.config.hidden

        def matrix(part: str, rows: int, columns: int) -> ExpertMatrix:
            if part != "down" and catalogue.find("ffn_gate_up_exps", layer):
                fused = catalogue.get("ffn_gate_up_exps", (count, 2 * rows, columns), layer)
                return ExpertMatrix(fused, (2 * expert + (part == "up")) * rows, rows)
            if catalogue.find(f"ffn_{part}_exps", layer):
                stacked = catalogue.get(f"ffn_{part}_exps", (count, rows, columns), layer)
                return ExpertMatrix(stacked, expert * rows, rows)
            return ExpertMatrix(catalogue.get(f"ffn_{part}.{{expert}}", (rows, columns), layer, expert), 0, rows)

        return [matrix("gate", width, hidden), matrix("up", width, hidden), matrix("down", hidden, width)]


def read_whole(pieces: LazyTensor) -> Floats:
    """Flat."""
    return np.concatenate([read().ravel() for read in pieces])


def _require_tied(head: StoredTensor, embedding: LazyTensor) -> None:
    """Some checkpoints repeat a tied head. If the copy differs, the config and the weights are two different models."""
    if not all(np.array_equal(ours(), theirs()) for ours, theirs in zip(_pieces(head), embedding, strict=True)):
        raise RapidMoEError(
            f"{head.name} in {head.path} differs from the embedding, though tie_word_embeddings is true. "
            "Set that to false in config.json to use this head."
        )


def _pieces(tensor: StoredTensor) -> LazyTensor:
    step = max(1, _PIECE_WEIGHTS // tensor.shape[-1])
    return [partial(tensor.read, first, min(step, tensor.rows - first)) for first in range(0, tensor.rows, step)]
