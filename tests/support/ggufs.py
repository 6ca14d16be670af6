"""Writes a tiny checkpoint as GGUF, in today's layout and in those that llama.cpp's converter no longer makes."""

import json
import re

import gguf
import numpy as np

from rapidmoe.weights import synthetic
from rapidmoe.weights.kinds import Kind

from support import tiny

# These name members of `gguf.MODEL_ARCH`.
ARCHITECTURES = {
    "deepseek_v3": "DEEPSEEK2",
    "deepseek_v2": "DEEPSEEK2",
    "qwen3_moe": "QWEN3MOE",
    "qwen2_moe": "QWEN2MOE",
    "qwen3_5_moe_text": "QWEN35MOE",
    "qwen3_next": "QWEN3NEXT",
    "mixtral": "LLAMA",
    "granitemoe": "GRANITE_MOE",
}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], "expert_count"),
    "num_experts_per_tok": "expert_used_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "full_attention_interval": "full_attention_interval",
}


def write_gguf(folder, path, mla="apart", experts="stacked", delta="apart", keys=None, edit=None, **splitting):
    """`keys` changes the header; None removes one."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.pop("text_config", {})
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[config["model_type"]]]
    name = gguf.MODEL_ARCH_NAMES[architecture]
    values = {f"{name}.{key}": value for key, value in header_settings(config, mla).items()} | vocabulary(folder)
    tensors = _tensors(folder, config, gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]))
    if "linear_num_key_heads" in config:
        _lay_out_hybrid(tensors, config, delta)
    _lay_out(tensors, config, mla, experts)
    if edit:
        edit(tensors)
    return write(path, name, values | (keys or {}), tensors, **splitting)


def with_kinds(kinds):
    """An `edit`: the tensors that `kinds` names, without `.weight`, get these types.

    A type that `gguf` cannot quantize to gets random weights of the same size.
    """

    def edit(tensors):
        for stem, kind in kinds.items():
            floats = tensors[f"{stem}.weight"]
            try:
                tensors[f"{stem}.weight"] = gguf.quantize(floats, kind).view(np.uint8), kind
            except NotImplementedError:
                random = np.random.default_rng(list(f"{stem}.weight".encode()))
                shape = (1, *floats.shape)[-3:]
                stack = synthetic.block_experts(random, shape, (kind, Kind.Q8_0, Kind.Q8_0), floats.std() / 0.03).gate
                tensors[f"{stem}.weight"] = stack.data.reshape(*floats.shape[:-1], -1), kind
                if stack.row_scales is not None:
                    tensors[f"{stem}.scale"] = stack.row_scales[:, 0]
                    tensors[f"{stem}.input_scale"] = np.ones(len(stack.data), np.float32)

    return edit


def with_expert_kinds(by_layer):
    """An `edit`: each layer's gate, up and down in these types."""
    return with_kinds(
        {
            f"blk.{layer}.ffn_{part}_exps": kind
            for layer, kinds in enumerate(by_layer)
            for part, kind in zip(("gate", "up", "down"), kinds, strict=True)
        }
    )


def decoded(matrix):
    """Returns a `QuantMatrix`'s weights without RapidMoE's own decoding: by `gguf`, or as ggml defines Q2_0."""
    if matrix.kind == Kind.Q2_0:
        blocks = np.ascontiguousarray(matrix.data).view([("d", "<f2"), ("qs", "u1", 16)])
        bits = np.unpackbits(blocks["qs"], axis=-1, bitorder="little").astype(np.float32)
        weights = blocks["d"][..., None].astype(np.float32) * (bits[..., ::2] + 2 * bits[..., 1::2] - 1)
        weights = weights.reshape(*matrix.data.shape[:-1], -1)
    else:
        weights = gguf.dequantize(matrix.data, gguf.GGMLQuantizationType(matrix.kind))
    if matrix.row_scales is not None:
        weights = weights * matrix.row_scales[..., None]
    return weights[..., : matrix.columns]


def train_sentencepiece(folder):
    """Returns a small SentencePiece model, and the keys in which a GGUF header holds it."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([f"[INST] {tiny.words(30, seed)} [/INST]" for seed in range(200)]),
        model_prefix=str(folder / "sp"),
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(folder / "sp.model"))
    ids = list(range(350))
    keys = {
        "model": "llama",
        "tokens": model.id_to_piece(ids),
        "scores": model.get_score(ids),
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 91,
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return model, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write(path, architecture, values, tensors, **splitting):
    """A tensor is an array, or an array of bytes and its type. Returns the first shard."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, values.get("general.architecture", architecture), **splitting)
    add_values(writer, values)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (np.ascontiguousarray(tensor), None)
        if kind == Kind.Q2_0:  # The writer works out the shape of bytes from its own table, which lacks this type.
            shape = (*data.shape[:-1], data.shape[-1] // 18 * 64)
            writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=kind)
        else:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def add_values(writer, values):
    """Adds the header's keys, except those that are None, and the architecture, which the writer has already."""
    for key, value in values.items():
        if isinstance(value, list) and any(type(each) is int and each >= 1 << 31 for each in value):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, sub_type=gguf.GGUFValueType.UINT64)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            )


