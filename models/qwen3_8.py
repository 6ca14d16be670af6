"""Describes Qwen3.8-Flash-Next: Qwen3.5's layers, with an indexer, gated residual streams and n-gram embeddings.

Its checkpoint is multimodal, and the text model is served.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, count, islice
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.pooling import Pooling
from rapidmoe.layers.common.spec import Attention, require
from rapidmoe.layers.gated_delta import GatedDeltaNet
from rapidmoe.layers.gated_residual import GatedResidual
from rapidmoe.layers.gqa import GroupedQueryAttention
from rapidmoe.layers.indexer import Indexer
from rapidmoe.layers.ngram import Int64, NgramEmbedding, NgramHash
from rapidmoe.models import qwen3_5, qwen3_next
from rapidmoe.models.common.family import GgufFormat, Settings, TensorNames
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Only, Size, SizeOrZero
from rapidmoe.protocols.steps import MAX_PRECEDING_TOKENS
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES
from rapidmoe.weights.row_table import plain_kind
from rapidmoe.weights.tensor_spec import TensorSpec
from rapidmoe.weights.tensors import StoredTensor

log = logging.getLogger(__name__)

_NgramSize = Annotated[int, Meta(ge=2, le=MAX_PRECEDING_TOKENS + 1)]
_HeadsPerNgram = Annotated[int, Meta(ge=1, le=32)]
_PUBLISHED_RATIO = 4
_SEED_STEP = 10007  # Each n-gram layer's seed is this much more than the one before's.
_UINT64_MASK = (1 << 64) - 1


def build_config(settings: Settings) -> ModelConfig:
    base_settings = dict(settings)
    if "layer_types" in settings:  # transformers renames the publisher's `full_attention` when it saves a config.
        base_settings["layer_types"] = [name.replace("indexed", "full") for name in settings["layer_types"]]
    base = qwen3_next.build_config(base_settings)
    ngrams = _ngram_blocks(settings)
    layers = tuple(
        LayerConfig(
            injection=ngrams.get(number),
            attention=_attention(settings, layer.attention),
            feed_forward=layer.feed_forward,
        )
        for number, layer in enumerate(base.decoder_layers)
    )
    residual = GatedResidual(streams=settings["hc_count"], rank=settings["hc_lowrank"])
    return structs.replace(base, residual=residual, decoder_layers=layers)


def _attention(settings: Settings, block: Attention) -> Attention:
    """Turns one of Qwen3-Next's attention blocks into this family's."""
    if isinstance(block, GatedDeltaNet):
        return structs.replace(block, sigmoid_gate=settings.get("output_gate_type") == "sigmoid")
    assert isinstance(block, GroupedQueryAttention)
    budget = settings["indexer_budget"]
    group_tokens = settings["indexer_compress_ratio"]
    require(budget % group_tokens == 0, f"its indexer_budget, {budget}, is not a multiple of {group_tokens}")
    indexer = Indexer(
        heads=settings["indexer_n_heads"],
        head_dim=settings["indexer_head_dim"],
        top_k=budget // group_tokens,
        q_rank=0,
        layer_norm=False,
        head_weights=False,
        rope=block.rope,
        pooling=Pooling(group_tokens=group_tokens) if group_tokens > 1 else None,
    )
    return structs.replace(block, indexer=indexer)


def _ngram_blocks(settings: Settings) -> dict[int, NgramEmbedding]:
    """Returns the n-gram blocks by their layers, which `ple_layer_ids` counts from 1."""
    layer_ids = sorted(set(settings.get("ple_layer_ids", ())))
    if not layer_ids:
        return {}
    layers = settings["num_hidden_layers"]
    require(layer_ids[-1] <= layers, f"its ple_layer_ids name layer {layer_ids[-1]} of {layers}")
    width = settings.get("ple_embed_dim", settings["hidden_size"])
    heads = (settings["ngram_size"] - 1) * settings["heads_per_ngram"]
    require(width % heads == 0, f"its ple_embed_dim, {width}, does not divide among {heads} heads")
    tables = [settings["ngram_table"]] if "ngram_table" in settings else _implied_tables(settings, len(layer_ids))
    return {
        layer_id - 1: NgramEmbedding(
            row_width=width // heads,
            streams=settings["hc_count"],
            channels=settings["hc_count"] * settings["hidden_size"],
            conv_taps=settings["ple_conv_kernel_size"],
            **table,
        )
        for layer_id, table in zip(layer_ids, tables, strict=True)
    }


def _implied_tables(settings: Settings, layers: int) -> list[dict[str, Any]]:
    """Derives the `hashing` and the `table_rows` of each n-gram layer from config.json, as the publisher does.

    The heads' sizes are consecutive primes. The multipliers are odd, and no product with a token id overflows int64.
    """
    ngram_size = settings["ngram_size"]
    end_tokens = settings["eos_token_id"]
    divisor = settings["make_ngram_vocab_size_divisible_by"]
    half_bound = ((1 << 63) - 1) // settings["vocab_size"] // 2
    primes = _primes_from(settings["ngram_vocab_size_base"])
    tables = []
    for index in range(layers):
        randoms = islice(_splitmix64(settings["seed"] + _SEED_STEP * index), 1, ngram_size + 1)  # The first is unused.
        sizes = tuple(islice(primes, (ngram_size - 1) * settings["heads_per_ngram"]))
        hashing = NgramHash(
            multipliers=tuple(2 * (random % half_bound) + 1 for random in randoms),
            head_sizes=sizes,
            head_offsets=tuple(accumulate(sizes[:-1], initial=0)),
            reset_token=end_tokens[0] if isinstance(end_tokens, list) else end_tokens,
        )
        tables.append({"hashing": hashing, "table_rows": hashing.rows + -hashing.rows % divisor})
    return tables


def _primes_from(first: int) -> Iterator[int]:
    for number in count(max(first, 2)):
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            yield number


def _splitmix64(seed: int) -> Iterator[int]:
    """Yields the outputs of the SplitMix64 generator."""
    for step in count(1):
        value = (seed + step * 0x9E3779B97F4A7C15) & _UINT64_MASK
        value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
        value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _UINT64_MASK
        yield value ^ (value >> 31)


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    """Returns the config.json that a header stands for. llama.cpp has no key for the sigmoid gate, and assumes it."""
    settings = qwen3_5.gguf_settings(model) | {
        "output_gate_type": "sigmoid",
        "hc_count": model["hyper_connection.count"],
        "hc_lowrank": model["hyper_connection.low_rank"],
        "indexer_n_heads": model["attention.indexer.head_count"],
        "indexer_head_dim": model["attention.indexer.key_length"],
        "indexer_budget": model["attention.indexer.top_k"],
    }
    settings["indexer_compress_ratio"] = _gguf_compress_ratio(model, qwen3_next.layer_types(settings))
    if model.get("ple.layers"):
        settings |= _gguf_ngram_settings(model)
    return settings


def _gguf_compress_ratio(model: GgufModel, layer_types: list[str]) -> int:
    """Returns the number of tokens in each of the indexer's groups.

    With a transformers that renames `full_attention`, llama.cpp's converter writes 0 for every layer. Such a file still
    has the indexer's weights, so it gets the published model's ratio.
    """
    ratios: list[int] = model["attention.compress_ratios"][: len(layer_types)]
    ratio = max(ratios)
    if ratios != [ratio if kind == "full_attention" else 0 for kind in layer_types]:
        raise RapidMoEError(
            f"In {model.path}, attention.compress_ratios {ratios!r:.80} is not supported. Supported: one ratio for "
            "all the layers with full attention, and 0 for the others."
        )
    if ratio == 0:
        log.warning(
            "%s gives its indexer no ratio, so the published model's, %d, is used.", model.path, _PUBLISHED_RATIO
        )
    return ratio or _PUBLISHED_RATIO


def _gguf_ngram_settings(model: GgufModel) -> dict[str, Any]:
    """Returns the settings of the one n-gram layer that a GGUF can have. Its header states the hash's constants."""
    table = model.tensors.get("per_layer_token_embd.weight")
    if table is None:
        raise RapidMoEError(f"{model.path} has no tensor per_layer_token_embd.weight. Is a file missing?")
    ngram_size = model["ple.ngram_size"]
    heads = (ngram_size - 1) * model["ple.heads_per_ngram"]
    hashing = NgramHash(
        multipliers=tuple(model["ple.layer_multipliers"]),
        head_sizes=tuple(model["ple.head_vocab_sizes"]),
        head_offsets=tuple(model["ple.head_offsets"]),
        reset_token=model["ple.eos_token_id"],
    )
    require(
        hashing.longest == ngram_size and len(hashing.head_sizes) == heads,
        "its n-gram constants do not fit its ple.ngram_size and ple.heads_per_ngram",
    )
    return {
        "ple_layer_ids": [layer + 1 for layer in model["ple.layers"]],
        "ple_embed_dim": heads * table.shape[-1],
        "ple_conv_kernel_size": model["ple.conv_kernel"],
        "ngram_size": ngram_size,
        "heads_per_ngram": model["ple.heads_per_ngram"],
        "ngram_table": {"hashing": hashing, "table_rows": table.rows, "table_kind": _kind_in_bundle(table)},
    }


