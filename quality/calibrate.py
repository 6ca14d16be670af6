"""Calibrates a bundle's thresholds for `rapidmoe calibrate`, by the method that the paper calls UMIA.

1. It measures how much each layer matters, as the KL divergence when that layer alone is left unrefined.
2. It records the distribution of the arbiter's scores in each layer.
3. For each of a few exponents of the layers' KL, it searches for the profile that just meets the goal.
4. It runs those candidates, and stores the best in the bundle.

KL is always measured from the fully refined bundle. That is all that the arbiter can lose, and it needs no source
model.
"""

import logging
import math
import shutil
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rapidmoe.convert import workspace
from rapidmoe.convert.texts import calibration_sequences, digest, pick_evenly
from rapidmoe.moe.profile import Calibration, Profile, RuleName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.quality import frontier, latency
from rapidmoe.quality.distance import Predictor, distances
from rapidmoe.quality.policies import Policy, Setting, server_policy
from rapidmoe.quality.sweep import Sweep
from rapidmoe.quality.timing import TIMED_ROWS, measure_latency
from rapidmoe.store.bundle import Bundle

log = logging.getLogger(__name__)

# The paper's exponent is 1. If KL adds up over the layers and is quadratic in the error, the best is 0.5.
EXPONENTS = (0.5, 1.0, 0.25, 0.0)
# A candidate's loss counts prefill's KL this many times as much as decode's.
PREFILL_WEIGHT = 1.5

# Each stage saves checkpoints into this folder of the bundle, and an interrupted calibration resumes from them.
_JOURNAL_FOLDER = "calibrating"
# A candidate may use this much of the budget, since a count on one sample of text differs from the tables of another.
_MAX_BUDGET_USED = 1.03
_MAX_GOOD_MISFIT = 0.15
# This fraction of each sequence is treated as its prompt, and the rest as decoded.
_PROMPT_FRACTION = 0.75
_SEQUENCE_TOKENS = 256
# The fewer policies a stage runs, the more sequences it can afford.
_LAYER_KL_SEQUENCES = 10
_CANDIDATE_SEQUENCES = 20
_SCORE_SEQUENCES = 64

_FULLY_REFINED = Setting(prefill=0, decode=0)
_UNREFINED = Setting(prefill=math.inf, decode=math.inf)


@dataclass(frozen=True)
class Goal:
    """Gives either an amount to refine, or one or both of the latencies to meet.

    TTFT is the time to the first token of a prompt of `prompt_tokens`, and TPOT is the time for each later token.
    """

    refine: float | None = None
    ttft_s: float | None = None
    tpot_s: float | None = None
    prompt_tokens: int = TIMED_ROWS


class ByPhase(NamedTuple):
    """Holds a mean over the prefill tokens, and the same mean over the decode tokens."""

    prefill: float
    decode: float


class EstimatedTimes(NamedTuple):
    """Holds the latencies that this machine is estimated to have."""

    ttft_s: float
    tpot_s: float


@dataclass(frozen=True)
class Candidate:
    """Holds the profile that one exponent gave, and what was measured when it ran."""

    exponent: float
    profile: Profile
    kl: ByPhase
    refined: ByPhase  # This is in experts' worth, as counted.
    budget_used: float  # The tighter phase uses this fraction of its budget.
    times: EstimatedTimes | None  # These are estimated only if the goal is a latency.

    @property
    def loss(self) -> float:
        """Returns the weighted sum of the two phases' KL, by which candidates are ranked. Lower is better."""
        return PREFILL_WEIGHT * self.kl.prefill + self.kl.decode


class _ScoreTables(NamedTuple):
    """Holds the tables of `Profile.scores` for each rule."""

    per_token: NDArray[np.float64]
    averaged: NDArray[np.float64]


