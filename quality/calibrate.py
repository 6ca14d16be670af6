"""`rapidmoe calibrate`: the paper's UMIA, from start to finish.

KL is taken from the bundle fully refined. That is what arbitration can lose, and it needs no source model.
"""

import logging
import math
import shutil
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rapidmoe.convert import workspace
from rapidmoe.convert.texts import calibration_sequences, digest, evenly
from rapidmoe.moe.profile import Calibration, Profile, RuleName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.quality import frontier, latency
from rapidmoe.quality.distance import distances
from rapidmoe.quality.policies import Policy, Setting, dial
from rapidmoe.quality.sweep import Sweep
from rapidmoe.store.bundle import Bundle

log = logging.getLogger(__name__)

# The paper's exponent is 1. If KL adds up over layers and is quadratic in the error, the best is 0.5.
EXPONENTS = (0.5, 1.0, 0.25, 0.0)
PREFILL_WEIGHT = 1.5

_JOURNAL = "calibrating"
_TOLERANCE = 1.03  # a count on one sample of text differs from the tables of another
_POOR_FIT = 0.15
_PROMPT_SHARE = 0.75
_SEQUENCE_TOKENS = 256
# Sequences for each stage. The fewer policies a stage runs, the more text it can afford.
_FOR_SENSITIVITY, _FOR_CANDIDATES, _FOR_SCORES = 10, 20, 64


@dataclass(frozen=True)
class Goal:
    """Either `refine`, or one or both of the times."""

    refine: float | None = None
    ttft_s: float | None = None
    tpot_s: float | None = None
    prompt_tokens: int = latency.TIMED_ROWS


@dataclass(frozen=True)
class Candidate:
    exponent: float
    profile: Profile
    kl: tuple[float, float]  # of prefill rows and of decode rows
    refined: tuple[float, float]  # likewise, as counted
    spent: float  # the share of the budget that those counts take, in the phase that takes more
    seconds: tuple[float, float] | None  # the estimated TTFT and TPOT, if the goal was a time

    @property
    def loss(self) -> float:
        return PREFILL_WEIGHT * self.kl[0] + self.kl[1]


def calibrate(
    bundle: Bundle, goal: Goal, rule: RuleName, text: Path | None, report: workspace.Report
) -> list[Candidate]:
    """The candidates, best first. The bundle keeps the best; until then it is served as before."""
    whole = calibration_sequences(bundle.tokenizer(), text, bundle.config.max_positions)
    sequences = [tokens[:_SEQUENCE_TOKENS] for tokens in whole if len(tokens) > 1]
    with workspace.writing(bundle.folder):
        journal = bundle.folder / _JOURNAL
        target, estimator = _target(bundle, goal, list(chain(*whole)), report)
        journal.mkdir(exist_ok=True)
        stages = _Stages(bundle, sequences, journal, report)
        layer_kl = _known_layer_kl(bundle, digest(sequences)) or stages.layer_kl()
        own, averaged = stages.scores()

        converted, profiles = bundle.converted_profile(), []
        for exponent in EXPONENTS:
            factors = frontier.layer_factors(converted, layer_kl, exponent)
            tables = averaged if rule == "averaged" else own
            profile = replace(converted, scores=tables.tolist(), layer_factors=factors, rule=rule)
            profiles.append(frontier.search(profile, own, target))
        candidates = stages.judge(profiles, target, estimator, goal.prompt_tokens)
        candidates.sort(key=lambda each: (max(each.spent, _TOLERANCE), each.loss))
        bundle.store_calibration(Calibration(candidates[0].profile, layer_kl, digest(sequences)))
        shutil.rmtree(journal)
    if (spent := candidates[0].spent) > _TOLERANCE:
        log.warning(
            "As counted, even the best candidate exceeds the target by %.0f%%. Calibrate on more text, or aim lower.",
            100 * (spent - 1),
        )
    return candidates


