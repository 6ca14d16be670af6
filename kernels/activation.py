"""Defines the activation function of an expert or an MLP. Importing this needs no torch."""

from typing import Annotated

from msgspec import Meta, Struct

from rapidmoe.protocols.keys import Positive


class Activation(Struct, frozen=True):
    """Describes gate * sigmoid(`alpha` * gate) * (up + `up_offset`). By default that is SwiGLU, silu(gate) * up.

    Attributes:
        limit: If it is set, gate is first capped at `limit`, and up is clipped to between -`limit` and `limit`.
        alpha: With 1.702, the gate's function is close to GELU.
        up_offset: It is added after up has been clipped.
    """

    limit: Positive | None = None
    alpha: Positive = 1.0
    up_offset: Annotated[float, Meta(ge=-1e30, le=1e30)] = 0.0


SWIGLU = Activation()
