"""Runs a peer's `llama-bench`, and writes the models of random weights that it times experts on."""

import argparse
import json
import shlex
import subprocess

import gguf
import numpy as np

from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K

LAYERS, _VOCABULARY, _HEAD = 2, 512, 128


class Peer:
    def __init__(self, given):
        self.name, _, command = given.partition("=")
        self._command = shlex.split(command)
        try:
            usage = subprocess.run([*self._command, "--help"], capture_output=True, text=True, check=False).stdout
        except OSError as error:
            raise argparse.ArgumentTypeError(f"cannot run '{command}': {error.strerror}") from None
        self._has_depth = "--n-depth" in usage  # ik_llama.cpp has -gp in its place

    def prefill_s(self, model, threads, tokens):
        return tokens / self._rate(model, threads, "-p", tokens, "-n", 0)

    def decode_s(self, model, threads, tokens, context=0):
        """Of one token."""
        if context and not self._has_depth:
            return 1 / self._rate(model, threads, "-p", 0, "-n", 0, "-gp", f"{context},{tokens}")
        return 1 / self._rate(model, threads, "-p", 0, "-n", tokens, *(("-d", context) if context else ()))

    def _rate(self, model, threads, *flags):
        command = [*self._command, *map(str, ("-m", model, "-t", threads, "-r", 1, "-o", "json", *flags))]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise SystemExit(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        (row,) = json.loads(done.stdout[done.stdout.index("[") :])
        return row["avg_ts"]


def write_model(path, shape, top_k):
    """A Qwen3-MoE model with Q4_K experts of this shape, and as little else as can be."""
    (experts, width, hidden), random = shape, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_tokenizer_model("no_vocab")
    writer.add_layer_norm_rms_eps(1e-6)
    sizes = {
        "vocab_size": _VOCABULARY,
        "context_length": 4096,
        "block_count": LAYERS,
        "embedding_length": hidden,
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": top_k,
        "attention.head_count": 1,
        "attention.head_count_kv": 1,
        "attention.key_length": _HEAD,
        "attention.value_length": _HEAD,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"qwen3moe.{key}", size)

    def add(name, tensor, kind=None):
        writer.add_tensor(f"{name}.weight", tensor, raw_dtype=kind)

    def add_matrix(name, outputs, inputs):
        add(name, synthetic.matrix(random, outputs, inputs).data, gguf.GGMLQuantizationType.Q8_0)

    # The embeddings outweigh what the layers add, so that tokens spread evenly over the experts.
    add("token_embd", 100 * random.standard_normal((_VOCABULARY, hidden), np.float32))
    add("output_norm", np.ones(hidden, np.float32))
    add_matrix("output", _VOCABULARY, hidden)
    blocks = synthetic.block_experts(random, shape, (Q4_K,) * 3)
    for layer in range(LAYERS):
        for name, size in (("attn", hidden), ("ffn", hidden), ("attn_q", _HEAD), ("attn_k", _HEAD)):
            add(f"blk.{layer}.{name}_norm", np.ones(size, np.float32))
        for name in "qkv":
            add_matrix(f"blk.{layer}.attn_{name}", _HEAD, hidden)
        add_matrix(f"blk.{layer}.attn_output", hidden, _HEAD)
        add(f"blk.{layer}.ffn_gate_inp", random.standard_normal((experts, hidden), np.float32) / hidden**0.5)
        for name, matrices in vars(blocks).items():
            add(f"blk.{layer}.ffn_{name}_exps", matrices.data, Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
