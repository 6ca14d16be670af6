"""What a model takes of each kind of memory, from its config alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from rapidmoe.protocols.plan import STEP_ROWS
from rapidmoe.weights import layout
from rapidmoe.weights.bundle import RecipeName
from rapidmoe.weights.config import Latent, ModelConfig


@dataclass(frozen=True)
class Footprint:
    """The sequences are by layer. Weights and pages are exact."""

    other_bytes: Sequence[int]  # all but the routed experts; the last layer's include the head
    base_bytes: Sequence[int]
    residual_bytes: Sequence[int]
    page_bytes: int  # in one layer
    max_positions: int
    embedding_bytes: int = 0  # on the host
    step_bytes: int = 0  # an estimate of a full step's temporaries
    mailbox_bytes: int = 0

    @classmethod
    def of(cls, config: ModelConfig, recipe: RecipeName) -> "Footprint":
        base, residual = layout.split_slots(config, recipe)
        residual = {name: slot for name, slot in residual.items() if name.startswith("residual.")}
        embedding, layers = layout.total_bytes(layout.embedding_slots(config)), range(config.layers)
        other = [layout.total_bytes(layout.layer_slots(config, layer)) for layer in layers]
        other[-1] += layout.total_bytes(layout.head_slots(config)) + embedding * config.tied_head
        base_bytes, residual_bytes = (
            [layout.total_bytes(slots) * (layer in config.moe_layers) for layer in layers] for slots in (base, residual)
        )
        step_bytes = 4 * STEP_ROWS * _floats_a_row(config)
        mailbox_bytes = config.mailbox_shape(STEP_ROWS).bytes
        sizes = config.page_bytes, config.max_positions, embedding, step_bytes, mailbox_bytes
        return cls(other, base_bytes, residual_bytes, *sizes)


def _floats_a_row(config: ModelConfig) -> int:
    """Attention's temporaries are gone before the experts' are made."""
    shape = config.attention
    if isinstance(shape, Latent):
        attention = config.heads * (shape.nope_dim + 2 * shape.rope_dim + 2 * shape.kv_rank + shape.value_dim)
    else:
        attention = 4 * config.heads * shape.head_dim + 2 * shape.cache_width
    experts = config.top_k * (5 * config.expert_width + config.hidden) + 3 * config.shared_width
    return 8 * config.hidden + max(attention, experts, 3 * config.dense_width)