def _kind_in_bundle(table: StoredTensor) -> Kind:
    """Returns a GGUF table's own type if that is smaller than Q8_0 and can be copied as it is, and otherwise Q8_0."""
    kind = plain_kind([table])
    if kind is None or kind not in QUANT_TYPES:
        return Kind.Q8_0
    return min(Kind.Q8_0, kind, key=lambda each: TensorSpec(each, table.shape).size_bytes)


def _stream_names(role: str, *modules: str) -> TensorNames:
    """Returns the names of the tensors through which one branch reads and writes the streams."""
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "inject": "block_inject_weight",
    }
    return {f"{role}_{part}": [f"{module}.{name}" for module in modules] for part, name in parts.items()}


_NORMS_THAT_ADD_ONE = (
    "hc_attn_norm",
    "hc_ffn_norm",
    "output_hc_norm",
    "indexer.q_norm",
    "indexer.k_norm",
    "ple_norm_key",
    "ple_norm_query",
    "ple_norm_conv",
)

FAMILY = replace(
    qwen3_5.FAMILY,
    model_types=("qwen4_exp", "qwen4_exp_text"),
    build_config=build_config,
    config_keys={
        **qwen3_5.FAMILY.config_keys,
        "layer_types": list[Literal["full_attention", "indexed_attention", "linear_attention"]],
        "output_gate_type": Literal["sigmoid", "silu"],
        "hc_count": Size,
        "hc_lowrank": Size,
        "indexer_n_heads": Size,
        "indexer_kv_heads": Only(1),
        "indexer_head_dim": Size,
        "indexer_budget": Size,
        "indexer_compress_ratio": Size,
        "ple_layer_ids": list[Size],
        "ple_embed_dim": Size,
        "ple_conv_kernel_size": Size,
        "ngram_size": _NgramSize,
        "heads_per_ngram": _HeadsPerNgram,
        "ngram_vocab_size_base": Annotated[int, Meta(ge=1, le=1 << 27)],
        "make_ngram_vocab_size_divisible_by": Size,
        "seed": int,
        "eos_token_id": SizeOrZero | list[SizeOrZero],
    },
    defaults={
        **qwen3_5.FAMILY.defaults,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "seed": 1234,
    },
    tensor_names={
        **qwen3_5.FAMILY.tensor_names,
        **_stream_names("hc_attn", "attn_hyper_connection"),
        **_stream_names("hc_ffn", "mlp_hyper_connection"),
        **_stream_names(
            "output_hc",
            "model.hyper_connection_mixer",
            "model.language_model.hyper_connection_mixer",
            "hyper_connection_mixer",
        ),
        "indexer.qk_proj": ["self_attn.indexer.index_qk_proj"],
        "indexer.q_norm": ["self_attn.indexer.q_layernorm"],
        "indexer.k_norm": ["self_attn.indexer.k_layernorm"],
        "ple_key": ["ple.key_proj"],
        "ple_value": ["ple.value_proj"],
        "ple_conv1d": ["ple.conv1d"],
        "ple_norm_key": ["ple.norm_key"],
        "ple_norm_query": ["ple.norm_query"],
        "ple_norm_conv": ["ple.norm_conv"],
        "ple_multipliers": ["ple.ple_embedding.layer_multipliers"],
        "ple_head_sizes": ["ple.ple_embedding.ngram_heads_vocab_sizes"],
        "ple_head_offsets": ["ple.ple_embedding.ngram_heads_offsets"],
        "per_layer_token_embd": ["ple.ple_embedding.ngram_embedding"],
        "per_layer_token_embd.{expert}": ["ple.ple_embedding.ngram_embedding.shard_{expert}"],
    },
    transforms={**qwen3_5.FAMILY.transforms, **dict.fromkeys(_NORMS_THAT_ADD_ONE, qwen3_next.add_one)},
    gguf=GgufFormat(
        architecture="qwen4exp",
        settings=gguf_settings,
        keys={
            **qwen3_next.GGUF.keys,
            "hyper_connection.count": Size,
            "hyper_connection.low_rank": Size,
            "attention.indexer.head_count": Size,
            "attention.indexer.key_length": Size,
            "attention.indexer.top_k": Size,
            "attention.compress_ratios": list[SizeOrZero],
            "ple.layers": Annotated[list[SizeOrZero], Meta(max_length=1)],
            "ple.ngram_size": _NgramSize,
            "ple.heads_per_ngram": _HeadsPerNgram,
            "ple.conv_kernel": Size,
            "ple.eos_token_id": SizeOrZero,
            "ple.layer_multipliers": list[Int64],
            "ple.head_offsets": list[Int64],
            "ple.head_vocab_sizes": list[Int64],
        },
        tensor_names={"indexer.attn_k": ["indexer.k_proj"]},
    ),
)
