"""Defines the rule by which a router chooses experts."""

from msgspec import Struct

from rapidmoe.protocols.keys import Positive, Size


class Router(Struct, frozen=True):
    """Says how experts are chosen and weighted. They are ranked by score plus bias, and weighted by score alone.

    Attributes:
        top_k: Each token is routed to this many experts.
        sigmoid: A score is the sigmoid of the expert's logit. Otherwise the scores are a softmax over all experts.
        normalize: The chosen experts' scores are divided by their sum.
        scale: The weights are then multiplied by this.
        groups: The experts are divided into this many groups of consecutive experts.
        kept_groups: Only experts in this many of the best groups can be chosen. A group ranks as its best expert does
            or, under the sigmoid, as the sum of its best two.
    """

    top_k: Size
    sigmoid: bool = False
    normalize: bool = True
    scale: Positive = 1.0
    groups: Size = 1
    kept_groups: Size = 1
