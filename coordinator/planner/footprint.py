"""What a model takes of each kind of memory, from its outline alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from rapidmoe.layers.config import Latent, ModelConfig
from rapidmoe.protocols.plan import STEP_ROWS, KvBits
from rapidmoe.store import layout
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.planes import BLOCK_WEIGHTS, BlockFormat, expert_bytes

_GROUP_BYTES = 128 << 20  # long enough on the link to hide a group's launches
_SPARE_BYTES = 256 << 20
_STAGING_BYTES = 32 << 20


@dataclass(frozen=True)
class Footprint:
    """The sequences are by layer. Weights and pages are exact."""

    other_bytes: Sequence[int]  # all but the routed experts; the last layer's include the head
    base_bytes: Sequence[int]  # of one expert; 0 in a dense layer
    formats: Sequence[Hashable]  # of the bases
    residual_bytes: int  # of one expert
    experts: int
    width: int
    slice_neurons: int  # a slice starts at a multiple of this
    page_bytes: Sequence[int]  # of one KV page; 0 in a layer without pages
    state_bytes: Sequence[int]  # of one slot of recurrent state; 0 in a layer without any
    max_positions: int
    embedding_bytes: int = 0  # on the host
    row_bytes: int = 0  # of a hidden state
    step_bytes: int = 0  # an estimate of a full step's temporaries
    mailbox_bytes: int = 0  # with one slice, and no staging

    @classmethod
    def of(cls, spec: ModelSpec, kv_bits: KvBits = 16) -> "Footprint":
        config, recipe, kinds = spec
        embedding, dense = layout.total_bytes(layout.embedding_slots(config)), [0] * config.dense_layers
        other = [layout.total_bytes(layout.layer_slots(config, layer)) for layer in range(config.layers)]
        other[-1] += layout.total_bytes(layout.head_slots(config)) + embedding * config.tied_head
        if recipe == "exact":
            bases, residual = [expert_bytes(BlockFormat(config.expert_width, config.hidden, k)) for k in kinds], 0
        else:
            on_device, on_host = layout.split_slots(config, recipe)
            base, beside, residual = (
                layout.total_bytes(
                    {name: slot for name, slot in (on_device | on_host).items() if name.startswith(part)}
                )
                for part in ("base.", "experts.", "residual.")
            )
            other = [size + beside * (layer in config.moe_layers) for layer, size in enumerate(other)]
            bases, residual = [base // config.experts] * len(config.moe_layers), residual // config.experts
        return cls(
            other_bytes=other,
            base_bytes=dense + bases,
            formats=[*dense, *(kinds or bases)],
            residual_bytes=residual,
            experts=config.experts,
            width=config.expert_width,
            slice_neurons=32 if recipe == "neuron" else BLOCK_WEIGHTS,
            page_bytes=[config.page_bytes(kv_bits)] * config.layers,
            state_bytes=[0] * config.layers,
            max_positions=config.max_positions,
            embedding_bytes=embedding,
            row_bytes=4 * config.hidden,
            step_bytes=4 * STEP_ROWS * _floats_a_row(config),
            mailbox_bytes=config.mailbox_shape(STEP_ROWS).bytes,
        )

    def routed(self, layers: Sequence[int]) -> list[int]:
        return [layer for layer in layers if self.base_bytes[layer]]

    def all_bases(self, layers: Sequence[int]) -> int:
        return self.experts * sum(self.base_bytes[layer] for layer in layers)

    def all_residuals(self, layers: Sequence[int]) -> int:
        return self.experts * self.residual_bytes * len(self.routed(layers))

    @property
    def group(self) -> int:
        """The experts in each buffer of streaming."""
        return max(min(_GROUP_BYTES // (max(self.base_bytes) + self.residual_bytes), self.experts // 4), 1)

    @property
    def spare_slots(self) -> int:
        """For a layer's copies, or for both buffers of streaming."""
        return max(min(_SPARE_BYTES // max(self.base_bytes), -(-self.experts // 2)), 2 * self.group)

    @property
    def staging_bytes(self) -> int:
        largest = max(*self.base_bytes, self.residual_bytes)
        return largest * max(min(_STAGING_BYTES // largest, self.group), 1)


def _floats_a_row(config: ModelConfig) -> int:
    """Attention's temporaries are gone before the experts' are made."""
    shape = config.attention
    if isinstance(shape, Latent):
        attention = config.heads * (shape.nope_dim + 2 * shape.rope_dim + 2 * shape.kv_rank + shape.value_dim)
    else:
        attention = 4 * config.heads * shape.head_dim + 2 * shape.cache_width
    experts = config.top_k * (5 * config.expert_width + config.hidden) + 3 * config.shared_width
    return 8 * config.hidden + max(attention, experts, 3 * config.dense_width)
