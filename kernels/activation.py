"""Defines the activation function of an expert or an MLP. Importing this needs no torch."""

from msgspec import Struct

from rapidmoe.protocols.keys import Positive


class Activation(Struct, frozen=True):
    """Describes SwiGLU, silu(gate) * up.

    Attributes:
        limit: If it is set, gate is first capped at `limit`, and up is clipped to between -`limit` and `limit`.
    """

    limit: Positive | None = None


SWIGLU = Activation()
