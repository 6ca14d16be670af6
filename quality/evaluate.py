"""`rapidmoe eval`: bundles on the serving kernels against their source model, both a layer at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec import Struct
from torch import Tensor

from rapidmoe.convert.observe import SourcePass, read_expert
from rapidmoe.convert.workspace import Report
from rapidmoe.models.source import SourceModel
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.quality.distance import Head, distances
from rapidmoe.quality.policies import PHASES, comparisons, dial, in_phase
from rapidmoe.quality.sweep import Sweep
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.fingerprint import fingerprint

DIAL = "dial"


class Result(Struct, frozen=True):
    """Means over every token that was predicted. docs/usage.md describes the fields."""

    bundle: str
    recipe: str
    policy: str
    refine: float
    phase: str
    kl: float
    kl_standard_error: float | None
    second_half_kl: float
    top1_agreement: float
    perplexity: float
    mean_refined: float
    cpu_bytes_per_token: float
    refined_by_layer: list[float]


class Evaluation(Struct, frozen=True):
    text: str
    windows: int
    window_tokens: int
    source_perplexity: float
    source_kl: float | None  # from the reference, if there is one
    results: list[Result]


def require_source(model: SourceModel, bundles: Sequence[Bundle]) -> None:
    found = fingerprint(model.source)
    for bundle in bundles:
        if bundle.manifest.origin.source_fingerprint != found:
            raise RapidMoEError(
                f"{bundle.folder} was not converted from {model.source.path} as it is now. Name its source with "
                "--source. To compare with another form of the same model, use --reference."
            )


def require_alike(source: SourceModel, reference: SourceModel) -> None:
    for field in ("layers", "hidden", "experts", "expert_width", "vocab_size"):
        if getattr(source.config, field) != getattr(reference.config, field):
            raise RapidMoEError(f"{reference.source.path} is not a form of {source.source.path}: their {field} differ.")


def evaluate(
    source: SourceModel,
    reference: SourceModel | None,
    bundles: Sequence[Bundle],
    text: str,
    windows: list[list[int]],
    refines: Sequence[float],
    compare_at: float | None,
    report: Report,
) -> Evaluation:
    """The dial at each of `refines`, in both phases; with `compare_at`, the paper's other policies at that setting."""
    inputs, targets = [window[:-1] for window in windows], [token for window in windows for token in window[1:]]
    named = {"reference": reference, "source": source}
    floats = [_run(model, inputs, partial(report, f"{text}, {name}")) for name, model in named.items() if model]

    results = []
    for bundle, name in zip(bundles, _names(bundles), strict=True):
        profile = bundle.profile()
        runs = {
            (DIAL, refine, phase): in_phase(dial(profile, refine), phase)
            for refine in refines or [profile.default_refine]
            for phase in PHASES
        }
        if compare_at is not None:
            runs |= {(label, compare_at, "mixed"): policy for label, policy in comparisons(bundle, compare_at).items()}
        sweep = Sweep(bundle, inputs, 0.5, list(runs.values()), read_expert=partial(read_expert, source))
        sweep.run(partial(report, f"{text}, {name}"))
        head = sweep.rig.head()
        found = distances([*floats, *((head, x) for x in sweep.hidden)], targets)
        for run, lane, refined, size in zip(runs, sweep.lane_of, sweep.refined, sweep.expert_bytes, strict=True):
            kl, agrees, loss = (rows[len(floats) + lane].astype(float) for rows in found)
            by_layer, by_window = refined.mean(1, dtype=float), kl.reshape(len(windows), -1).mean(1)
            result = Result(
                name,
                bundle.recipe.name,
                *run,
                kl=float(kl.mean()),
                kl_standard_error=float(by_window.std() / (len(windows) - 1) ** 0.5) if len(windows) > 1 else None,
                second_half_kl=float(kl[sweep.decoding].mean()),
                top1_agreement=float(agrees.mean()),
                perplexity=float(np.exp(loss.mean())),
                mean_refined=float(by_layer.mean()),
                cpu_bytes_per_token=float(by_layer @ size),
                refined_by_layer=by_layer.tolist(),
            )
            results.append(result)
    source_row = len(floats) - 1
    perplexity, source_kl = float(np.exp(found.loss[source_row].mean())), float(found.kl[source_row].mean())
    return Evaluation(text, len(windows), len(windows[0]), perplexity, source_kl if reference else None, results)


def _run(model: SourceModel, inputs: list[list[int]], report: Callable[[int, int], None]) -> tuple[Head, Tensor]:
    source, layers = SourcePass(model, inputs), model.config.layers
    for layer in range(layers):
        report(layer, layers)
        source.run(layer)
    report(layers, layers)
    return source.head(), source.hidden


def _names(bundles: Sequence[Bundle]) -> list[str]:
    """The recipes, if they tell the bundles apart."""
    recipes: list[str] = [bundle.recipe.name for bundle in bundles]
    return recipes if len(set(recipes)) == len(recipes) else [printable(bundle.folder) for bundle in bundles]
