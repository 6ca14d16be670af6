"""Times one gated delta rule layer of Qwen3.5-35B's shape, with random Q8_0 projections.

Both sides run a stack of such layers, so that no layer's weights or state stay in the cache, and divide by its depth.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch
from measurement import RAPIDMOE, Measurement, Options, Timing, warm_mean
from model_writer import HEAD_DIM, ModelWriter
from peers import PeerError
from torch import Tensor

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.layers.common.decoder import Layer
from rapidmoe.layers.common.spec import Recurrent, is_matrix
from rapidmoe.layers.gated_delta import GatedDeltaNet
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import MailboxShape, private_mailbox
from rapidmoe.weights import synthetic

from support.refining import timed

LAYERS = 8  # Their weights take 287 MB.
HIDDEN = 2048
DECAY_RATE = -0.1
PROMPT_TOKENS = 512
DECODE_TOKENS = 32
DECODE = "Qwen3.5 delta layer, one token"
PREFILL = f"Qwen3.5 delta layer, {PROMPT_TOKENS} tokens"


REAL = GatedDeltaNet(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_taps=4, tiled_heads=True)
HOLLOW = GatedDeltaNet(key_heads=1, value_heads=1, key_dim=32, value_dim=32, conv_taps=4, tiled_heads=True)


def random_layer(device: CpuDevice, random: np.random.Generator) -> Layer:
    """Returns what `GatedDeltaNet.forward` reads of a decoder layer: its weights, and one sequence's state."""
    matrices = {}
    tensors = {}
    for name, spec in REAL.tensors(HIDDEN).items():
        if is_matrix(spec):
            outputs, inputs = spec.shape
            matrices[name] = device.dense.load_matrix(synthetic.matrix(random, outputs, inputs))
        else:
            tensors[name] = device.load_array(random.standard_normal(spec.shape, np.float32))
    tensors["delta_decay_rate"].fill_(DECAY_RATE)
    state = {}
    for name, state_spec in REAL.state().items():
        assert isinstance(state_spec, Recurrent)
        state[name] = device.dense.new_state(1, state_spec.shape)
    config = SimpleNamespace(norm_eps=1e-6)
    layer = SimpleNamespace(ops=device.dense, config=config, matrices=matrices, tensors=tensors, state=state)
    return cast(Layer, layer)


def step(layers: list[Layer], rows: int) -> Callable[[], Tensor]:
    """Returns a function that takes one sequence's next rows through all the layers."""
    first_input = torch.randn(rows, HIDDEN)
    batch = empty_batch(rows, sequences=1, pages=1, layers=1, urgent=rows == 1)
    batch.row_starts[1] = rows
    batch.read_slots[0] = 0
    batch.write_slots[0] = 0

    def run() -> Tensor:
        x = first_input
        for layer in layers:
            x = REAL.forward(layer, x, batch, carried={})
        return x

    return run


