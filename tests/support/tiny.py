"""A small random Granite, saved under the published tensor names and config keys."""

import json
import random
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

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


def write_checkpoint(folder: Path, seed=0, edit=None, **overrides) -> Path:
    config = CONFIG | overrides
    generator = torch.Generator().manual_seed(seed)
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]

    def matrix(*shape, gain=1.0):
        return torch.randn(shape, generator=generator) * gain / shape[-1] ** 0.5

    def norm():
        return torch.rand(hidden, generator=generator) + 0.5

    tensors = {"model.embed_tokens.weight": matrix(VOCAB, hidden, gain=5), "model.norm.weight": norm()}
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = matrix(VOCAB, hidden, gain=5)
    for layer in range(config["num_hidden_layers"]):
        tensors |= {
            f"model.layers.{layer}.{name}.weight": tensor
            for name, tensor in {
                "input_layernorm": norm(),
                "post_attention_layernorm": norm(),
                "self_attn.q_proj": matrix(hidden, hidden),
                "self_attn.k_proj": matrix(kv, hidden),
                "self_attn.v_proj": matrix(kv, hidden),
                "self_attn.o_proj": matrix(hidden, hidden),
                "block_sparse_moe.router.layer": matrix(experts, hidden, gain=2),
                "block_sparse_moe.input_linear": matrix(experts, 2 * width, hidden),
                "block_sparse_moe.output_linear": matrix(experts, hidden, width),
            }.items()
        }
    if edit:
        edit(tensors)
    folder.mkdir(parents=True)
    save_file(
        {name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    make_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"chat_template": TEMPLATE, "eos_token": CONTROLS[0], "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
