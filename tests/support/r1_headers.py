"""Writes GGUFs of DeepSeek-R1's real shapes as sparse files, whose headers are whole and whose weights take no disk."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type

from support import ggufs, published

CONFIG = published.DEEPSEEK_V3


class Mix(NamedTuple):
    """Gives a file's types. `experts` maps a layer to those of its gate, up and down, and `others` a role to its."""

    experts: Callable[[int], tuple[Type, Type, Type]]
    others: dict[str, Type]


def uniform(kind):
    return Mix(lambda layer: (kind, kind, kind), dict.fromkeys(_DYNAMIC, kind) | {"attn_k_b": Type.Q8_0})


def _by_layer(*formats):
    """Returns `Mix.experts` for a file in which two layers in three have the first format, and the rest take turns."""
    return lambda layer: formats[0] if layer % 3 else formats[1 + layer // 3 % (len(formats) - 1)]


_DYNAMIC = {
    **dict.fromkeys(["token_embd", "attn_q_a", "attn_q_b", "attn_output", "ffn_gate", "ffn_up"], Type.Q4_K),
    **dict.fromkeys(["ffn_gate_shexp", "ffn_up_shexp"], Type.Q5_K),
    **dict.fromkeys(["output", "attn_kv_a_mqa", "ffn_down", "ffn_down_shexp"], Type.Q6_K),
    "attn_k_b": Type.Q8_0,
    "attn_v_b": Type.Q8_0,
}
_JOINED = {role: kind for role, kind in _DYNAMIC.items() if not role.endswith(("_k_b", "_v_b"))}

# These imitate Unsloth's dynamic mixes, in which the experts' types vary by layer. They are not copies of any one file.
TWO_BIT_MIXES = {
    "Q2_K_XL": Mix(
        _by_layer(
            (Type.Q2_K, Type.Q2_K, Type.Q3_K),
            (Type.Q2_K, Type.Q2_K, Type.Q4_K),
            (Type.Q3_K, Type.Q3_K, Type.Q3_K),
            (Type.Q2_K, Type.Q2_K, Type.Q2_K),
            (Type.Q3_K, Type.Q3_K, Type.Q4_K),
        ),
        _DYNAMIC,
    ),
    "IQ2_XXS": Mix(
        _by_layer(
            (Type.IQ2_XXS, Type.IQ2_XXS, Type.IQ3_XXS),
            *((Type.IQ2_XXS, Type.IQ2_XXS, down) for down in (Type.IQ2_XXS, Type.Q2_K, Type.IQ3_S, Type.Q3_K)),
            *((Type.IQ2_S, Type.IQ2_S, down) for down in (Type.IQ3_XXS, Type.Q3_K, Type.IQ4_XS)),
            (Type.Q2_K, Type.Q2_K, Type.Q3_K),
            (Type.Q2_K, Type.Q2_K, Type.Q4_K),
        ),
        _DYNAMIC | {"attn_k_b": Type.Q5_0, "attn_v_b": Type.Q4_K},
    ),
    "old Q2_K_XL": Mix(lambda layer: (Type.Q2_K, Type.Q2_K, Type.Q3_K), _JOINED | {"attn_kv_b": Type.Q6_K}),
}


def write_r1(path, mix):
    """Returns the bytes of each tensor by name, as the `gguf` package counts them."""
    writer = gguf.GGUFWriter(path, "deepseek2")
    settings = ggufs.header_settings(CONFIG, mla="joined" if "attn_kv_b" in mix.others else "apart")
    ggufs.add_values(writer, {f"deepseek2.{key}": value for key, value in settings.items()})
    sizes = {}
    for name, (shape, kind) in _tensors(mix).items():
        sizes[name] = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, None, sizes[name], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    extents = [path.stat().st_size, *sizes.values()]
    os.truncate(path, sum(writer.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT) for size in extents))
    return sizes


def _tensors(mix):
    """Returns each tensor's shape and type. One whose role the mix does not name is in float32."""
    table = (CONFIG["vocab_size"], CONFIG["hidden_size"])
    tensors = {f"{role}.weight": (table, mix.others[role]) for role in ("token_embd", "output")}
    tensors["output_norm.weight"] = (table[1:], Type.F32)
    for layer in range(CONFIG["num_hidden_layers"]):
        kinds = mix.others | dict(zip(_mlp("_exps", 0), mix.experts(layer), strict=True))
        for role, shape in (_attention(joined="attn_kv_b" in kinds) | _feed_forward(layer)).items():
            suffix = "bias" if role == "exp_probs_b" else "weight"
            tensors[f"blk.{layer}.{role}.{suffix}"] = (shape, kinds.get(role, Type.F32))
    return tensors


def _attention(joined):
    apart = {"attn_k_b": (128, 512, 128), "attn_v_b": (128, 128, 512)}
    return ({"attn_kv_b": (128 * 256, 512)} if joined else apart) | {
        "attn_norm": (7168,),
        "attn_q_a": (1536, 7168),
        "attn_q_a_norm": (1536,),
        "attn_q_b": (128 * 192, 1536),
        "attn_kv_a_mqa": (576, 7168),
        "attn_kv_a_norm": (512,),
        "attn_output": (7168, 128 * 128),
        "ffn_norm": (7168,),
    }


def _feed_forward(layer):
    if layer < CONFIG["first_k_dense_replace"]:
        return _mlp("", 18432)
    stacks = {role: (256, *shape) for role, shape in _mlp("_exps", 2048).items()}
    return stacks | _mlp("_shexp", 2048) | {"ffn_gate_inp": (256, 7168), "exp_probs_b": (256,)}


def _mlp(suffix, width):
    return {f"ffn_gate{suffix}": (width, 7168), f"ffn_up{suffix}": (width, 7168), f"ffn_down{suffix}": (7168, width)}