def calibrate(
    bundle: Bundle, goal: Goal, rule: RuleName, text: Path | None, report: workspace.ProgressCallback
) -> list[Candidate]:
    """Stores the best candidate in the bundle, and returns all of them, best first.

    `text` is a file to measure on, or None for the built-in text. Until the best is stored, the bundle is served as
    before.
    """
    windows = calibration_sequences(bundle.tokenizer(), text, bundle.config.max_positions)
    sequences = [tokens[:_SEQUENCE_TOKENS] for tokens in windows if len(tokens) > 1]
    text_sha256 = digest(sequences)
    with workspace.writing(bundle.folder):
        estimator = None
        if goal.ttft_s is None and goal.tpot_s is None:
            target = _refine_target(bundle, goal)
        else:
            prompt = list(chain.from_iterable(windows))[: goal.prompt_tokens]
            estimator = _time_this_machine(bundle, prompt, report)
            target = _latency_target(bundle, goal, estimator)

        journal = bundle.folder / _JOURNAL_FOLDER
        journal.mkdir(exist_ok=True)
        stages = _Stages(bundle=bundle, sequences=sequences, journal=journal, report=report)
        layer_kl = _stored_layer_kl(bundle, text_sha256) or stages.measure_layer_kl()
        scores = stages.record_scores()
        profiles = _search_profiles(bundle, layer_kl, scores, rule=rule, target=target)
        candidates = stages.run_candidates(profiles, target, estimator, prompt_tokens=goal.prompt_tokens)

        # The candidates within the budget come first, ordered by their loss. The others are ordered by their excess.
        candidates.sort(key=lambda candidate: (max(candidate.budget_used, _MAX_BUDGET_USED), candidate.loss))
        best = candidates[0]
        bundle.store_calibration(Calibration(profile=best.profile, layer_kl=layer_kl, text_sha256=text_sha256))
        shutil.rmtree(journal)
    if best.budget_used > _MAX_BUDGET_USED:
        log.warning(
            "As counted, even the best candidate exceeds the target by %.0f%%. Calibrate on more text, or aim lower.",
            100 * (best.budget_used - 1),
        )
    return candidates


def _refine_target(bundle: Bundle, goal: Goal) -> frontier.Target:
    """Returns a budget of the goal's `refine` for each phase, or of the converter's default if it names none."""
    refine = bundle.converted_profile().default_refine if goal.refine is None else goal.refine
    return frontier.at_most(bundle.spec.checked_refine(refine))


def _time_this_machine(bundle: Bundle, prompt: list[int], report: workspace.ProgressCallback) -> latency.Latency:
    """Fits the latency estimator to this machine, and logs the fit."""
    estimator = measure_latency(bundle, prompt, partial(report, "Timing this machine"))
    log.info(
        "Latency: r* %.2f, eta %.3f, sigma %.2f, fitted to %.0f%%.",
        estimator.knee,
        estimator.eta,
        estimator.sigma,
        100 * estimator.misfit,
    )
    if estimator.misfit > _MAX_GOOD_MISFIT:
        log.warning("That fit is poor, so the estimates will be too. Is something else running?")
    return estimator


def _latency_target(bundle: Bundle, goal: Goal, estimator: latency.Latency) -> frontier.Target:
    """Turns the goal's latencies into budgets. Refuses a goal that would be missed even with nothing refined."""
    allowed_ttft_s = goal.ttft_s or math.inf
    allowed_tpot_s = goal.tpot_s or math.inf
    nothing_refined = np.zeros(len(bundle.config.moe_layers))
    min_ttft_s = estimator.ttft(nothing_refined, goal.prompt_tokens)
    min_tpot_s = estimator.tpot(nothing_refined)
    if min_ttft_s > allowed_ttft_s or min_tpot_s > allowed_tpot_s:
        raise RapidMoEError(
            "No setting can meet this target. With nothing refined, this machine is estimated to take "
            f"{min_ttft_s:.3g} s to the first token of a {goal.prompt_tokens}-token prompt, and {min_tpot_s:.3g} s "
            "for each token after it. Ask for more than that. The bundle is unchanged."
        )
    return frontier.Target(
        prefill=lambda refined: estimator.ttft(refined, goal.prompt_tokens) / allowed_ttft_s,
        decode=lambda refined: estimator.tpot(refined) / allowed_tpot_s,
    )


def _stored_layer_kl(bundle: Bundle, text_sha256: str) -> list[float] | None:
    """Returns the layers' KL from an earlier calibration on the same text, since it does not depend on the goal.

    It returns None if there is no such calibration.
    """
    try:
        earlier = bundle.calibration()
    except RapidMoEError:  # The stored calibration is damaged, and is about to be replaced.
        return None
    if earlier is None or earlier.text_sha256 != text_sha256:
        return None
    return earlier.layer_kl


def _search_profiles(
    bundle: Bundle, layer_kl: list[float], scores: _ScoreTables, *, rule: RuleName, target: frontier.Target
) -> list[Profile]:
    """Returns, for each of the exponents, the profile that refines as much as the target allows."""
    converted = bundle.converted_profile()
    # A decode step has one token of each sequence, so nothing is averaged there under either rule.
    prefill_scores = scores.averaged if rule == "averaged" else scores.per_token
    profiles = []
    for exponent in EXPONENTS:
        factors = frontier.layer_factors(converted, layer_kl, exponent)
        profile = replace(converted, scores=prefill_scores.tolist(), layer_factors=factors, rule=rule)
        profiles.append(frontier.search(profile, scores.per_token.tolist(), target, bundle.spec.has_second_stage))
    return profiles


