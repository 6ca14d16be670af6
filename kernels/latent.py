"""Defines what multi-head latent attention (MLA) takes besides its inputs."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class LatentWeights(NamedTuple):
    """Holds the weights between a layer's KV latent and its heads."""

    norm: "Tensor"  # [rank]: the weight of the latent's RMS norm
    eps: float
    key_up: Any  # This matrix [heads x rank, D] is, for each head, the transpose of the map from a latent to its key.
    value_up: Any  # This matrix is [heads x value size, rank].
    frequencies: "Tensor | None"  # A model without RoPE has none.
    rope_gain: float
