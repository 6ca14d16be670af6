"""Defines policies, which choose what is refined: the server's own, and those that the paper compares it with."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.device import Device
from rapidmoe.kernels.stages import FIRST_STAGE_COST, SECOND_STAGE_COST, SECOND_STAGE_FACTOR
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.moe.experts import Rule, per_token
from rapidmoe.moe.profile import RuleName
from rapidmoe.store.bundle import Bundle

# The static rule refines the same amount for every token. Only evaluations use it.
AnyRule = RuleName | Literal["static"]
PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Setting:
    """Says what one MoE layer refines.

    A calibration names its checkpoints by a hash of its settings' `repr`. If this class or a field were renamed, a
    calibration that an earlier version began would start again from nothing.
    """

    # These are each phase's threshold. Under the static rule, they are the experts' worth to refine for every token.
    prefill: float
    decode: float
    rule: AnyRule = "token"
    skip_rest: bool = False  # Whatever is not refined is left out, instead of being computed from its base.
    whole: bool = False  # The CPU computes the critical experts by itself, from Q4_K weights.
    all_prompt: bool = False  # The averaged rule treats every token as a part of the prompt.

    def limits(self, rows: int, prompt_rows: int) -> Tensor:
        """Returns each token's threshold, for a sequence whose first `prompt_rows` tokens are the prompt."""
        return torch.tensor([self.prefill] * prompt_rows + [self.decode] * (rows - prompt_rows))

    def rule_for(self, device: Device, prompt_rows: int, top_k: int, stages: int) -> Rule:
        """Returns the rule for one pass over a whole sequence, in a layer whose residuals have so many `stages`.

        It judges each token as if the prompt had come in one step, and each later token in a step of its own.
        """

        def averaged(scores: Tensor, thresholds: Tensor) -> Tensor:
            rows = len(scores) if self.all_prompt else prompt_rows
            prompt_thresholds = device.experts.averaged_thresholds(scores[:rows], thresholds[:rows])
            return torch.cat([prompt_thresholds, thresholds[rows:]])

        def static(scores: Tensor, refine: Tensor) -> Tensor:
            """Gives each token the threshold at which it reads its `refine` experts' worth."""
            budgets = refine.numpy() * scores.shape[1] / top_k * FIRST_STAGE_COST
            return torch.from_numpy(_thresholds_within(scores.numpy(), budgets, stages))

        return {"token": per_token, "averaged": averaged, "static": static}[self.rule]


# A policy has a setting for each MoE layer.
Policy = tuple[Setting, ...]


def server_policy(arbiter: Arbiter, refine: float) -> Policy:
    """Returns the policy that a server follows with this arbiter and this value of `refine`."""
    return _policy(arbiter.thresholds(refine), arbiter.profile.rule)


def in_phase(policy: Policy, phase: str) -> Policy:
    """Returns a policy that treats every token as the given policy treats the tokens of one phase.

    Decode has no averaging, so its settings take the per-token rule.
    """
    if phase == "prefill":
        return tuple(replace(layer, decode=layer.prefill, all_prompt=layer.rule == "averaged") for layer in policy)
    return tuple(Setting(prefill=layer.decode, decode=layer.decode) for layer in policy)


def comparisons(bundle: Bundle, refine: float) -> dict[str, Policy]:
    """Returns the policies of the paper's Figure 13, Table 11 and Figure 12a, by their names in a report.

    They aim at refining `refine` experts' worth when half of the tokens are the prompt's. UMIA is the paper's name for
    the server's own policy, which looks at the score, the layer and the phase together.
    """
    config = bundle.config
    arbiter = bundle.arbiter()
    whole_experts = bundle.recipe.refines_whole_experts

    def static(prefill: NDArray[np.float64], decode: NDArray[np.float64]) -> Policy:
        """Returns the policy that refines these amounts in each layer, whatever the scores."""
        amounts = np.stack([prefill, decode])
        return _policy(_round_keeping_sums(amounts) if whole_experts else amounts, "static")

    uniform = np.full(len(config.moe_layers), refine)
    # The "phase" policies move this much from one phase to the other, which keeps both within the range of R.
    phase_shift = min(refine, max(arbiter.full_refine - refine, 0)) / 2
    prefill_thresholds, _ = arbiter.thresholds(refine)
    by_layer = arbiter.refined_by_layer(prefill_thresholds)
    uniform_policy = static(prefill=uniform, decode=uniform)
    umia = server_policy(arbiter, refine)
    other_rule: RuleName = "token" if arbiter.profile.rule == "averaged" else "averaged"
    policies = {
        "static, rest skipped": tuple(replace(layer, skip_rest=True) for layer in uniform_policy),
        "static": uniform_policy,
        "score only": server_policy(bundle.arbiter(bundle.converted_profile()), refine),
        "layer only": static(prefill=by_layer, decode=by_layer),
        "phase only": static(prefill=uniform + phase_shift, decode=uniform - phase_shift),
        "phase reversed": static(prefill=uniform - phase_shift, decode=uniform + phase_shift),
        "UMIA": umia,
        f"UMIA, {other_rule} rule": tuple(replace(layer, rule=other_rule) for layer in umia),
    }
    if whole_experts:
        policies["Q4_K"] = _from_q4_k(server_policy(arbiter, config.top_k))
        policies["Q4_K, static split"] = _from_q4_k(uniform_policy)
        policies["Q4_K, UMIA split"] = _from_q4_k(umia)
    return policies


def _thresholds_within(scores: NDArray[np.float32], budgets: NDArray[np.float32], stages: int) -> NDArray[np.float32]:
    """Returns, for each row of `scores`, the threshold at which the cost of its reads comes nearest to its budget."""
    factors = np.array([1, SECOND_STAGE_FACTOR], np.float32)[:stages]
    costs = np.array([FIRST_STAGE_COST, SECOND_STAGE_COST])[:stages]
    # No budget pays for the first stage of more scores than these, so the others need no ranking.
    affordable = int(budgets.max()) // FIRST_STAGE_COST + 1
    largest = np.sort(scores)[:, ::-1][:, :affordable]
    # Each stage of each score is read at any threshold up to its own value here.
    highest_thresholds = np.concatenate([largest / factor for factor in factors], axis=1)
    order = np.argsort(-highest_thresholds, kind="stable")  # This kind only has to merge the stages' sorted runs.
    ranked_costs = np.repeat(costs, largest.shape[1])[order]
    counts = (ranked_costs.cumsum(axis=1) - ranked_costs / 2 < budgets[:, None]).sum(axis=1)
    rows = np.arange(len(scores))
    return np.where(counts > 0, highest_thresholds[rows, order[rows, counts - 1]], np.float32(np.inf))


def _policy(values: NDArray[np.floating], rule: AnyRule) -> Policy:
    """Builds a policy from an array of the shape [prefill or decode, layer]."""
    return tuple(Setting(prefill=prefill, decode=decode, rule=rule) for prefill, decode in values.T.tolist())


def _from_q4_k(policy: Policy) -> Policy:
    """Returns the policy with its critical experts computed from Q4_K, instead of from a base and a residual."""
    return tuple(replace(layer, whole=True) for layer in policy)


def _round_keeping_sums(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rounds each row to whole numbers whose running sum follows the row's own."""
    running_sums = np.floor(amounts.cumsum(axis=1) + 0.5)
    rounded: NDArray[np.float64] = np.diff(running_sums, prepend=0)
    return rounded
