"""Defines a model's sizes and constants, and which kinds of layer it has, in the same words for every family."""

from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.layers.common.registry import union_of
from rapidmoe.layers.common.spec import (
    NARROW_KINDS,
    Attention,
    Block,
    Injection,
    LayerSource,
    LazyTensors,
    Recurrent,
    StateSpec,
    Table,
    TensorSpecs,
    is_matrix,
    matrix,
    require,
    require_whole_groups,
    table_name,
)
from rapidmoe.layers.common.streams import ATTENTION_BRANCH, HEAD_BRANCH, MLP_BRANCH, ResidualStreams
from rapidmoe.layers.ffn import MixtureOfExperts, Mlp
from rapidmoe.layers.single_stream import SingleStream
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.keys import Positive, Size
from rapidmoe.protocols.plan import KvBits, Plan
from rapidmoe.protocols.steps import MAX_PRECEDING_TOKENS
from rapidmoe.shm.link import LinkShape
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights.kinds import Kind

if TYPE_CHECKING:
    AnyAttention = Attention
    AnyInjection = Injection
    AnyResidual = ResidualStreams
else:
    AnyAttention = union_of(Attention)
    AnyInjection = union_of(Injection)
    AnyResidual = union_of(ResidualStreams)
FeedForward = Mlp | MixtureOfExperts

_MAX_TABLE_BYTES = 1 << 40  # This bounds the number of a bundle's files, whatever a stranger's manifest says.


class LayerConfig(Struct, frozen=True, kw_only=True):
    """Describes one decoder layer. Its methods gather what its blocks declare."""

    injection: AnyInjection | None = None
    attention: AnyAttention
    feed_forward: FeedForward

    @property
    def blocks(self) -> tuple[Block, ...]:
        """Returns its blocks in the order in which they run."""
        return tuple(block for block in (self.injection, self.attention, self.feed_forward) if block is not None)

    def tensors(self, hidden_size: int, residual: ResidualStreams) -> TensorSpecs:
        """Returns all of the layer's tensors but the routed experts. `residual` adds its own for each block."""
        tensors = self.injection.tensors(hidden_size) if self.injection else {}
        tensors |= self.attention.tensors(hidden_size)
        for branch in (ATTENTION_BRANCH, MLP_BRANCH):
            tensors |= residual.tensors(branch, hidden_size)
        return tensors | self.feed_forward.tensors(hidden_size)

    def read(self, source: LayerSource, hidden_size: int, residual: ResidualStreams) -> LazyTensors:
        """Finds each of `tensors` in a checkpoint or a GGUF. Its values are read only when they are used."""
        tensors = self.injection.read(source, hidden_size) if self.injection else {}
        tensors |= self.attention.read(source, hidden_size)
        for branch in (ATTENTION_BRANCH, MLP_BRANCH):
            tensors |= residual.read(source, branch, hidden_size)
        return tensors | self.feed_forward.read(source, hidden_size)

    def state(self) -> dict[str, StateSpec]:
        """Returns, by name, what the layer keeps for each sequence between steps: KV pages or recurrent state."""
        return {name: spec for block in self.blocks for name, spec in block.state().items()}

    def tables(self) -> dict[str, Table]:
        return {name: table for block in self.blocks for name, table in block.tables().items()}

    def page_bytes(self, kv_bits: KvBits) -> int:
        """Returns what one KV page takes in this layer."""
        return sum(spec.page_bytes(kv_bits) for spec in self.state().values() if not isinstance(spec, Recurrent))

    def slot_bytes(self) -> int:
        """Returns what one slot of recurrent state takes in this layer."""
        return sum(spec.slot_bytes for spec in self.state().values() if isinstance(spec, Recurrent))

    def scratch_floats(self, hidden_size: int) -> int:
        """Estimates the temporary values for one token. One block's are freed before the next block makes its own.

        The eight rows of `hidden_size` are an allowance for what is held around the blocks, such as the hidden states,
        their normalised copies and the blocks' outputs.
        """
        return 8 * hidden_size + max(block.scratch_floats(hidden_size) for block in self.blocks)

    def multiply_adds(self, hidden_size: int) -> int:
        """Estimates the layer's work for one token at a short context. Routed experts are not counted."""
        return sum(block.multiply_adds(hidden_size) for block in self.blocks)