def write_model(path: Path, shape: GatedDeltaNet) -> Path:
    """Writes a Qwen3.5 model with delta rules of this shape, and as little else as can be."""
    value_width = shape.value_heads * shape.value_dim
    channels = 2 * shape.key_heads * shape.key_dim + value_width
    mlp_width = 32
    sizes = {
        "block_count": LAYERS + 1,
        "full_attention_interval": LAYERS + 1,
        "feed_forward_length": mlp_width,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": shape.conv_taps,
        "ssm.inner_size": value_width,
        "ssm.state_size": shape.value_dim,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.group_count": shape.key_heads,
    }
    model = ModelWriter(path, "qwen35", HIDDEN, sizes)
    model.gguf.add_rope_dimension_sections([11, 11, 10, 0])
    for layer in range(LAYERS):
        block = f"blk.{layer}"
        model.add(f"{block}.ssm_norm", np.ones(shape.value_dim, np.float32))
        # The projections are fused as far as llama.cpp can read them.
        model.add_matrix(f"{block}.attn_qkv_gate", channels + value_width, HIDDEN)
        model.add_matrix(f"{block}.ssm_beta_alpha", 2 * shape.value_heads, HIDDEN)
        model.add_matrix(f"{block}.ssm_out", HIDDEN, value_width)
        model.add(f"{block}.ssm_conv1d", model.random.standard_normal((channels, shape.conv_taps), np.float32))
        model.add(f"{block}.ssm_a", np.full(shape.value_heads, DECAY_RATE, np.float32), suffix="")
        model.add(f"{block}.ssm_dt", np.zeros(shape.value_heads, np.float32), suffix=".bias")

    # llama.cpp cannot run this architecture without an attention layer, so the last layer has one head.
    block = f"blk.{LAYERS}"
    model.add_matrix(f"{block}.attn_q", 2 * HEAD_DIM, HIDDEN)
    for name in "kv":
        model.add_matrix(f"{block}.attn_{name}", HEAD_DIM, HIDDEN)
    for name in "qk":
        model.add(f"{block}.attn_{name}_norm", np.ones(HEAD_DIM, np.float32))
    model.add_matrix(f"{block}.attn_output", HIDDEN, HEAD_DIM)

    for layer in range(LAYERS + 1):
        block = f"blk.{layer}"
        model.add(f"{block}.attn_norm", np.ones(HIDDEN, np.float32))
        model.add(f"{block}.post_attention_norm", np.ones(HIDDEN, np.float32))
        model.add_matrix(f"{block}.ffn_gate", mlp_width, HIDDEN)
        model.add_matrix(f"{block}.ffn_up", mlp_width, HIDDEN)
        model.add_matrix(f"{block}.ffn_down", HIDDEN, mlp_width)
    return model.finish()


def peer_layer_s(model_s: Callable[[Path], float], real: Path, hollow: Path) -> float:
    """Returns a peer's time in one layer, given a function that times a model.

    The hollow model has under 1% of the real one's work in its delta rules, so the difference leaves out the rest of
    the model. It also leaves out the fixed cost of each of the peer's operations, which favours the peer.
    """
    return (model_s(real) - model_s(hollow)) / LAYERS


def measure(options: Options, folder: Path) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    host = Host(CpuAffinity(node=None, cpus=options.cpus, own_cores=True))
    device = CpuDevice(host, private_mailbox(MailboxShape(rows=1, top_k=1, width=256, hidden=HIDDEN)))
    random = np.random.default_rng(0)
    layers = [random_layer(device, random) for _ in range(LAYERS)]
    # As in a worker, decode replays a graph and prefill is launched eagerly.
    decode = device.capture(step(layers, 1))
    prefill = step(layers, PROMPT_TOKENS)
    if options.peers:
        real = write_model(folder / "real.gguf", REAL)
        hollow = write_model(folder / "hollow.gguf", HOLLOW)
        os.sync()

    peers = list(options.peers)
    for _ in range(options.rounds):
        host.stream.pin(options.cpus)
        yield Timing(DECODE, RAPIDMOE, warm_mean(partial(timed, decode), DECODE_TOKENS) / LAYERS)
        yield Timing(PREFILL, RAPIDMOE, warm_mean(partial(timed, prefill), 1) / LAYERS)
        os.sched_setaffinity(0, options.cpus)
        for peer in list(peers):
            decode_s = partial(peer.decode_s, threads=options.threads, tokens=DECODE_TOKENS)
            prefill_s = partial(peer.prefill_s, threads=options.threads, tokens=PROMPT_TOKENS)
            try:
                yield Timing(DECODE, peer.name, peer_layer_s(decode_s, real, hollow))
                yield Timing(PREFILL, peer.name, peer_layer_s(prefill_s, real, hollow))
            except PeerError as error:  # Not every peer reads this architecture's fused tensors.
                print(f"{peer.name} is left out of the delta layer, because {error}", file=sys.stderr)
                peers.remove(peer)
