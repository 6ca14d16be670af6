"""Implements the paper's latency estimator (its Eq. 2), and its fit to measured times."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Times = NDArray[np.float64]

# Decode's slope is a multiple of prefill's, so noise must not flatten either. This is relative to the flat term.
_LEAST_SLOPE = 1e-3
_KNEE_CANDIDATES = 160


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Predicts a step's time from what each layer refines, in units of one expert's neurons.

    A layer takes as long as the slower of the device and the CPU. Below the knee, that is the device.

    Attributes:
        knee: The paper's r*, the amount of refinement at which the two take equally long.
        eta: The fraction of the time at the knee that is saved by each unit below it.
        sigma: The fraction of a decode step's time, at the knee, that does not follow prefill's curve.
        prefill_s: The time of one MoE layer for each row of a prompt, at the knee.
        decode_s: The time of one MoE layer in a decode step, at the knee.
        head_s: The time of the head for one row.
        dense_prefill_s: The time of all the dense layers for each row of a prompt.
        dense_decode_s: Their time in a decode step.
        misfit: The root mean square of the fit's relative errors.
    """

    knee: float
    eta: float
    sigma: float
    prefill_s: float
    decode_s: float
    head_s: float = 0.0
    dense_prefill_s: float = 0.0
    dense_decode_s: float = 0.0
    misfit: float = 0.0

    def relative(self, refined: ArrayLike) -> Times:
        """Returns a layer's prefill time at each amount of refinement, as a multiple of its time at the knee."""
        amounts: Times = np.asarray(refined, np.float64)
        return np.where(amounts < self.knee, 1 - self.eta * (self.knee - amounts), amounts / self.knee)

    def ttft(self, refined_by_layer: ArrayLike, prompt_tokens: int) -> float:
        """Returns the time to the first token, in seconds."""
        row_s = self.dense_prefill_s + self.prefill_s * self.relative(refined_by_layer).sum()
        return float(self.head_s + prompt_tokens * row_s)

    def tpot(self, refined_by_layer: ArrayLike) -> float:
        """Returns the time per output token, in seconds."""
        layers = self.sigma + (1 - self.sigma) * self.relative(refined_by_layer)
        return float(self.head_s + self.dense_decode_s + self.decode_s * layers.sum())


class Curve(NamedTuple):
    """Holds one phase's measurements: the time of one layer for one row, at several amounts of refinement."""

    refined: Times
    seconds: Times


class _LinearFit(NamedTuple):
    """Holds the coefficients of the flat and the rising term that fit a curve best, and the fit's error."""

    flat_s: float
    rising_s: float
    mean_square_error: float


def fit(prefill: Curve, decode: Curve, top_k: int) -> Latency:
    """Tries knees on a grid. Given the knee, the other constants follow by linear least squares."""
    knees = np.linspace(0, top_k, _KNEE_CANDIDATES + 1)[1:]
    return min((_fit_at(float(knee), prefill, decode) for knee in knees), key=lambda latency: latency.misfit)


def _fit_at(knee: float, prefill: Curve, decode: Curve) -> Latency:
    """Returns the estimator with this knee that fits both curves best.

    Prefill's curve gives `prefill_s` and `eta`. Decode's is then fitted as a constant plus a multiple of prefill's.
    """
    prefill_fit = _solve(
        prefill.seconds, flat=np.maximum(prefill.refined / knee, 1), rising=np.minimum(prefill.refined - knee, 0)
    )
    eta = prefill_fit.rising_s / prefill_fit.flat_s
    prefill_only = Latency(knee=knee, eta=eta, sigma=0, prefill_s=prefill_fit.flat_s, decode_s=0)
    decode_fit = _solve(decode.seconds, flat=np.ones(len(decode.seconds)), rising=prefill_only.relative(decode.refined))
    decode_s = decode_fit.flat_s + decode_fit.rising_s
    misfit = ((prefill_fit.mean_square_error + decode_fit.mean_square_error) / 2) ** 0.5
    return replace(prefill_only, sigma=decode_fit.flat_s / decode_s, decode_s=decode_s, misfit=misfit)


def _solve(seconds: Times, *, flat: Times, rising: Times) -> _LinearFit:
    """Fits seconds = a * flat + b * rising in relative error, with b above 0, since refinement is never free."""
    terms = np.stack([flat, rising], 1) / seconds[:, None]
    flat_s, rising_s = np.linalg.lstsq(terms, np.ones(len(terms)))[0]
    if rising_s < _LEAST_SLOPE * flat_s:
        # The slope is held at its least, and only the common scale is fitted again.
        joined = terms @ [1, _LEAST_SLOPE]
        flat_s = joined.sum() / np.square(joined).sum()
        rising_s = _LEAST_SLOPE * flat_s
    error = np.square(terms @ [flat_s, rising_s] - 1).mean()
    return _LinearFit(flat_s=float(flat_s), rising_s=float(rising_s), mean_square_error=float(error))
