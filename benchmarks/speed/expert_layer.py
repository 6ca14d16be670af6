"""Makes a layer of random experts of DeepSeek-V3's shape, and times a peer on that layer and nothing else."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from model_writer import HEAD_DIM, ModelWriter
from peers import Peer

from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import BlockExperts, QuantMatrix
from rapidmoe.weights.kinds import Kind

WIDTH = 2048
HIDDEN = 7168
TOP_K = 8
DECODE_TOKENS = 64

# A peer gives the last layer's experts only a prompt's last token, so its model needs a second layer. llama.cpp's
# `-embd 1` would lift that, but ik_llama.cpp's would not.
_PEER_LAYERS = 2
_HOLLOW_WIDTH = 32


class LayerTimes(NamedTuple):
    """Holds the times that an engine's experts take over one token, and over a whole prompt."""

    token_s: float
    prompt_s: float


def repeated_expert(kind: Kind, count: int, width: int = WIDTH) -> BlockExperts:
    """Returns a layer whose experts are all views of one, because random weights take longer to make than to time.

    An engine that loads the layer has a copy of each, at an address of its own, so no cache gains from their likeness.
    """

    def repeated(stack: QuantMatrix) -> QuantMatrix:
        data = np.broadcast_to(stack.data, (count, *stack.data.shape[1:]))
        row_scales = None if stack.row_scales is None else stack.row_scales.repeat(count, axis=0)
        return replace(stack, data=data, row_scales=row_scales)

    one = synthetic.block_experts(np.random.default_rng(0), (1, width, HIDDEN), (kind, kind, kind))
    return BlockExperts(gate=repeated(one.gate), up=repeated(one.up), down=repeated(one.down))


class PeerModels:
    """Writes the models that a peer is timed on: a real one with the given experts, and two hollow ones.

    A hollow model has very narrow experts, so subtracting its time leaves out attention, routing and the head. The
    one for decode routes to a single expert. The one for prefill routes to as many as the real model, so that it has
    the same large buffers. Their page faults then cancel, and no time need be spent on a warm-up.
    """

    def __init__(self, folder: Path, experts: BlockExperts) -> None:
        narrow = repeated_expert(Kind.Q4_0, experts.count, _HOLLOW_WIDTH)
        self._real = _write_model(folder / "real.gguf", experts, TOP_K)
        self._hollow_for_prefill = _write_model(folder / "hollow-prefill.gguf", narrow, TOP_K)
        self._hollow_for_decode = _write_model(folder / "hollow-decode.gguf", narrow, top_k=1)
        os.sync()  # Otherwise the files would be written back during the first round.

    def time(self, peer: Peer, threads: int, prompt_tokens: int) -> LayerTimes:
        """Returns the peer's times in the experts of one layer."""
        run = partial(
            peer.cold_prefill_and_decode_s,
            threads=threads,
            prompt_tokens=prompt_tokens,
            answer_tokens=DECODE_TOKENS // _PEER_LAYERS,
        )
        real_prefill_s, real_decode_s = run(self._real)
        hollow_prefill_s, _ = run(self._hollow_for_prefill)
        _, hollow_decode_s = run(self._hollow_for_decode)
        token_s = (real_decode_s - hollow_decode_s) / _PEER_LAYERS
        prompt_s = (real_prefill_s - hollow_prefill_s - token_s) / (_PEER_LAYERS - 1)
        return LayerTimes(token_s=token_s, prompt_s=prompt_s)


def _write_model(path: Path, experts: BlockExperts, top_k: int) -> Path:
    """Writes a Qwen3-MoE model with these experts in each layer, and as little else as can be."""
    sizes = {
        "block_count": _PEER_LAYERS,
        "feed_forward_length": experts.width,
        "expert_feed_forward_length": experts.width,
        "expert_count": experts.count,
        "expert_used_count": top_k,
    }
    model = ModelWriter(path, "qwen3moe", HIDDEN, sizes)
    for layer in range(_PEER_LAYERS):
        for name, size in (("attn", HIDDEN), ("ffn", HIDDEN), ("attn_q", HEAD_DIM), ("attn_k", HEAD_DIM)):
            model.add(f"blk.{layer}.{name}_norm", np.ones(size, np.float32))
        for name in "qkv":
            model.add_matrix(f"blk.{layer}.attn_{name}", HEAD_DIM, HIDDEN)
        model.add_matrix(f"blk.{layer}.attn_output", HIDDEN, HEAD_DIM)
        router = model.random.standard_normal((experts.count, HIDDEN), np.float32) / HIDDEN**0.5
        model.add(f"blk.{layer}.ffn_gate_inp", router)
        for name, stack in vars(experts).items():
            model.add_experts(f"blk.{layer}.ffn_{name}_exps", stack)
    return model.finish()
