"""Works out what a model takes of each kind of memory, from its spec alone."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from rapidmoe.kernels.sparse import SELECTION_SCRATCH_BYTES
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import Entries, TensorSpecs, is_matrix
from rapidmoe.protocols.plan import STEP_ROWS, KvBits
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.planes import MatrixParts

# Streamed prefill copies experts in groups of this size, which take long enough over PCIe to hide kernel launches.
_GROUP_BYTES = 128 << 20
# The spare slots of one pool of the expert cache take this much, and those of all its pools together twice as much.
_SPARE_BYTES = 256 << 20
_ALL_SPARE_BYTES = 2 * _SPARE_BYTES
_MIN_SPARE_SLOTS = 8  # However many pools there are, they do not cut each other's spare slots below this.
_STAGING_BYTES = 32 << 20
_FLOAT_BYTES = 4


class MtpBytes(NamedTuple):
    """Holds what an MTP head adds to the last layer: its weights, and its part of a KV page and of a state slot."""

    weights: int
    page: int
    state: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Holds a model's sizes, which are all that the planner knows of it. Each sequence has one entry for each layer.

    Attributes:
        other_bytes: All of a layer's weights but the routed experts. The last layer's include the head.
        base_bytes: One expert's base, or 0 in a dense layer.
        formats: The format of a layer's bases. Layers of one format share a pool in the expert cache.
        page_bytes: One KV page, or 0 in a layer without pages.
        state_bytes: One slot of recurrent state, or 0 in a layer without any.
        residual_bytes: The first stage of one expert's residual.
        second_stage_bytes: Its second stage, or 0 if the model has none.
        second_stage_layers: The layers whose second stage is loaded.
        experts: The number of routed experts in an MoE layer.
        expert_width: The number of neurons in each.
        slice_alignment: A NUMA node's slice of an expert starts at a multiple of this.
        max_positions: The longest context that the model was made for.
        embedding_bytes: The embedding, which stays on the host.
        tied_head: The head's matrix is the embedding.
        row_bytes: What one layer passes to the next for one token.
        expert_row_bytes: One token's input to the routed experts, or their output.
        step_bytes: The temporaries of a full step. This alone is an estimate.
        mailbox_bytes: A mailbox that serves one CPU worker and has no staging trays.
        mtp: The model's MTP head, if it has one that can be run.
        has_mtp_loaded: The last layer's sizes include that head.
    """

    other_bytes: Sequence[int]
    base_bytes: Sequence[int]
    formats: Sequence[Hashable]
    page_bytes: Sequence[int]
    state_bytes: Sequence[int]
    residual_bytes: int
    experts: int
    expert_width: int
    slice_alignment: int
    max_positions: int
    second_stage_bytes: int = 0
    second_stage_layers: tuple[int, ...] = ()
    embedding_bytes: int = 0
    tied_head: bool = False
    row_bytes: int = 0
    expert_row_bytes: int = 0
    step_bytes: int = 0
    mailbox_bytes: int = 0
    mtp: MtpBytes | None = None
    has_mtp_loaded: bool = False

    @classmethod
    def of(cls, spec: ModelSpec, kv_bits: KvBits = 16) -> "Footprint":
        """Measures a model that need not have been downloaded or converted. No optional part is loaded yet."""
        config = spec.config
        experts = spec.expert_sizes()
        dense = spec.dense_formats()
        other_bytes = [
            _held_bytes(config.layer_tensors(layer), dense.layers[layer].values()) for layer in range(config.num_layers)
        ]
        base_bytes = [0] * config.num_layers
        formats: list[Hashable] = [None] * config.num_layers
        for moe_index, (layer, sizes) in enumerate(zip(config.moe_layers, experts, strict=True)):
            other_bytes[layer] += sizes.common_bytes
            base_bytes[layer] = sizes.base_bytes
            formats[layer] = spec.kinds[moe_index] if spec.kinds else spec.recipe_name
        other_bytes[-1] += _held_bytes(config.head_tensors(), dense.head.values())
        return cls(
            other_bytes=other_bytes,
            base_bytes=base_bytes,
            formats=formats,
            page_bytes=[layer.page_bytes(kv_bits) for layer in config.decoder_layers],
            state_bytes=[layer.slot_bytes() for layer in config.decoder_layers],
            residual_bytes=experts[0].residual_bytes,
            second_stage_bytes=experts[0].second_stage_bytes if spec.second_stage_layers else 0,
            experts=config.num_experts,
            expert_width=config.expert_width,
            slice_alignment=spec.recipe.slice_alignment,
            max_positions=config.max_positions,
            embedding_bytes=_held_bytes(config.embedding_tensors(), [dense.embedding]),
            tied_head=config.tied_head,
            row_bytes=_FLOAT_BYTES * sum(config.intermediate_widths),
            expert_row_bytes=_FLOAT_BYTES * config.hidden_size,
            step_bytes=_step_bytes(config),
            mailbox_bytes=config.mailbox_shape(STEP_ROWS).bytes,
            mtp=_mtp_bytes(spec.mtp, kv_bits) if spec.mtp else None,
        )

    @property
    def layers(self) -> range:
        return range(len(self.other_bytes))

    def moe_layers(self, layers: Iterable[int]) -> list[int]:
        """Returns those of the layers that have routed experts."""
        return [layer for layer in layers if self.base_bytes[layer]]

    def total_other_bytes(self, layers: Iterable[int]) -> int:
        return sum(self.other_bytes[layer] for layer in layers)

    def total_base_bytes(self, layers: Iterable[int]) -> int:
        """Returns the size of the bases of all experts in these layers."""
        return self.experts * sum(self.base_bytes[layer] for layer in layers)

    def total_residual_bytes(self, layers: Iterable[int]) -> int:
        """Returns the size of the residuals of all experts in these layers, with the stages that are loaded."""
        moe_layers = self.moe_layers(layers)
        second_stages = sum(layer in self.second_stage_layers for layer in moe_layers)
        return self.experts * (self.residual_bytes * len(moe_layers) + self.second_stage_bytes * second_stages)

    def with_second_stage(self, count: int) -> "Footprint":
        """Returns the model with the second stage of up to so many layers loaded, if it has one.

        They are evenly spaced, so that every device's node holds its share.
        """
        layers = self.moe_layers(self.layers) if self.second_stage_bytes else []
        count = min(count, len(layers))
        return replace(self, second_stage_layers=tuple(layers[index * len(layers) // count] for index in range(count)))

    def with_mtp(self) -> "Footprint":
        """Returns the model with its MTP head loaded. All of that head's experts are on the last device."""
        assert self.mtp

        def with_last_raised(sizes: Sequence[int], by_bytes: int) -> list[int]:
            return [*sizes[:-1], sizes[-1] + by_bytes]

        return replace(
            self,
            other_bytes=with_last_raised(self.other_bytes, self.mtp.weights),
            page_bytes=with_last_raised(self.page_bytes, self.mtp.page),
            state_bytes=with_last_raised(self.state_bytes, self.mtp.state),
            has_mtp_loaded=True,
        )

    def total_page_bytes(self, layers: Iterable[int]) -> int:
        """Returns what one page of the KV pool takes in these layers together."""
        return sum(self.page_bytes[layer] for layer in layers)

    def total_state_bytes(self, layers: Iterable[int]) -> int:
        """Returns what one slot of recurrent state takes in these layers together."""
        return sum(self.state_bytes[layer] for layer in layers)

    def pool_slot_bytes(self, layers: Iterable[int]) -> int:
        """Returns the size of one slot in each of these layers' pools. Layers of one format share a pool."""
        return sum({self.formats[layer]: self.base_bytes[layer] for layer in layers}.values())

    @property
    def file_bytes(self) -> int:
        """Returns about how much of the page cache the model's files fill while it loads."""
        expert_weight_bytes = self.total_base_bytes(self.layers) + self.total_residual_bytes(self.layers)
        return self.total_other_bytes(self.layers) + expert_weight_bytes

    @cached_property
    def group_experts(self) -> int:
        """Returns the number of experts in each buffer of streamed prefill, which is at most a quarter of a layer."""
        whole_expert_bytes = max(self.base_bytes) + self.residual_bytes + self.second_stage_bytes
        return max(min(_GROUP_BYTES // whole_expert_bytes, self.experts // 4, self._max_spare_slots // 2), 1)

    @cached_property
    def spare_slots(self) -> int:
        """Returns how many slots each pool of the expert cache has beyond its cached bases. A slot holds one base.

        They receive the bases that are copied for one layer's misses, up to half of its experts. Streamed prefill uses
        them too, and needs room for two groups of experts.
        """
        half_a_layer = -(-self.experts // 2)
        for_copies = min(_SPARE_BYTES // max(self.base_bytes), half_a_layer, self._max_spare_slots)
        return max(for_copies, 2 * self.group_experts)

    @property
    def _max_spare_slots(self) -> int:
        """Returns the limit that the pools set each other. It matters for a GGUF that mixes many formats."""
        return max(_ALL_SPARE_BYTES // self.pool_slot_bytes(self.layers), _MIN_SPARE_SLOTS)

    @property
    def staging_bytes(self) -> int:
        """Returns the size of a staging tray, the part of a mailbox from which weights are copied to the GPU.

        It holds a whole number of the largest base or residual.
        """
        largest_bytes = max(*self.base_bytes, self.residual_bytes)
        return largest_bytes * max(min(_STAGING_BYTES // largest_bytes, self.group_experts), 1)


def _mtp_bytes(head: ModelSpec, kv_bits: KvBits) -> MtpBytes:
    """Measures an MTP head. Its output matrix is the model's, and so is not counted."""
    formats = head.dense_formats()
    own = [parts for name, parts in (formats.layers[0] | formats.head).items() if name != "output"]
    dense_bytes = _held_bytes(head.config.layer_tensors(0) | head.config.head_tensors(), own)
    expert_bytes = head.config.num_experts * head.expert_sizes()[0].base_bytes
    (layer,) = head.config.decoder_layers
    return MtpBytes(weights=dense_bytes + expert_bytes, page=layer.page_bytes(kv_bits), state=layer.slot_bytes())


def _step_bytes(config: ModelConfig) -> int:
    """Estimates a full step's temporaries. A model that caches entries also needs room to choose among them."""
    has_entries = any(isinstance(spec, Entries) for layer in config.decoder_layers for spec in layer.state().values())
    selection_bytes = SELECTION_SCRATCH_BYTES if has_entries else 0
    return _FLOAT_BYTES * STEP_ROWS * config.scratch_floats() + selection_bytes


def _held_bytes(specs: TensorSpecs, matrices: Iterable[MatrixParts]) -> int:
    """Returns the size of the arrays of floats among `specs`, and of matrices in these formats."""
    array_bytes = sum(spec.size_bytes for spec in specs.values() if not is_matrix(spec))
    return array_bytes + sum(part.size_bytes for parts in matrices for part in parts)
