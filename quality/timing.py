"""Times a bundle's layers on this machine, so that the latency estimator can be fitted to it."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.observe import whole_sequences
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.layers.common.decoder import Layer
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.quality.harness import Harness
from rapidmoe.quality.latency import Curve, Latency, fit
from rapidmoe.store.bundle import Bundle, layer_files

TIMED_ROWS = 512

_TIMED_BYTES = 256 << 20  # Layers of this size are run in turn, so that decode finds none of its weights in a cache.
_FRACTIONS_OF_TOP_K = (0, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
_ROUNDS = 3
_DECODE_STEPS = 16


class _Phase(NamedTuple):
    """Holds a step of prefill or of decode that is ready to be timed."""

    batch: Batch
    run: Callable[[], object]
    rows: int  # One run takes this many tokens through the layers.


def measure_latency(bundle: Bundle, tokens: list[int], report: Callable[[int, int], None]) -> Latency:
    """Fits the latency estimator to timings of the bundle on the `cpu` device.

    It times every dense layer, the first few MoE layers and the head, on real hidden states: `tokens` as a prompt, and
    then some of them again, one by one, as decode steps.
    """
    config = bundle.config
    tokens = tokens[:TIMED_ROWS]
    harness = Harness(bundle, len(tokens) + 1, own_cores=True)
    prompt_batch, decode_batch = _batches(len(tokens), len(config.moe_layers))
    prompt = harness.embed([tokens])
    token = prompt.map(lambda values: torch.zeros_like(values[:1]))

    dense_prefill_s = 0.0
    dense_decode_s = 0.0
    for number in range(config.num_layers):
        if number not in config.moe_layers:
            dense = [harness.load(number).layer]
            outputs = dense[0](prompt, prompt_batch)
            dense_prefill_s += _timed(partial(_forward, dense, prompt, prompt_batch)) / len(tokens)
            dense_decode_s += _timed(harness.device.capture(partial(_forward, dense, token, decode_batch)))
            prompt = outputs

    layer_bytes = sum(map(bundle.size_bytes, layer_files(config, config.moe_layers[0], bundle.manifest.stages)))
    layers = [harness.load(number).layer for number in config.moe_layers[: -(-_TIMED_BYTES // layer_bytes)]]
    replay = harness.device.capture(partial(_forward, layers, token, decode_batch))

    def decode() -> None:
        for step in range(_DECODE_STEPS):
            for target, values in zip(token, prompt, strict=True):
                target.copy_(values[-1 - step % len(values)])
            replay()

    phases = [
        _Phase(batch=prompt_batch, run=partial(_forward, layers, prompt, prompt_batch), rows=len(tokens)),
        _Phase(batch=decode_batch, run=decode, rows=_DECODE_STEPS),
    ]
    head = harness.head()
    prefill_curve, decode_curve = _measure_curves(bundle, phases, len(layers), report)
    head_s = float(np.median([_timed(partial(head, token.hidden)) for _ in range(_DECODE_STEPS)]))
    fitted = fit(prefill_curve, decode_curve, config.top_k)
    return replace(fitted, head_s=head_s, dense_prefill_s=dense_prefill_s, dense_decode_s=dense_decode_s)


def _measure_curves(
    bundle: Bundle, phases: list[_Phase], layers: int, report: Callable[[int, int], None]
) -> list[Curve]:
    """Times each phase at each amount of refinement. The amounts take turns, and each point is a median of rounds.

    `layers` is the number of layers that one run of a phase passes through.
    """
    config = bundle.config
    arbiter = bundle.arbiter(bundle.converted_profile())
    points = len(_FRACTIONS_OF_TOP_K)
    refined = np.empty((len(phases), _ROUNDS, points))
    seconds = np.empty_like(refined)
    for done, (round_index, point) in enumerate(np.ndindex(_ROUNDS, points)):
        report(done, _ROUNDS * points)
        thresholds, _ = arbiter.thresholds(_FRACTIONS_OF_TOP_K[point] * config.top_k)
        for index, phase in enumerate(phases):
            phase.batch.thresholds.numpy()[:] = thresholds[:, None]
            phase.batch.refined.numpy()[:] = 0
            seconds[index, round_index, point] = _timed(phase.run) / phase.rows / layers
            cost = phase.batch.refined.numpy().sum()
            refined[index, round_index, point] = cost / (NEURON_COST * config.expert_width) / phase.rows / layers
    report(_ROUNDS * points, _ROUNDS * points)
    medians = zip(np.median(refined, axis=1), np.median(seconds, axis=1), strict=True)
    return [Curve(refined=amounts, seconds=times) for amounts, times in medians]


def _batches(prompt_rows: int, moe_layers: int) -> tuple[Batch, Batch]:
    """Returns the batches of a prompt and of the token after it. Their recurrent state is in slot 0."""
    page_tables = whole_sequences([prompt_rows + 1], moe_layers).page_tables
    slot = torch.zeros(1, dtype=torch.int32)
    prompt = replace(whole_sequences([prompt_rows], moe_layers), page_tables=page_tables, write_slots=slot)
    token = replace(
        whole_sequences([1], moe_layers),
        positions=torch.tensor([prompt_rows], dtype=torch.int32),
        page_tables=page_tables,
        read_slots=slot,
        write_slots=slot,
    )
    return prompt, token


def _forward(layers: list[Layer], values: Intermediates[Tensor], batch: Batch) -> Tensor:
    for layer in layers:
        values = layer(values, batch)
    return values.hidden


def _timed(work: Callable[[], object]) -> float:
    """Calls `work` once, and returns the seconds that it took."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