def _target(
    bundle: Bundle, goal: Goal, tokens: list[int], report: workspace.Report
) -> tuple[frontier.Target, latency.Latency | None]:
    if goal.ttft_s is None and goal.tpot_s is None:
        refine = bundle.converted_profile().default_refine if goal.refine is None else goal.refine
        return frontier.at_most(bundle.config.checked_refine(refine)), None
    found = latency.measure(bundle, tokens[: goal.prompt_tokens], partial(report, "Timing this machine"))
    log.info(
        "Latency: r* %.2f, eta %.3f, sigma %.2f, fitted to %.0f%%.",
        found.knee,
        found.eta,
        found.sigma,
        100 * found.misfit,
    )
    if found.misfit > _POOR_FIT:
        log.warning("That fit is poor, so the estimates will be too. Is something else running?")
    ttft_s, tpot_s = goal.ttft_s or math.inf, goal.tpot_s or math.inf
    nothing = np.zeros(len(bundle.config.moe_layers))
    least = found.ttft(nothing, goal.prompt_tokens), found.tpot(nothing)
    if least[0] > ttft_s or least[1] > tpot_s:
        raise RapidMoEError(
            "No setting can meet this target. With nothing refined, this machine is estimated to take "
            f"{least[0]:.3g} s to the first token of a {goal.prompt_tokens}-token prompt, and {least[1]:.3g} s "
            "for each token after it. Ask for more than that. The bundle is unchanged."
        )
    return frontier.Target(
        lambda refined: found.ttft(refined, goal.prompt_tokens) / ttft_s, lambda refined: found.tpot(refined) / tpot_s
    ), found


def _known_layer_kl(bundle: Bundle, text_sha256: str) -> list[float] | None:
    """The long stage does not depend on the target."""
    try:
        earlier = bundle.calibration()
    except RapidMoEError:  # a damaged one is about to be replaced
        return None
    return earlier.layer_kl if earlier and earlier.text_sha256 == text_sha256 else None


@dataclass(frozen=True)
class _Stages:
    bundle: Bundle
    sequences: list[list[int]]
    journal: Path
    report: workspace.Report

    def layer_kl(self) -> list[float]:
        layers = range(len(self.bundle.config.moe_layers))
        full, rough = Setting(0, 0), Setting(math.inf, math.inf)
        policies = [tuple(rough if layer == alone else full for layer in layers) for alone in layers]
        _, kl = self._from_full("Weighing the layers", _FOR_SENSITIVITY, policies)
        return [float(of_layer.mean()) for of_layer in kl]

    def scores(self) -> NDArray[np.float64]:
        converted = self.bundle.converted_profile()
        policy, sequences = dial(converted, converted.default_refine), evenly(self.sequences, _FOR_SCORES)
        sweep = Sweep(self.bundle, sequences, _PROMPT_SHARE, [policy], record_scores=True)
        return sweep.run(partial(self.report, "Counting scores"), self.journal).scores

    def judge(
        self, profiles: list[Profile], target: frontier.Target, estimator: latency.Latency | None, prompt_tokens: int
    ) -> list[Candidate]:
        policies = [dial(profile, profile.default_refine) for profile in profiles]
        sweep, kls = self._from_full("Judging the candidates", _FOR_CANDIDATES, policies)
        candidates = []
        for exponent, profile, kl, refined in zip(EXPONENTS, profiles, kls, sweep.refined[1:], strict=True):
            prefill, decode = refined[:, ~sweep.decoding].mean(1), refined[:, sweep.decoding].mean(1)
            kl_by_phase = float(kl[~sweep.decoding].mean()), float(kl[sweep.decoding].mean())
            seconds = (estimator.ttft(prefill, prompt_tokens), estimator.tpot(decode)) if estimator else None
            means = float(prefill.mean()), float(decode.mean())
            candidates.append(Candidate(exponent, profile, kl_by_phase, means, target.spent(prefill, decode), seconds))
        return candidates

    def _from_full(self, stage: str, count: int, policies: list[Policy]) -> tuple[Sweep, NDArray[np.float32]]:
        """The sweep, whose first policy refines everything, and each other policy's KL from that one by row."""
        full, sequences = (Setting(0, 0),) * len(self.bundle.config.moe_layers), evenly(self.sequences, count)
        sweep = Sweep(self.bundle, sequences, _PROMPT_SHARE, [full, *policies])
        sweep.run(partial(self.report, stage), self.journal)
        head = sweep.rig.head()
        found = distances([(head, x) for x in sweep.hidden], [0] * len(sweep.decoding))
        return sweep, found.kl[sweep.lane_of[1:]]
