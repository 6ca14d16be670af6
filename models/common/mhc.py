"""Lists the keys and the names of hyper-connections (mHC), which the families that have them share."""

from typing import Any

from rapidmoe.layers.hyper_connections import HyperConnections
from rapidmoe.models.common.family import Settings, TensorNames
from rapidmoe.protocols.keys import KeyTable, Only, Positive, Size
from rapidmoe.weights.gguf_model import GgufModel

_PARTS = ("fn", "base", "scale")

CONFIG_KEYS: KeyTable = {"hc_mult": Size, "hc_sinkhorn_iters": Size, "hc_eps": Positive}
GGUF_KEYS: KeyTable = {
    "hyper_connection.count": Size,
    "hyper_connection.sinkhorn_iterations": Size,
    "hyper_connection.epsilon": Positive,
    "hyper_connection.magnitude": Only(2),
    "hyper_connection.low_rank": Only(0),
    "hyper_connection.single_pass": Only(False),
}
# Each tensor has the publishers' name first, and then that of transformers.
TENSOR_NAMES: TensorNames = {
    **{f"hc_attn_{part}": [f"hc_attn_{part}", f"attn_hc.{part}"] for part in _PARTS},
    **{f"hc_ffn_{part}": [f"hc_ffn_{part}", f"ffn_hc.{part}"] for part in _PARTS},
    **{f"output_hc_{part}": [f"hc_head_{part}", f"model.hc_head.hc_{part}"] for part in _PARTS},
}


def hyper_connections(settings: Settings, *, averaging_head: bool = False) -> HyperConnections:
    return HyperConnections(
        streams=settings["hc_mult"],
        sinkhorn_rounds=settings["hc_sinkhorn_iters"],
        eps=settings["hc_eps"],
        averaging_head=averaging_head,
    )


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    return {
        "hc_mult": model["hyper_connection.count"],
        "hc_sinkhorn_iters": model["hyper_connection.sinkhorn_iterations"],
        "hc_eps": model["hyper_connection.epsilon"],
    }
