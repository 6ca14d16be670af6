"""Defines the rule by which a router chooses experts."""

from enum import StrEnum

from msgspec import Struct

from rapidmoe.protocols.keys import Positive, Size


class ScoreFunction(StrEnum):
    """Names what turns a row's logits into its experts' scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    SQRT_SOFTPLUS = "sqrtsoftplus"


class Router(Struct, frozen=True, forbid_unknown_fields=True):
    """Says how experts are chosen and weighted. They are ranked by score plus bias, and weighted by score alone.

    Attributes:
        top_k: Each token is routed to this many experts.
        score_function: It gives the scores. Only the softmax makes one expert's score depend on the others' logits.
        normalize: The chosen experts' scores are divided by their sum.
        scale: The weights are then multiplied by this.
        groups: The experts are divided into this many groups of consecutive experts.
        kept_groups: Only experts in this many of the best groups can be chosen. Under the softmax, a group ranks as its
            best expert does, and otherwise as the sum of its best two.
        logit_bias: The bias is added to the logits and not to the scores, so it changes the weights too.
        preset: Each row's experts are given in `Gating.preset_experts`, and the scores only weight them.
    """

    top_k: Size
    score_function: ScoreFunction = ScoreFunction.SOFTMAX
    normalize: bool = True
    scale: Positive = 1.0
    groups: Size = 1
    kept_groups: Size = 1
    logit_bias: bool = False
    preset: bool = False

    @property
    def selection_bias(self) -> bool:
        """Tells whether the model has a bias for its scores. If it has neither kind, the bias is all zeros."""
        return self.score_function != ScoreFunction.SOFTMAX and not self.logit_bias and not self.preset
