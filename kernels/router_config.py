"""The rule by which a router chooses experts."""

from msgspec import Struct

from rapidmoe.protocols.keys import Positive, Size


class Router(Struct, frozen=True):
    """Experts are ranked by score plus bias, and weighted by score alone.

    Only those in the best `kept_groups` groups stand. A group ranks as its best expert does or, under the sigmoid, as
    the sum of its best two.
    """

    top_k: Size
    sigmoid: bool = False  # or else the scores are a softmax over all experts
    normalize: bool = True  # the chosen weights sum to `scale`
    scale: Positive = 1.0
    groups: Size = 1
    kept_groups: Size = 1
