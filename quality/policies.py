"""Ways to choose what is refined: the product's own, and those that the paper compares it with."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.device import Device
from rapidmoe.moe.arbiter import Arbiter, refined_by_layer
from rapidmoe.moe.experts import Rule, per_token
from rapidmoe.moe.profile import Profile, RuleName
from rapidmoe.store.bundle import Bundle

AnyRule = RuleName | Literal["static"]
PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Setting:
    """Of one layer. `prefill` and `decode` are thresholds or, under the static rule, experts' worth for every row."""

    prefill: float
    decode: float
    rule: AnyRule = "token"
    skip_rest: bool = False  # what is not refined is left out
    whole: bool = False  # the CPU computes critical experts alone, from Q4_K
    all_prompt: bool = False  # the averaged rule takes every row for the prompt's

    def limits(self, rows: int, prompt_rows: int) -> Tensor:
        return torch.tensor([self.prefill] * prompt_rows + [self.decode] * (rows - prompt_rows))

    def rule_for(self, device: Device, prompt_rows: int, top_k: int) -> Rule:
        """In one pass over a sequence, each row is judged as if the prompt came in one step and the rest one by one."""

        def averaged(scores: Tensor, thresholds: Tensor) -> Tensor:
            rows = len(scores) if self.all_prompt else prompt_rows
            return torch.cat([device.experts.averaged_thresholds(scores[:rows], thresholds[:rows]), thresholds[rows:]])

        def static(scores: Tensor, refine: Tensor) -> Tensor:
            counts = np.rint(refine.numpy() * scores.shape[1] / top_k).astype(np.intp)
            least = np.sort(scores.numpy())[np.arange(len(scores)), -counts]
            return torch.from_numpy(np.where(counts > 0, least, np.inf))

        return {"token": per_token, "averaged": averaged, "static": static}[self.rule]


Policy = tuple[Setting, ...]  # by MoE layer


def _policy(by_phase: NDArray[np.floating], rule: AnyRule) -> Policy:
    return tuple(Setting(prefill, decode, rule) for prefill, decode in by_phase.T.tolist())


def dial(profile: Profile, refine: float) -> Policy:
    """What the server does."""
    return _policy(Arbiter(profile).thresholds(refine), profile.rule)


def in_phase(policy: Policy, phase: str) -> Policy:
    """The same phase's arbitration for every row."""
    if phase == "prefill":
        return tuple(replace(layer, decode=layer.prefill, all_prompt=layer.rule == "averaged") for layer in policy)
    return tuple(Setting(layer.decode, layer.decode) for layer in policy)


def comparisons(bundle: Bundle, refine: float) -> dict[str, Policy]:
    """The paper's Figure 13, Table 11 and Figure 12a, all aiming at `refine` when half the rows are a prompt's."""
    config, profile, by_expert = bundle.config, bundle.profile(), bundle.recipe.refines_whole_experts

    def static(prefill: NDArray[np.float64], decode: NDArray[np.float64]) -> Policy:
        counts = np.stack([prefill, decode])
        if by_expert:  # whole numbers whose running sum follows the wanted one
            counts = np.diff(np.floor(counts.cumsum(1) + 0.5), prepend=0)
        return _policy(counts, "static")

    even, shift = np.full(len(config.moe_layers), refine), min(refine, config.top_k - refine) / 2
    by_layer = refined_by_layer(profile.refine_grid, profile.scores, Arbiter(profile).thresholds(refine)[0])
    fixed, umia = static(even, even), dial(profile, refine)
    other: RuleName = "token" if profile.rule == "averaged" else "averaged"
    policies = {
        "static, rest skipped": tuple(replace(layer, skip_rest=True) for layer in fixed),
        "static": fixed,
        "score only": dial(bundle.converted_profile(), refine),
        "layer only": static(by_layer, by_layer),
        "phase only": static(even + shift, even - shift),
        "phase reversed": static(even - shift, even + shift),
        "UMIA": umia,
        f"UMIA, {other} rule": tuple(replace(layer, rule=other) for layer in umia),
    }
    if by_expert:
        steps = {"Q4_K": dial(profile, config.top_k), "Q4_K, static split": fixed, "Q4_K, UMIA split": umia}
        policies |= {name: tuple(replace(layer, whole=True) for layer in step) for name, step in steps.items()}
    return policies
