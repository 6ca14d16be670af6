"""Runs a peer's `llama-bench`, and writes the models of random weights that it times experts on."""

import argparse
import json
import shlex
import subprocess

import numpy as np
from model_writer import HEAD_DIM, ModelWriter

from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K

LAYERS = 2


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
    """Writes a Qwen3-MoE model with Q4_K experts of this shape, and as little else as can be."""
    experts, width, hidden = shape
    sizes = {
        "block_count": LAYERS,
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": top_k,
    }
    model = ModelWriter(path, "qwen3moe", hidden, sizes)
    blocks = synthetic.block_experts(model.random, shape, (Q4_K,) * 3)
    for layer in range(LAYERS):
        for name, size in (("attn", hidden), ("ffn", hidden), ("attn_q", HEAD_DIM), ("attn_k", HEAD_DIM)):
            model.add(f"blk.{layer}.{name}_norm", np.ones(size, np.float32))
        for name in "qkv":
            model.add_matrix(f"blk.{layer}.attn_{name}", HEAD_DIM, hidden)
        model.add_matrix(f"blk.{layer}.attn_output", hidden, HEAD_DIM)
        router = model.random.standard_normal((experts, hidden), np.float32) / hidden**0.5
        model.add(f"blk.{layer}.ffn_gate_inp", router)
        for name, matrices in vars(blocks).items():
            model.add(f"blk.{layer}.ffn_{name}_exps", matrices.data, Q4_K)
    return model.finish()
