"""Compares bundles with their source model, for `rapidmoe eval`.

The bundles run on the serving kernels and the source runs in floats. Both run a layer at a time, so neither has to fit
in memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rapidmoe.convert.observe import SourcePass, read_expert
from rapidmoe.convert.workspace import ProgressCallback
from rapidmoe.models.common.source import SourceModel
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.quality.distance import Distances, Predictor, distances
from rapidmoe.quality.policies import PHASES, Policy, comparisons, in_phase, server_policy
from rapidmoe.quality.sweep import Sweep
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.fingerprint import fingerprint

# Reports give the server's own policy this name.
SERVER_POLICY = "dial"
# In the `mixed` phase, this fraction of each window is treated as its prompt, and the rest as decoded.
_PROMPT_FRACTION = 0.5


class Result(Struct, frozen=True):
    """Holds the figures of one bundle under one policy. They are means over every token that was predicted."""

    bundle: str
    recipe: str
    policy: str
    refine: float
    phase: str  # This is "prefill", "decode" or "mixed".
    kl: float  # This is in nats. It is measured from the reference if there is one, and otherwise from the source.
    kl_standard_error: float | None  # This is the error over windows, so one window has none.
    second_half_kl: float  # This covers the second half of each window.
    top1_agreement: float
    perplexity: float
    mean_refined: float  # This is in experts' worth.
    cpu_bytes_per_token: float  # The CPU reads this much of the residuals for one token, in all layers.
    refined_by_layer: list[float]


class Evaluation(Struct, frozen=True):
    """Holds all results on one text, as `--json` prints them."""

    text: str
    windows: int
    window_tokens: int
    source_perplexity: float
    source_kl: float | None  # This is the source's KL from the reference, if there is a reference.
    results: list[Result]


class _RunLabel(NamedTuple):
    """Names one of the runs of a bundle."""

    policy: str
    refine: float
    phase: str


def require_source(model: SourceModel, bundles: Sequence[Bundle]) -> None:
    """Refuses a bundle that was not converted from exactly this model."""
    source_fingerprint = fingerprint(model.source)
    for bundle in bundles:
        if bundle.manifest.origin.source_fingerprint != source_fingerprint:
            raise RapidMoEError(
                f"{bundle.folder} was not converted from {model.source.path} as it is now. Name its source with "
                "--source. To compare with another form of the same model, use --reference."
            )


def require_alike(source: SourceModel, reference: SourceModel) -> None:
    """Refuses a reference whose sizes show that it is not another form of the source model."""
    for field in ("num_layers", "hidden_size", "num_experts", "expert_width", "vocab_size"):
        if getattr(source.config, field) != getattr(reference.config, field):
            raise RapidMoEError(
                f"{reference.source.path} is not a form of {source.source.path}: they differ in {field}."
            )


def evaluate(
    source: SourceModel,
    reference: SourceModel | None,
    bundles: Sequence[Bundle],
    *,
    text: str,
    windows: list[list[int]],
    refines: Sequence[float],
    compare_at: float | None,
    report: ProgressCallback,
) -> Evaluation:
    """Evaluates each bundle on the token `windows` of the text whose name is `text`.

    It runs the server's policy at each of `refines`, in both phases. If `compare_at` is given, it also runs the paper's
    other policies at that value of refine. With no `refines`, each bundle runs at its default. KL is measured from
    `reference`, which is another form of the same model, or from the source if that is None.
    """
    inputs = [window[:-1] for window in windows]
    targets = [token for window in windows for token in window[1:]]
    # Distances are measured from the first of these.
    float_models = []
    if reference is not None:
        float_models.append(_run_in_floats(reference, inputs, partial(report, f"{text}, reference")))
    source_index = len(float_models)
    float_models.append(_run_in_floats(source, inputs, partial(report, f"{text}, source")))

    results = []
    for bundle, name in zip(bundles, _display_names(bundles), strict=True):
        runs = _runs_for(bundle, refines, compare_at)
        sweep = Sweep(bundle, inputs, _PROMPT_FRACTION, list(runs.values()), read_expert=partial(read_expert, source))
        sweep.run(partial(report, f"{text}, {name}"))
        head = sweep.harness.head()
        measured = distances(float_models + [Predictor(head, lane.hidden) for lane in sweep.lanes], targets)
        for index, label in enumerate(runs):
            result = _result(
                bundle_name=name,
                recipe=bundle.recipe.name,
                label=label,
                measured=measured,
                predictor=len(float_models) + sweep.lane_of[index],
                refined=sweep.refined[index],
                expert_bytes=sweep.expert_bytes[index],
                in_second_half=sweep.decoding,
                windows=len(windows),
            )
            results.append(result)

    # The source's figures are the same in every bundle's measurement, so they are taken from the last.
    return Evaluation(
        text=text,
        windows=len(windows),
        window_tokens=len(windows[0]),
        source_perplexity=float(np.exp(measured.loss[source_index].mean())),
        source_kl=None if reference is None else float(measured.kl[source_index].mean()),
        results=results,
    )


def _runs_for(bundle: Bundle, refines: Sequence[float], compare_at: float | None) -> dict[_RunLabel, Policy]:
    """Returns the policies to run, in the order of the report."""
    arbiter = bundle.arbiter()
    runs = {}
    for refine in refines or [arbiter.profile.default_refine]:
        for phase in PHASES:
            label = _RunLabel(policy=SERVER_POLICY, refine=refine, phase=phase)
            runs[label] = in_phase(server_policy(arbiter, refine), phase)
    if compare_at is not None:
        for name, policy in comparisons(bundle, compare_at).items():
            runs[_RunLabel(policy=name, refine=compare_at, phase="mixed")] = policy
    return runs


def _result(
    *,
    bundle_name: str,
    recipe: str,
    label: _RunLabel,
    measured: Distances,
    predictor: int,
    refined: NDArray[np.floating],
    expert_bytes: NDArray[np.floating],
    in_second_half: NDArray[np.bool_],
    windows: int,
) -> Result:
    """Averages one run's figures over the tokens.

    `predictor` is the run's index in `measured`. `refined` has the shape [layer, token], and `expert_bytes` says what
    the CPU reads for one expert's worth in each layer.
    """
    kl = measured.kl[predictor].astype(float)
    kl_standard_error = None
    if windows > 1:
        kl_by_window = kl.reshape(windows, -1).mean(axis=1)
        kl_standard_error = float(kl_by_window.std() / (windows - 1) ** 0.5)
    refined_by_layer = refined.mean(axis=1, dtype=float)
    return Result(
        bundle=bundle_name,
        recipe=recipe,
        policy=label.policy,
        refine=label.refine,
        phase=label.phase,
        kl=float(kl.mean()),
        kl_standard_error=kl_standard_error,
        second_half_kl=float(kl[in_second_half].mean()),
        top1_agreement=float(measured.agrees[predictor].astype(float).mean()),
        perplexity=float(np.exp(measured.loss[predictor].astype(float).mean())),
        mean_refined=float(refined_by_layer.mean()),
        cpu_bytes_per_token=float(refined_by_layer @ expert_bytes),
        refined_by_layer=refined_by_layer.tolist(),
    )


def _run_in_floats(model: SourceModel, inputs: list[list[int]], report: Callable[[int, int], None]) -> Predictor:
    """Runs an unconverted model on the sequences in float32, and returns its head and its last hidden states."""
    source_pass = SourcePass(model, inputs)
    layers = model.config.num_layers
    for layer in range(layers):
        report(layer, layers)
        source_pass.run(layer)
    report(layers, layers)
    return Predictor(head=source_pass.head(), hidden=source_pass.values.hidden)


def _display_names(bundles: Sequence[Bundle]) -> list[str]:
    """Names the bundles by their recipes if those tell them apart, and otherwise by their folders."""
    recipes: list[str] = [bundle.recipe.name for bundle in bundles]
    if len(set(recipes)) == len(recipes):
        return recipes
    return [printable(bundle.folder) for bundle in bundles]