@dataclass(frozen=True)
class _Stages:
    """Runs the stages that put text through the model. Each saves checkpoints into the journal folder."""

    bundle: Bundle
    sequences: list[list[int]]
    journal: Path
    report: workspace.ProgressCallback

    def measure_layer_kl(self) -> list[float]:
        """Returns, for each MoE layer, the mean KL when that layer alone is left unrefined. This is the long stage."""
        layers = range(len(self.bundle.config.moe_layers))
        policies = []
        for unrefined_layer in layers:
            policies.append(tuple(_UNREFINED if layer == unrefined_layer else _FULLY_REFINED for layer in layers))
        _, kl_by_policy = self._compare_with_full_refinement("Weighing the layers", _LAYER_KL_SEQUENCES, policies)
        return [float(kl.mean()) for kl in kl_by_policy]

    def record_scores(self) -> _ScoreTables:
        """Returns each layer's distribution of scores, as it is under the profile that the converter wrote."""
        converted = self.bundle.converted_profile()
        policy = server_policy(self.bundle.arbiter(converted), converted.default_refine)
        sequences = pick_evenly(self.sequences, _SCORE_SEQUENCES)
        sweep = Sweep(self.bundle, sequences, _PROMPT_FRACTION, [policy], record_scores=True)
        sweep.run(partial(self.report, "Counting scores"), self.journal)
        per_token, averaged = sweep.scores
        return _ScoreTables(per_token=per_token, averaged=averaged)

    def run_candidates(
        self, profiles: list[Profile], target: frontier.Target, estimator: latency.Latency | None, prompt_tokens: int
    ) -> list[Candidate]:
        """Measures the KL of each exponent's profile, and counts what it really refines.

        `profiles` are in the order of `EXPONENTS`. `estimator` is None unless the goal is a latency.
        """
        policies = [server_policy(self.bundle.arbiter(profile), profile.default_refine) for profile in profiles]
        stage = "Judging the candidates"
        sweep, kl_by_policy = self._compare_with_full_refinement(stage, _CANDIDATE_SEQUENCES, policies)
        _fully_refined, *refined_by_policy = sweep.refined
        is_decode = sweep.decoding
        candidates = []
        for exponent, profile, kl, refined in zip(EXPONENTS, profiles, kl_by_policy, refined_by_policy, strict=True):
            prefill_by_layer = refined[:, ~is_decode].mean(axis=1)
            decode_by_layer = refined[:, is_decode].mean(axis=1)
            times = None
            if estimator is not None:
                ttft_s = estimator.ttft(prefill_by_layer, prompt_tokens)
                times = EstimatedTimes(ttft_s=ttft_s, tpot_s=estimator.tpot(decode_by_layer))
            candidate = Candidate(
                exponent=exponent,
                profile=profile,
                kl=ByPhase(prefill=float(kl[~is_decode].mean()), decode=float(kl[is_decode].mean())),
                refined=ByPhase(prefill=float(prefill_by_layer.mean()), decode=float(decode_by_layer.mean())),
                budget_used=target.budget_used(prefill_by_layer, decode_by_layer),
                times=times,
            )
            candidates.append(candidate)
        return candidates

    def _compare_with_full_refinement(
        self, stage: str, sequence_count: int, policies: list[Policy]
    ) -> tuple[Sweep, NDArray[np.float32]]:
        """Runs a policy that refines everything, followed by the given policies.

        Returns the sweep, and the given policies' KL from that first one, with the shape [policy, token].
        """
        full_refinement = (_FULLY_REFINED,) * len(self.bundle.config.moe_layers)
        sequences = pick_evenly(self.sequences, sequence_count)
        sweep = Sweep(self.bundle, sequences, _PROMPT_FRACTION, [full_refinement, *policies])
        sweep.run(partial(self.report, stage), self.journal)
        head = sweep.harness.head()
        predictors = [Predictor(head, lane.hidden) for lane in sweep.lanes]
        unused_targets = [0] * len(sweep.decoding)  # Only the loss depends on them.
        kl_by_predictor = distances(predictors, unused_targets).kl
        return sweep, kl_by_predictor[sweep.lane_of[1:]]
