"""The conversion from start to finish. Memory holds one layer's codes, one float expert and the hidden states."""

import hashlib
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rapidmoe import models
from rapidmoe.convert import workspace
from rapidmoe.convert.calibration import MAX_TOKENS, calibration_sequences
from rapidmoe.convert.codebooks import BASE, RESIDUAL
from rapidmoe.convert.neuron import KEPT_NEURONS, split_layer
from rapidmoe.convert.observe import ObservedExperts, whole_sequences
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.reference import ReferenceDevice
from rapidmoe.models.common import Weights, read_embedding, read_head
from rapidmoe.moe.arbiter import uniform_profile
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Seat
from rapidmoe.weights import bundle
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.codes import vector_bytes
from rapidmoe.weights.config import ModelConfig
from rapidmoe.weights.files import Part, quantize_matrix, replacing, write_part

Report = Callable[[int, int], None]  # layers done, and in all

_WEIGHTS_PER_CORE_SECOND = 2.5e6


def estimate_seconds(config: ModelConfig) -> float:
    return config.expert_weights / _WEIGHTS_PER_CORE_SECOND / torch.get_num_threads()


def estimate_bytes(config: ModelConfig) -> int:
    """The bundle, and the saved hidden states beside it."""
    vectors = config.expert_weights // config.hidden
    coded = sum(vectors * (vector_bytes(book.dims, config.hidden) + 4) for book in (BASE, RESIDUAL))
    attention = config.layers * 2 * (config.heads + config.kv_heads) * config.head_dim
    q8_rows = attention + config.vocab_size * (1 if config.tied_head else 2)
    float_rows = config.layers * (config.experts + 3 * KEPT_NEURONS) + 2 * MAX_TOKENS
    return coded + config.hidden * (q8_rows * 34 // 32 + float_rows * 4)


def convert(source: Path, name: str, out: Path, calibration: Path | None, report: Report) -> None:
    """Does nothing if `out` already holds the result, and resumes if it holds a part."""
    checkpoint = Checkpoint(source)
    config = models.read_config(checkpoint)
    sequences = calibration_sequences(checkpoint.tokenizer(), calibration, config.max_positions)
    if max(map(max, sequences)) >= config.vocab_size:
        raise RapidMoEError(f"The tokenizer in {source} has more tokens than the model's {config.vocab_size}.")
    origin = bundle.Origin("neuron", checkpoint.fingerprint(), hashlib.sha256(repr(sequences).encode()).hexdigest())
    try:
        with workspace.locked(out):
            workspace.claim(out, origin)
            if not bundle.is_bundle(out):
                _check_disk(config, out)
                _write_bundle(checkpoint, config, sequences, out, report)
                bundle.write_manifest(out, name, origin, config)
            workspace.clear_progress(out)
    except OSError as error:
        raise RapidMoEError(
            f"Cannot write to {out}: {error.strerror or error}. Once that is mended, the same command resumes."
        ) from None


def _check_disk(config: ModelConfig, out: Path) -> None:
    needed = estimate_bytes(config) - sum(path.stat().st_size for path in out.iterdir())
    if needed > (free := shutil.disk_usage(out).free):
        raise RapidMoEError(
            f"The conversion needs {needed / 1e9:.2f} GB more in {out}, and {free / 1e9:.2f} GB are free. "
            "Make room, or choose another disk with --out or RAPIDMOE_HOME."
        )


def _write_bundle(
    checkpoint: Checkpoint, config: ModelConfig, sequences: list[list[int]], out: Path, report: Report
) -> None:
    architecture, twins = models.architecture(config.architecture), ReferenceDevice()
    cpus = sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]
    host = Host(Seat(None, tuple(cpus), own_cores=False))  # torch's threads use the same cores in turn
    batch, pages = whole_sequences([len(sequence) for sequence in sequences])
    cache = twins.new_cache(pages, config.kv_heads, config.head_dim)
    embedded = _write_ends(checkpoint, config, [token for sequence in sequences for token in sequence], out)
    hidden, thresholds = workspace.load_progress(out) or (embedded, [])
    del embedded

    for layer in range(len(thresholds), config.layers):
        report(layer, config.layers)
        weights = architecture.read_layer(checkpoint, config, layer)
        observed = ObservedExperts(config, partial(architecture.read_expert, checkpoint, config, layer))
        hidden = architecture.build_layer(twins, config, weights, observed)(hidden, batch, cache)
        if not hidden.sum().isfinite():
            raise RapidMoEError(f"The source model's layer {layer} overflows on the calibration text.")
        split = split_layer(host, config, layer, observed)
        write_part(out / bundle.layer_file(layer), _with_weights(split.device_side, weights))
        write_part(out / bundle.residual_file(layer), split.host_side)
        thresholds.append(split.thresholds)
        workspace.save_progress(out, hidden, thresholds)
    bundle.write_json(out / bundle.PROFILE, uniform_profile(thresholds, config.top_k))
    report(config.layers, config.layers)


def _write_ends(checkpoint: Checkpoint, config: ModelConfig, tokens: list[int], out: Path) -> Tensor:
    """Everything before the first layer and after the last. Returns the first layer's input for `tokens`."""
    tokenizer = checkpoint.tokenizer()
    with replacing(out / bundle.TOKENIZER) as unfinished:
        unfinished.write_text(tokenizer.definition, "utf-8")
    bundle.write_json(out / bundle.TOKENIZER_CONFIG, tokenizer.config)
    write_part(out / bundle.HEAD, _with_weights(Part(), read_head(checkpoint, config)))
    embedding = read_embedding(checkpoint, config)
    write_part(out / bundle.EMBEDDING, Part({"embedding": quantize_matrix(embedding.numpy())}))
    return embedding[tokens] * config.embedding_scale


def _with_weights(part: Part, weights: Weights) -> Part:
    matrices = {name: quantize_matrix(matrix.numpy()) for name, matrix in weights.matrices.items()}
    return Part(matrices, {**part.arrays, **{name: t.numpy() for name, t in weights.tensors.items()}}, part.coded)
