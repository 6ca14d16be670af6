"""Builds the checks of the operations that read no quantized expert: products, row operations and attention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.gpu_worker.selftest.check import FLOAT_TOLERANCE, ROUNDED_TOLERANCE, KernelCheck
from rapidmoe.gpu_worker.selftest.operands import EXPERTS, RandomOperands
from rapidmoe.kernels.batch import Batch, Chunk
from rapidmoe.kernels.device import Device, Gating
from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.layers.common.spec import Entries, KernelUse, StateSpec
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import DenseMatrix, MixedMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import MatrixParts

_LINEAR_OUTPUTS = 75  # This is odd, so that a kernel's last tile of outputs is only partly filled.
_HEADS = 2
_OUTPUTS_PER_HEAD = 48
_KEPT_NEURONS = 16
_LONG_CONTEXT_TOKENS = 1 << 17
_REPEATED_PAGES = 4  # Attention splits any longer context among several programs, and the largest pool ends here.


class _Product(NamedTuple):
    """Holds what chooses the kernels of a product with a dense matrix."""

    kinds: tuple[Kind, ...]  # A mixed matrix has several.
    inputs: int
    by_head: bool = False


class LayerChecks:
    """Builds checks at a model's own sizes, because those choose the kernels."""

    def __init__(self, spec: ModelSpec, kv_bits: KvBits, random: RandomOperands) -> None:
        self._config = spec.config
        self._recipe = spec.recipe
        self._kv_bits = kv_bits
        self._random = random
        # Layers repeat the same few blocks, and each distinct one is checked once.
        self._blocks = list(dict.fromkeys(block for layer in spec.config.decoder_layers for block in layer.blocks))
        self._routers = list(dict.fromkeys(moe.router for moe in spec.config.moe_blocks.values()))
        self._products = _distinct_products(spec)

    def products(self, rows: int) -> Iterator[KernelCheck]:
        """Checks `linear` for each type and length of row that the model's dense matrices have."""
        for product in self._products:
            heads = (_HEADS,) if product.by_head else ()
            outputs = _HEADS * _OUTPUTS_PER_HEAD if product.by_head else _LINEAR_OUTPUTS
            parts = [synthetic.matrix(self._random.generator, outputs, product.inputs, kind) for kind in product.kinds]
            x = self._random.normal(rows, *heads, product.inputs)
            operation = "linear by head" if product.by_head else "linear"
            yield KernelCheck(
                name=f"{operation} with {' and '.join(kind.name for kind in product.kinds)}",
                tolerance=ROUNDED_TOLERANCE,
                run=_linear,
                operands=(x, MixedMatrix(tuple(parts))),
            )

    def row_operations(self, rows: int) -> Iterator[KernelCheck]:
        """Checks the operations that compute each row in float32, among them the router."""
        config = self._config
        activation = config.activation
        x, y = self._random.normal(2, rows, config.hidden_size)
        vector = self._weights()
        gatings = [self._gating(router, rows) for router in self._routers]

        yield _float_check("dense.rms_norm", (x, vector, 1e-6))
        yield _float_check("dense.add", (x, y, 0.3))
        yield _float_check("dense.add_rms_norm", (x, y, 0.3, vector, 1e-6))
        yield _float_check("dense.gate", (y, x, vector))
        yield _float_check("dense.activate", (x, y, 1.1, activation))
        for gating in gatings:
            yield _float_check("experts.route", (x, gating))
        if self._recipe.refines_neurons:
            owners = self._random.indices(_KEPT_NEURONS, below=EXPERTS)
            routing = self._random.routing(rows)
            kept_vectors = self._weights(_KEPT_NEURONS, 3)
            inverse = rows > 2  # The suite's two sizes of step check one direction each.
            yield _float_check("experts.rotate", (x, vector.sign(), inverse))
            operands = (x, gatings[0], vector.sign())
            yield KernelCheck(
                name="route_and_rotate", tolerance=FLOAT_TOLERANCE, run=_route_and_rotate, operands=operands
            )
            kept_biases = self._random.normal(_KEPT_NEURONS, 2) if config.moe.expert_bias else None
            yield _float_check("experts.kept_neurons", (x, routing, owners, kept_vectors, activation, kept_biases))
        if config.moe.expert_bias:
            routing = self._random.routing(rows)
            gate, up = self._random.normal(2, *routing.experts.shape, config.expert_width)
            gate_up_biases = self._random.normal(EXPERTS, 2, config.expert_width)
            down_biases = self._random.normal(EXPERTS, config.hidden_size)
            yield _float_check("experts.add_gate_up_biases", (gate, up, routing, gate_up_biases))
            yield _float_check("experts.add_down_biases", (x, routing, down_biases))
        if self._recipe.refines_whole_experts:
            # Just above the mean score, a threshold leaves some experts on each side.
            thresholds = torch.full((rows,), 1.01 / config.top_k)
            for gating in gatings:
                operands = (x, gating, thresholds)
                yield KernelCheck(name="arbitrate", tolerance=FLOAT_TOLERANCE, run=_arbitrate, operands=operands)

    def block_operations(self, row_counts: tuple[int, ...]) -> Iterator[KernelCheck]:
        """Checks the operations that each kind of block and the residual streams declare as their own."""
        uses = [use for block in self._blocks for use in block.kernel_uses()]
        uses += self._config.residual.kernel_uses(self._config.hidden_size)
        for use in uses:
            if use.state:
                yield self._with_state(use)
            else:
                yield from (self._without_state(use, rows) for rows in row_counts)

    def _without_state(self, use: KernelUse, rows: int) -> KernelCheck:
        """Checks an operation on rows from anywhere in a long context."""

        def run(device: Device, batch: Batch, *inputs: Tensor) -> Any:
            return use.call(device, batch, None, *inputs)

        batch = empty_batch(rows, sequences=1, pages=1, layers=1, urgent=False)
        batch.positions[:] = self._random.indices(rows, below=_LONG_CONTEXT_TOKENS)
        inputs = [self._random.normal(rows, *shape) for shape in use.row_shapes]
        return KernelCheck(name=use.name, tolerance=FLOAT_TOLERANCE, run=run, operands=(batch, *inputs))

    def _with_state(self, use: KernelUse) -> KernelCheck:
        """Checks an operation on a page of prompt, and then on a token that goes on from the prompt's state.

        The prompt's page also stands for the pages before it, so that the token's context is long enough to be split.
        The token directly follows the prompt, because a device may place the rows of a window by their positions.
        """
        state_spec = use.state
        assert state_spec is not None

        def run(device: Device, prompt: Batch, token: Batch, *inputs: Tensor) -> tuple[Tensor, Tensor]:
            allocate = partial(self._allocate, device)
            state = list(map(allocate, state_spec)) if isinstance(state_spec, list) else allocate(state_spec)
            from_prompt = use.call(device, prompt, state, *(x[:-1] for x in inputs))
            from_token = use.call(device, token, state, *(x[-1:] for x in inputs))
            return from_prompt, from_token

        # The prompt writes to page 1 and slot 1, and the token to page 0 and slot 0.
        prompt = empty_batch(PAGE_TOKENS, sequences=1, pages=_REPEATED_PAGES, layers=1, urgent=False)
        prompt.positions[:] = (_REPEATED_PAGES - 1) * PAGE_TOKENS + torch.arange(PAGE_TOKENS)
        prompt.page_tables[0] = 1
        prompt.write_slots[0] = 1
        prompt = replace(prompt, chunks=(Chunk(0, slice(0, PAGE_TOKENS), start=int(prompt.positions[0])),))
        token = empty_batch(1, sequences=1, pages=_REPEATED_PAGES + 1, layers=1, urgent=True)
        token.positions[0] = _REPEATED_PAGES * PAGE_TOKENS
        token.page_tables[0, :_REPEATED_PAGES] = 1
        token.read_slots[0] = 1
        token.write_slots[0] = 0
        inputs = [self._random.normal(PAGE_TOKENS + 1, *shape) for shape in use.row_shapes]
        return KernelCheck(name=use.name, tolerance=ROUNDED_TOLERANCE, run=run, operands=(prompt, token, *inputs))

    def _allocate(self, device: Device, spec: StateSpec) -> Any:
        """Allocates two pages or slots. Entries are cleared, as groups may end elsewhere in each repeat of a page."""
        state = StateCapacity(pages=2, kv_bits=self._kv_bits, slots=2).allocate(device.dense, spec)
        if isinstance(spec, Entries):
            state.values.zero_()
        return state

    def _weights(self, *shape: int) -> Tensor:
        """Returns vectors [*shape, hidden] whose products with a random row have a variance near 1."""
        hidden = self._config.hidden_size
        scale: float = hidden**0.5
        return self._random.normal(*shape, hidden) / scale

    def _gating(self, router: Router, rows: int) -> Gating:
        """Returns random weights for one of the model's routers, and any preset experts for a step of `rows`."""
        count = self._config.num_experts
        bias = self._random.normal(count) / 8
        if not router.selection_bias and not router.logit_bias:
            bias.zero_()
        gating = Gating(matrix=self._weights(count), bias=bias, router=router)
        if not router.preset:
            return gating
        return gating._replace(preset_experts=self._random.indices(rows * router.top_k, below=count).view(rows, -1))