class ModelConfig(Struct, frozen=True, kw_only=True, dict=True):
    """Describes a whole model. A bundle's manifest stores it, so a field that is added later needs a default."""

    architecture: str
    hidden_size: Size
    vocab_size: Size
    max_positions: Size
    ends_at_window: bool = False  # `max_positions` is a sliding window that the blocks do not implement.
    norm_eps: Positive
    embedding_scale: Positive = 1.0
    branch_scale: Positive = 1.0  # It multiplies what each block adds to the hidden states.
    logit_scale: Positive = 1.0
    tied_head: bool = False  # The head's matrix is the embedding.
    # A bundle has the matrices of these names in these types, and any others in Q8_0.
    narrow_matrices: tuple[tuple[str, Kind], ...] = ()
    activation: Activation = SWIGLU  # It applies to routed experts, shared experts and dense MLPs alike.
    residual: AnyResidual = SingleStream()  # It connects the blocks and the head to the residual streams.
    decoder_layers: tuple[LayerConfig, ...]

    def __post_init__(self) -> None:
        require_whole_groups("hidden size", self.hidden_size)
        require(
            all(kind in NARROW_KINDS for _, kind in self.narrow_matrices), "it has a narrow matrix of an unknown type"
        )
        require(len(self.moe_layers) > 0, "none of its layers has experts")
        # One mailbox and one set of buffers serve all the layers.
        shapes = {(moe.num_experts, moe.expert_width, moe.router.top_k) for moe in self.moe_blocks.values()}
        require(len(shapes) == 1, "its layers differ in the number, the width or the top-k of their experts")
        preset_rows = {moe.vocab_size for moe in self.moe_blocks.values() if moe.router.preset}
        require(preset_rows <= {self.vocab_size}, "its table of preset experts does not have a row for each token")
        injections = [layer.injection for layer in self.decoder_layers if layer.injection]
        stream_shapes = {(block.streams, block.channels) for block in injections}
        streams = self.residual.streams
        require(stream_shapes <= {(streams, streams * self.hidden_size)}, "some of its blocks do not fit its streams")
        require(
            len({moe.expert_bias for moe in self.moe_blocks.values()}) == 1, "only some layers' experts have biases"
        )
        table_bytes = sum(table.spec.size_bytes for table in self.tables.values())
        require(table_bytes <= _MAX_TABLE_BYTES, "its tables take more than 1 TiB")
        preceding = max((table.preceding_tokens for table in self.tables.values()), default=0)
        require(preceding <= MAX_PRECEDING_TOKENS, f"it looks up n-grams of over {MAX_PRECEDING_TOKENS + 1} tokens")

    @property
    def num_layers(self) -> int:
        return len(self.decoder_layers)

    @cached_property
    def moe_blocks(self) -> dict[int, MixtureOfExperts]:
        """Maps each layer that has routed experts to its feed-forward block."""
        blocks = enumerate(layer.feed_forward for layer in self.decoder_layers)
        return {layer: block for layer, block in blocks if isinstance(block, MixtureOfExperts)}

    @cached_property
    def moe_layers(self) -> tuple[int, ...]:
        """Lists the layers that have routed experts."""
        return tuple(self.moe_blocks)

    def moe_index(self, layer: int) -> int:
        """Returns a layer's place in `moe_layers`, by which profiles, thresholds and CPU workers know it."""
        return self.moe_layers.index(layer)

    @property
    def moe(self) -> MixtureOfExperts:
        """Returns the first MoE block. The others have experts of the same shape."""
        return self.moe_blocks[self.moe_layers[0]]

    @property
    def num_experts(self) -> int:
        return self.moe.num_experts

    @property
    def expert_width(self) -> int:
        return self.moe.expert_width

    @property
    def top_k(self) -> int:
        return self.moe.router.top_k

    @property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape(
            count=self.num_experts,
            width=self.expert_width,
            hidden=self.hidden_size,
            top_k=self.top_k,
            activation=self.activation,
            biased=self.moe.expert_bias,
        )

    @property
    def expert_weights(self) -> int:
        """Returns the number of weights in all the routed experts."""
        return len(self.moe_layers) * self.expert_shape.weights

    @cached_property
    def tables(self) -> dict[str, Table]:
        """Returns the tables of all the layers, by their names in a bundle and among the carried values."""
        layers = enumerate(self.decoder_layers)
        return {table_name(name, number): table for number, layer in layers for name, table in layer.tables().items()}

    @cached_property
    def intermediate_widths(self) -> Intermediates[int]:
        """Returns the number of values for one token in each tensor that a layer passes to the next."""
        blocks = (block for layer in self.decoder_layers for block in layer.blocks)
        carried = {name: width for block in blocks for name, width in block.carried_widths().items()}
        carried |= {name: table.width for name, table in self.tables.items()}
        return Intermediates(hidden=self.residual.streams * self.hidden_size, carried=carried)

    def layer_tensors(self, layer: int) -> TensorSpecs:
        """Returns a layer's tensors apart from its routed experts. `layer` counts all layers, dense ones too."""
        return self._as_stored(self.decoder_layers[layer].tensors(self.hidden_size, self.residual))

    def layer_multiply_adds(self, layer: int) -> int:
        """Estimates a layer's work for one token at a short context. Routed experts are not counted."""
        connections = 2 * self.residual.multiply_adds(self.hidden_size)
        return self.decoder_layers[layer].multiply_adds(self.hidden_size) + connections

    def scratch_floats(self) -> int:
        """Estimates the temporary values for one token, in the layer that has the most."""
        in_blocks = max(layer.scratch_floats(self.hidden_size) for layer in self.decoder_layers)
        return in_blocks + self.residual.scratch_floats(self.hidden_size)

    def embedding_tensors(self) -> TensorSpecs:
        return {"embedding": matrix(self.vocab_size, self.hidden_size)}

    def head_tensors(self) -> TensorSpecs:
        """Returns the output matrix, unless it is tied, and what reads its input, such as the final norm."""
        output = {} if self.tied_head else self._output_tensor()
        return self._as_stored(output | self.residual.tensors(HEAD_BRANCH, self.hidden_size))

    def narrowed(self) -> "ModelConfig":
        """Returns the config of a bundle with narrow matrices. Its head is a matrix of its own, even if it was tied.

        Error feedback fits the head to its inputs, which would make it a worse embedding.
        """
        declared = [
            self._output_tensor(),
            *(layer.tensors(self.hidden_size, self.residual) for layer in self.decoder_layers),
        ]
        kinds = {name: spec.kind for specs in declared for name, spec in specs.items() if spec.kind in NARROW_KINDS}
        return structs.replace(self, narrow_matrices=tuple(kinds.items()), tied_head=False)

    def _output_tensor(self) -> TensorSpecs:
        return {"output": matrix(self.vocab_size, self.hidden_size, Kind.IQ4_NL)}

    def _as_stored(self, specs: TensorSpecs) -> TensorSpecs:
        """Gives each declared matrix the type that it has in a bundle of this config."""
        kinds = dict(self.narrow_matrices)
        matrices = {name: spec for name, spec in specs.items() if is_matrix(spec)}
        return specs | {name: spec._replace(kind=kinds.get(name, Kind.Q8_0)) for name, spec in matrices.items()}

    def mailbox_shape(self, rows: int, slices: int = 1, staging_bytes: int = 0) -> MailboxShape:
        """Returns the shape of a mailbox for this model's steps of up to `rows` tokens.

        `slices` is the number of CPU workers among which each expert's neurons are divided. `staging_bytes` is the room
        in each staging tray, and is 0 if no weights are copied to the device while it serves.
        """
        return MailboxShape(
            rows=rows,
            top_k=self.top_k,
            width=self.expert_width,
            hidden=self.hidden_size,
            slices=slices,
            staging_bytes=staging_bytes,
        )

    def planned_mailbox(self, plan: Plan) -> MailboxShape:
        return self.mailbox_shape(plan.step_rows, plan.slices, plan.transfers.staging_bytes)

    def link_shape(self, plan: Plan) -> LinkShape:
        """Returns the shape of the ring buffer that carries hidden states from one GPU worker to the next."""
        return LinkShape(slots=plan.steps_in_flight, rows=plan.link_rows, widths=self.intermediate_widths)
