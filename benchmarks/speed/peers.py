"""Runs a peer's `llama-bench`, and writes the models of random weights that it times experts on."""

import argparse
import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
from model_writer import HEAD_DIM, ModelWriter

from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K

LAYERS = 2


class Peer:
    """Runs another engine's `llama-bench`. It is built from the value of --peer, which is NAME=PATH [FLAGS]."""

    def __init__(self, flag_value: str) -> None:
        self.name, _, command = flag_value.partition("=")
        self._command = shlex.split(command)
        try:
            usage = subprocess.run([*self._command, "--help"], capture_output=True, text=True, check=False).stdout
        except OSError as error:
            raise argparse.ArgumentTypeError(f"cannot run '{command}': {error.strerror}") from None
        self._has_depth = "--n-depth" in usage  # ik_llama.cpp has -gp instead.

    def prefill_s(self, model: Path, threads: int, tokens: int) -> float:
        """Returns the time of a whole prompt."""
        return tokens / self._tokens_per_s(model, threads, {"-p": tokens, "-n": 0})

    def decode_s(self, model: Path, threads: int, tokens: int, context_tokens: int = 0) -> float:
        """Returns the mean time of one token, in an answer of `tokens` that follows a context."""
        flags: dict[str, int | str]
        if not context_tokens:
            flags = {"-p": 0, "-n": tokens}
        elif self._has_depth:
            flags = {"-p": 0, "-n": tokens, "-d": context_tokens}
        else:
            flags = {"-p": 0, "-n": 0, "-gp": f"{context_tokens},{tokens}"}
        return 1 / self._tokens_per_s(model, threads, flags)

    def _tokens_per_s(self, model: Path, threads: int, flags: dict[str, int | str]) -> float:
        """Runs the one test that the flags describe, once."""
        command = [*self._command, "-m", str(model), "-t", str(threads), "-r", "1", "-o", "json"]
        for flag, value in flags.items():
            command += [flag, str(value)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise SystemExit(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        json_start = done.stdout.index("[")
        (test,) = json.loads(done.stdout[json_start:])
        return float(test["avg_ts"])


def write_model(path: Path, shape: synthetic.Shape, top_k: int) -> Path:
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
