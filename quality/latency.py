"""The paper's latency estimator (its Eq. 2), and the micro-benchmark that fits it to this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rapidmoe.convert.observe import whole_sequences
from rapidmoe.kernels.batch import Batch
from rapidmoe.models.decoder import build_layer
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.quality.harness import Harness
from rapidmoe.store.bundle import Bundle, layer_file, layer_files
from rapidmoe.store.loading import Embedding, load_weights

Times = NDArray[np.float64]

TIMED_ROWS = 512
_TIMED_BYTES = 256 << 20  # of layers taken in turn, so that decode finds none of its weights in a cache
_SHARES = (0, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)  # of top-k
_LEAST_SLOPE = 1e-3  # decode's slope is a multiple of prefill's, which noise must not flatten
_ROUNDS, _DECODE_STEPS = 3, 16


@dataclass(frozen=True)
class Latency:
    """A layer's time is the later of the device's and the CPU's. Below the knee the device's decides."""

    knee: float  # r*
    eta: float  # the share of the knee's time that each expert's worth below it saves
    sigma: float  # the share of a decode step's time, at the knee, that does not follow prefill's curve
    prefill_s: float  # one layer, for each row, at the knee
    decode_s: float  # one layer, at the knee
    head_s: float = 0.0
    dense_prefill_s: float = 0.0  # all dense layers, for each row
    dense_decode_s: float = 0.0
    misfit: float = 0.0  # the root mean square of the fit's relative errors

    def relative(self, refined: ArrayLike) -> Times:
        r: Times = np.asarray(refined, np.float64)
        return np.where(r < self.knee, 1 - self.eta * (self.knee - r), r / self.knee)

    def ttft(self, refined_by_layer: ArrayLike, prompt_tokens: int) -> float:
        row_s = self.dense_prefill_s + self.prefill_s * self.relative(refined_by_layer).sum()
        return float(self.head_s + prompt_tokens * row_s)

    def tpot(self, refined_by_layer: ArrayLike) -> float:
        layers = self.sigma + (1 - self.sigma) * self.relative(refined_by_layer)
        return float(self.head_s + self.dense_decode_s + self.decode_s * layers.sum())


def fit(prefill: Times, decode: Times, top_k: int) -> Latency:
    """From [point, (refined, seconds)] of each phase. Given the knee, the rest is linear least squares."""

    def solve(points: Times, rising: Times, flat: Times) -> tuple[float, float, float]:
        """seconds = a * flat + b * rising, in relative error, with b above 0: more refinement is never free."""
        terms = np.stack([flat, rising], 1) / points[:, 1:]
        weights = np.linalg.lstsq(terms, np.ones(len(terms)))[0]
        if weights[1] < _LEAST_SLOPE * weights[0]:
            joined = terms @ [1, _LEAST_SLOPE]
            weights = np.array([1, _LEAST_SLOPE]) * joined.sum() / np.square(joined).sum()
        return float(weights[0]), float(weights[1]), float(np.square(terms @ weights - 1).mean())

    def at(knee: float) -> Latency:
        refined = prefill[:, 0]
        prefill_s, saved, first = solve(prefill, np.minimum(refined - knee, 0), np.maximum(refined / knee, 1))
        curve = Latency(knee, saved / prefill_s, 0, prefill_s, 0)
        fixed, varying, second = solve(decode, curve.relative(decode[:, 0]), np.ones(len(decode)))
        misfit = ((first + second) / 2) ** 0.5
        return replace(curve, sigma=fixed / (fixed + varying), decode_s=fixed + varying, misfit=misfit)

    return min((at(float(knee)) for knee in np.linspace(0, top_k, 161)[1:]), key=lambda latency: latency.misfit)


def measure(bundle: Bundle, tokens: list[int], report: Callable[[int, int], None]) -> Latency:
    """Times the first layers on real hidden states: `tokens` as a prompt, then some of them again, one by one."""
    config, tokens = bundle.config, tokens[:TIMED_ROWS]
    layer_bytes = sum(map(bundle.size_bytes, layer_files(config, config.dense_layers)))
    count = min(len(config.moe_layers), -(-_TIMED_BYTES // layer_bytes))
    rig = Harness(bundle, len(tokens) + 1, own_cores=True)
    embedded = torch.from_numpy(Embedding(bundle)(tokens))
    whole, _ = whole_sequences([len(tokens) + 1], len(config.moe_layers))
    prompt, step = (_rows(whole, rows) for rows in (slice(-1), slice(-1, None)))
    x, layers, dense_s = torch.zeros(1, config.hidden), [], np.zeros(2)
    for number in range(config.dense_layers):
        layer = build_layer(rig.device, config, load_weights(rig.device, bundle.part(layer_file(number))), None)
        inputs, cache = embedded, rig.new_cache()
        embedded = layer(inputs, prompt, cache)
        prefill_s = _timed(partial(layer, inputs, prompt, cache)) / len(tokens)
        dense_s += prefill_s, _timed(rig.device.capture(partial(layer, x, step, cache)))
    for index, number in enumerate(config.moe_layers[:count]):
        part, device = bundle.part(layer_file(number)), rig.refining(index, bundle.residuals(number))
        layer = build_layer(
            rig.device,
            config,
            load_weights(device, part),
            bundle.recipe.load_experts(device, part, shape=config.expert_shape, layer=index),
        )
        layers.append((layer, rig.new_cache()))

    def forward(x: Tensor, batch: Batch) -> Tensor:
        for layer, cache in layers:
            x = layer(x, batch, cache)
        return x

    replay, head = rig.device.capture(partial(forward, x, step)), rig.head()

    def prefill() -> None:
        forward(embedded, prompt)

    def decode() -> None:
        for row in range(_DECODE_STEPS):
            x.copy_(embedded[-1 - row % len(embedded)])
            replay()

    arbiter = Arbiter(bundle.converted_profile())
    phases = (prompt, prefill, len(tokens)), (step, decode, _DECODE_STEPS)
    points = np.empty((len(phases), _ROUNDS, len(_SHARES), 2))
    for done, (lap, point) in enumerate(np.ndindex(_ROUNDS, len(_SHARES))):
        report(done, _ROUNDS * len(_SHARES))
        for phase, (batch, work, rows) in enumerate(phases):
            batch.thresholds.numpy()[:] = arbiter.thresholds(_SHARES[point] * config.top_k)[0, :, None]
            batch.refined.numpy()[:] = 0
            seconds = _timed(work)
            refined = batch.refined.numpy().sum() / config.expert_width
            points[phase, lap, point] = refined / rows / count, seconds / rows / count
    report(_ROUNDS * len(_SHARES), _ROUNDS * len(_SHARES))
    prefill_points, decode_points = np.median(points, axis=1)
    head_s = float(np.median([_timed(partial(head, x)) for _ in range(_DECODE_STEPS)]))
    return replace(
        fit(prefill_points, decode_points, config.top_k),
        head_s=head_s,
        dense_prefill_s=dense_s[0],
        dense_decode_s=dense_s[1],
    )


def _rows(batch: Batch, rows: slice) -> Batch:
    by_row = {
        name: getattr(batch, name)[..., rows].clone() for name in ("positions", "sequences", "thresholds", "refined")
    }
    return replace(batch, **by_row)


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