def header_settings(config, mla):
    settings = {key: config[word] for word, key in KEYS.items() if word in config}
    if yarn := config.get("rope_scaling"):
        settings |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(yarn["factor"]),
            "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
            "rope.scaling.yarn_log_multiplier": 0.1 * yarn["mscale_all_dim"] if "mscale_all_dim" in yarn else None,
        }
    if "linear_num_key_heads" in config:
        rope = config.get("rope_parameters", config)
        settings["rope.freq_base"] = rope["rope_theta"]
        settings["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
        settings["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    if rank := config.get("kv_lora_rank"):
        key, value = config["qk_nope_head_dim"] + config["qk_rope_head_dim"], config["v_head_dim"]
        lengths = {"key_length": key, "value_length": value}
        if mla == "apart":
            lengths = {f"{name}_mla": size for name, size in lengths.items()}
            lengths |= {"key_length": rank + config["qk_rope_head_dim"], "value_length": rank, "head_count_kv": 1}
        settings |= {f"attention.{name}": size for name, size in lengths.items()}
        settings["expert_gating_func"] = 2 if config["scoring_func"] == "sigmoid" else 1
        settings["expert_weights_norm"] = config["norm_topk_prob"] or None
    return settings


def vocabulary(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    padding = [f"[PAD{index}]" for index in range(len(tokens), tiny.VOCAB)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [3 if token in tiny.CONTROLS else 1 for token in tokens] + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def _tensors(folder, config, names):
    """Under the names that the `gguf` package gives them, with experts stacked."""
    stacks, tensors = {}, {}
    for name, tensor in tiny.read_tensors(folder).items():
        name = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        if name.startswith(("mtp.", "model.visual.")):
            continue
        if (layer := re.match(r"model\.layers\.(\d+)", name)) and int(layer[1]) >= config["num_hidden_layers"]:
            continue
        if found := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name.replace("model.", "", "block_sparse" in name)):
            stacks.setdefault(found[1].replace("block_sparse_moe", "feed_forward") + found[3], {})[int(found[2])] = (
                tensor
            )
        elif name.endswith("experts.down_proj"):
            tensors[f"{name}.weight"] = tensor.numpy()
        elif name.endswith(("input_linear.weight", "experts.gate_up_proj")):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                tensors[f"blk.{layer[1]}.ffn_{part}_exps.weight"] = half.numpy()
        else:
            tensors[name.replace("correction_bias", "correction.bias")] = tensor.numpy()
    tensors |= {name: np.stack([stack[e] for e in range(len(stack))]) for name, stack in stacks.items()}
    return {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in tensors.items()}


def _lay_out(tensors, config, mla, experts):
    heads = config["num_attention_heads"]
    for name, tensor in list(tensors.items()):
        if config["model_type"] in ("mixtral", "granitemoe") and re.search(r"attn_[qk]\.", name):
            dim = config.get("head_dim", config["hidden_size"] // heads)
            tensors[name] = tensor.reshape(-1, 2, dim // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        elif "attn_kv_b" in name and mla != "joined":
            keys, values = np.split(tensor.reshape(heads, -1, tensor.shape[1]), [config["qk_nope_head_dim"]], 1)
            for part, held in (("k_b", keys.mT), ("v_b", values)):
                tensors[name.replace("kv_b", part)] = held if mla == "apart" else held.reshape(-1, held.shape[2])
            if mla == "apart":
                del tensors[name]
        elif "gate_exps" in name and experts == "fused":
            pair = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            tensors[name.replace("gate", "gate_up")] = np.concatenate(pair, 1)
        elif "_exps" in name and experts == "single":
            tensors |= {name.replace("_exps", f".{e}"): matrix for e, matrix in enumerate(tensors.pop(name))}


def _lay_out_hybrid(tensors, config, delta):
    """Changes what llama.cpp's converter changes in Qwen3-Next and Qwen3.5. Early files kept `ssm_in` "joined"."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_dim, value_dim = config["linear_key_head_dim"], config["linear_value_head_dim"]

    def tiled(tensor, axis=0, skip=0):
        """Reorders value heads from [key head, repeat] to [repeat, key head], after `skip` other rows."""
        rows = np.arange(skip, tensor.shape[axis]).reshape(key_heads, value_heads // key_heads, -1)
        return tensor.take([*range(skip), *rows.swapaxes(0, 1).ravel()], axis)

    for name in list(tensors):
        tensor = tensors.pop(name)
        name = name.replace("ffn_norm", "post_attention_norm")
        role = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
        if role.endswith("norm") and role != "ssm_norm":
            tensor = tensor + 1
        elif role == "ssm_a":
            tensor = -np.exp(tensor)
        elif role == "ssm_conv1d":
            tensor = tensor[:, 0]
        elif role == "ssm_in" and delta == "apart":
            ends = np.cumsum([key_dim, key_dim, value_heads // key_heads * value_dim])
            parts = np.split(tensor.reshape(key_heads, -1, tensor.shape[1]), ends, 1)
            *qkv, z = (part.reshape(-1, tensor.shape[1]) for part in parts)
            tensors[name.replace("ssm_in", "attn_gate")] = z
            name, tensor = name.replace("ssm_in", "attn_qkv"), np.concatenate(qkv)
        if config["model_type"] != "qwen3_next":
            if role in ("attn_qkv", "ssm_conv1d"):
                tensor = tiled(tensor, skip=2 * key_heads * key_dim)
            elif role in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt", "ssm_out"):
                tensor = tiled(tensor, axis=int(role == "ssm_out"))
        tensors[name] = tensor