def _distinct_products(spec: ModelSpec) -> list[_Product]:
    """Lists each type and length of row in the model's dense matrices once, and then one mixed matrix if it has any.

    One is enough, because the parts of a mixed matrix use the kernels of their own types.
    """
    formats = spec.dense_formats()
    matrices: list[tuple[MatrixParts, bool]] = [(parts, False) for parts in formats.head.values()]
    for layer, layer_formats in zip(spec.config.decoder_layers, formats.layers, strict=True):
        by_head = {name for block in layer.blocks for name in block.matrix_heads()}
        matrices += [(parts, name in by_head) for name, parts in layer_formats.items()]

    single = [_Product((part.kind,), part.columns, by_head) for parts, by_head in matrices for part in parts]
    mixed = [_Product(tuple(part.kind for part in parts), parts[0].columns) for parts, _ in matrices if len(parts) > 1]
    return [*dict.fromkeys(single), *mixed[:1]]


def _float_check(operation: str, operands: tuple[Any, ...]) -> KernelCheck:
    """Checks a single operation, which is named by its path from the device, as in "dense.add"."""

    def run(device: Device, *uploaded: Any) -> Any:
        return attrgetter(operation)(device)(*uploaded)

    _, name = operation.split(".")
    return KernelCheck(name=name, tolerance=FLOAT_TOLERANCE, run=run, operands=operands)


def _linear(device: Device, x: Tensor, matrix: DenseMatrix) -> Tensor:
    """Multiplies as a layer does: a kernel that makes an input may also round it, and a product may be added to."""
    loaded = device.dense.load_matrix(matrix)
    out = device.dense.linear(x, loaded)
    return out if x.ndim == 3 else device.dense.add_linear(out, device.dense.activate(x, x, 1.0), loaded)


def _route_and_rotate(device: Device, x: Tensor, gating: Gating, signs: Tensor) -> tuple[Tensor, ...]:
    routing, rotated = device.experts.route_and_rotate(x, gating, signs)
    return *routing, rotated


def _arbitrate(device: Device, x: Tensor, gating: Gating, thresholds: Tensor) -> tuple[Tensor, ...]:
    """Calls `arbitrate`, and returns its result as the flat tuple of tensors that a check compares."""
    selection = device.experts.arbitrate(x, gating, thresholds)
    routing = selection.routing
    return routing.experts, routing.weights, selection.scores, selection.critical.weights, selection.rest.weights
