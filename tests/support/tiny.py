"""Small random models, saved as their publishers save them."""

import json
import random
import re
import string
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from support import published

VOCAB, TOP_K, LAYERS, CONTEXT = 333, 3, 7, 4096
WORDS = "the of a river stone counts 12 7 slowly été мир 世界 def return ( ) , . and north light was"
CONTROLS = ["<|end|>", "<|role|>", "<|text|>"]
TEMPLATE = (
    "{% for message in messages %}<|role|>{{ message['role'] }}<|text|>{{ message['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant<|text|>{% endif %}"
)
CONFIG = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "hidden_size": 256,
    "intermediate_size": 150,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 5,
    "num_experts_per_tok": TOP_K,
    "vocab_size": VOCAB,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}

# No two dimensions of a model are equal. YaRN starts from 48 positions, so that tests pass its original length.
_ALL = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "vocab_size": VOCAB,
    "max_position_embeddings": 1920,
    "eos_token_id": 0,
}
_YARN = {"original_max_position_embeddings": 48}
_DEEPSEEK = _ALL | {
    "intermediate_size": 352,
    "moe_intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 416,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 128,
    "n_routed_experts": 18,
    "num_experts_per_tok": 5,
}
_HYBRID = _ALL | {
    "full_attention_interval": 2,
    "num_attention_heads": 8,
    "head_dim": 96,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "moe_intermediate_size": 160,
    "shared_expert_intermediate_size": 288,
    "num_experts": 7,
    "num_experts_per_tok": 5,
}
MODELS = {
    "granite": CONFIG | _ALL | {"intermediate_size": 160, "num_local_experts": 7, "num_experts_per_tok": 5},
    "deepseek_v3": published.DEEPSEEK_V3
    | _DEEPSEEK
    | {"first_k_dense_replace": 1, "q_lora_rank": 224, "n_group": 6, "topk_group": 2}
    | {"rope_scaling": published.DEEPSEEK_V3["rope_scaling"] | _YARN},
    "deepseek_v2": published.DEEPSEEK_V2_LITE
    | _DEEPSEEK
    | {"rope_scaling": published.DEEPSEEK_V2_LITE["rope_scaling"] | _YARN},
    "qwen3": published.QWEN3_235B
    | _ALL
    | {"moe_intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 96}
    | {"num_experts": 7, "num_experts_per_tok": 4, "rope_scaling": {"type": "yarn", "factor": 40.0} | _YARN},
    "qwen2": published.QWEN2_57B
    | _ALL
    | {"moe_intermediate_size": 160, "shared_expert_intermediate_size": 288, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "num_experts": 7, "num_experts_per_tok": 4},
    "qwen3_5": published.QWEN3_5_35B
    | _HYBRID
    | {"rope_parameters": published.QWEN3_5_35B["rope_parameters"] | {"rope_theta": 1e4, "mrope_section": [4, 4, 4]}},
    "qwen3_next": published.QWEN3_NEXT_80B | _HYBRID | {"rope_scaling": {"type": "yarn", "factor": 40.0} | _YARN},
    "mixtral": published.MIXTRAL
    | _ALL
    | {"intermediate_size": 160, "num_attention_heads": 8, "num_key_value_heads": 4, "num_local_experts": 5},
}


def words(count, seed=0):
    rng = random.Random(seed)
    stock = [*WORDS.split(), "\n"]
    return " ".join(rng.choice(stock) for _ in range(count))


def noise(count, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_letters + string.digits + string.punctuation, k=count))


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(len(CONTROLS), VOCAB), k=count)


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([words(2000)], trainer)
    return tokenizer


def random_tensor(name, shape, config, generator):
    if "norm" in name:
        adds_one = "linear_num_key_heads" in config and "linear_attn" not in name
        return torch.rand(shape, generator=generator) + (-0.5 if adds_one else 0.5)
    if name.endswith("A_log"):  # Some heads forget within a token, and some remember for hundreds.
        return torch.rand(shape, generator=generator) * 7 - 6
    if name.endswith("bias"):
        return torch.randn(shape, generator=generator) * (0.2 if "correction" in name else 0.7)
    gain = 5 if "embed" in name or "lm_head" in name else 2 if "router" in name or ".gate." in name else 1
    if "residual_multiplier" not in config and re.search(r"o_proj|out_proj|down_proj|w2", name):
        gain = 0.15  # as in a trained model, a layer adds less than the hidden state holds, so errors do not snowball
    return torch.randn(shape, generator=generator) * gain / shape[-1] ** 0.5


def as_stored(name, tensor, config, dtype=torch.bfloat16):
    """One tensor or, under FP8, a projection and its scales."""
    if "quantization_config" not in config or "_proj" not in name:
        return {name: tensor if "correction" in name else tensor.to(dtype)}
    rows, columns = tensor.shape
    blocks = torch.nn.functional.pad(tensor, (0, -columns % 128, 0, -rows % 128)).unflatten(0, (-1, 128))
    blocks = blocks.unflatten(2, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    scales *= 1 + torch.arange(scales.numel()).view(scales.shape) % 5  # so that no block can pass for its neighbour
    eights = (blocks / scales).flatten(2).flatten(0, 1)[:rows, :columns].to(torch.float8_e4m3fn)
    return {name: eights.contiguous(), f"{name}_scale_inv": scales[:, 0, :, 0]}


def write_checkpoint(folder: Path, seed=0, edit=None, model=None, shards=1, dtype=torch.bfloat16, **overrides) -> Path:
    """Without `model`, the seven-layer Granite that most tests use. Tensors are dealt to the shards in turn."""
    config = (MODELS[model] if model else CONFIG) | overrides
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: random_tensor(name, shape, config, generator) for name, shape in published.tensor_shapes(config).items()
    }
    if edit:
        edit(tensors)
    stored = [item for name, tensor in tensors.items() for item in as_stored(name, tensor, config, dtype).items()]
    write_folder(folder, config, (dict(stored[first::shards]) for first in range(shards)), shards)
    return folder


def write_folder(folder, config, shards, count):
    folder.mkdir(parents=True)
    homes = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{count:06}.safetensors" if count > 1 else "model.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        homes |= dict.fromkeys(tensors, name)
    if count > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    make_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(
        json.dumps(published.multimodal_config(config) if published.is_multimodal(config) else config)
    )
    settings = {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    if config.get("eos_token_id") is not None:  # Some tests need a model that never stops.
        settings["eos_token"] = CONTROLS[0]
    if published.is_multimodal(config):  # Its class in transformers would otherwise add a token of its own for these.
        settings |= {"pad_token": CONTROLS[0], "unk_token": CONTROLS[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def read_tensors(folder):
    """In float32, by torch's own FP8."""
    tensors = {name: t.float() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales, weight = torch.kron(tensors.pop(name), torch.ones(128, 128)), tensors[name.removesuffix("_scale_inv")]
        weight *= scales[: weight.shape[0], : weight.shape[1]]
    return tensors
