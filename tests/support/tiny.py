"""Small random models, saved as their publishers save them."""

import json
import random
import string
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from support import published
from support.families import publisher_of, publishers
from support.publisher import SMALL, SMALL_DEEPSEEK, SMALL_YARN, VOCAB

TOP_K, LAYERS, CONTEXT = 3, 7, 4096
FULL_REFINE, MAX_REFINE = 5.4, 6  # With both stages, the first R reads everything, and the second is the most allowed.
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

# No two dimensions of a model are equal.
_HYBRID = SMALL | {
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
    "granite": CONFIG | SMALL | {"intermediate_size": 160, "num_local_experts": 7, "num_experts_per_tok": 5},
    "deepseek_v3": published.DEEPSEEK_V3
    | SMALL_DEEPSEEK
    | {"first_k_dense_replace": 1, "q_lora_rank": 224, "n_group": 6, "topk_group": 2}
    | {"rope_scaling": published.DEEPSEEK_V3["rope_scaling"] | SMALL_YARN},
    "deepseek_v2": published.DEEPSEEK_V2_LITE
    | SMALL_DEEPSEEK
    | {"rope_scaling": published.DEEPSEEK_V2_LITE["rope_scaling"] | SMALL_YARN},
    "qwen3": published.QWEN3_235B
    | SMALL
    | {"moe_intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 96}
    | {"num_experts": 7, "num_experts_per_tok": 4, "rope_scaling": {"type": "yarn", "factor": 40.0} | SMALL_YARN},
    "qwen2": published.QWEN2_57B
    | SMALL
    | {"moe_intermediate_size": 160, "shared_expert_intermediate_size": 288, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "num_experts": 7, "num_experts_per_tok": 4},
    "qwen3_5": published.QWEN3_5_35B
    | _HYBRID
    | {"rope_parameters": published.QWEN3_5_35B["rope_parameters"] | {"rope_theta": 1e4, "mrope_section": [4, 4, 4]}},
    "qwen3_next": published.QWEN3_NEXT_80B | _HYBRID | {"rope_scaling": {"type": "yarn", "factor": 40.0} | SMALL_YARN},
    "mixtral": published.MIXTRAL
    | SMALL
    | {"intermediate_size": 160, "num_attention_heads": 8, "num_key_value_heads": 4, "num_local_experts": 5},
}
# `support.ggufs` can write these as GGUF. The others have recorded headers (`support.recorded_ggufs`).
WRITTEN_AS_GGUF = list(MODELS)
MODELS |= {name: config for publisher in publishers() for name, config in publisher.small.items()}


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


def as_stored(name, tensor, config, dtype=torch.bfloat16):
    """One tensor or, under FP8, a projection and its scales."""
    if "quantization_config" not in config or "_proj" not in name or tensor.ndim == 1:
        return {name: tensor if "correction" in name or not tensor.is_floating_point() else tensor.to(dtype)}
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
    publisher = publisher_of(config)
    shapes = publisher.tensor_shapes(config)
    tensors = {name: publisher.random_tensor(name, shape, config, generator) for name, shape in shapes.items()}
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
    config_json = publisher_of(config).config_json(config)
    (folder / "config.json").write_text(json.dumps(config_json))
    settings = {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    if config.get("eos_token_id") is not None:  # Some tests need a model that never stops.
        settings["eos_token"] = CONTROLS[0]
    if "text_config" in config_json:  # Its class in transformers would otherwise add a token of its own for these.
        settings |= {"pad_token": CONTROLS[0], "unk_token": CONTROLS[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def read_tensors(folder):
    """In float32, by torch's own FP8."""
    tensors = {name: t.float() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales, weight = torch.kron(tensors.pop(name), torch.ones(128, 128)), tensors[name.removesuffix("_scale_inv")]
        weight *= scales[: weight.shape[0], : weight.shape[1]]
    return tensors
