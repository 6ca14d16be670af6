"""Every device operation on random operands, written so that any two devices can run it and be compared."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Device, Gating, Routing
from rapidmoe.layers.decoder import StateCapacity
from rapidmoe.layers.spec import KernelUse
from rapidmoe.moe.recipes import SplitRecipe
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights import synthetic
from rapidmoe.weights.files import StoredExperts

# The relative error allowed in a row. Products round their inputs to 8 bits, and attention to bf16.
FLOATS, ROUNDED = 1e-4, 0.03
# A whole expert rounds before each of its products, and its worst row can reach 0.04. A wrong answer is near 1.
ROUNDED_TWICE = 0.06
MOST_ROWS = 16
_EXPERTS, _TOP_K = 5, 3


class KernelCheck(NamedTuple):
    name: str
    tolerance: float
    run: Callable[..., Any]  # from the device and the operands to a tensor, or a tuple of them
    operands: tuple[Any, ...]

    def uploaded(self, device: Device) -> list[Any]:
        def upload(operand: Any) -> Any:
            match operand:
                case Tensor():
                    return device.upload(operand.clone())
                case Batch():
                    return operand.map(upload)
                case Routing() | Gating():
                    return type(operand)(*map(upload, operand))
            return operand

        return [upload(operand) for operand in self.operands]

    def results(self, device: Device) -> list[Tensor]:
        found = self.run(device, *self.uploaded(device))
        return [device.download(each) for each in (found if isinstance(found, tuple) else (found,))]


def worst_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Of any row, relative to that row. Infinite if there is a NaN, or if an integer differs."""
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape or not (theirs.is_floating_point() or torch.equal(ours, theirs)):
            return torch.inf
        ours, theirs = (each.reshape(len(each), -1).double() for each in (ours, theirs))
        relative = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)
        errors.append(float(relative.nan_to_num(torch.inf).max()))
    return max(errors)


class KernelChecks:
    """At a model's own sizes wherever they choose a kernel, but with few and narrow experts."""

    def __init__(self, spec: ModelSpec, kv_bits: KvBits = 16, width: int = 80) -> None:
        self._config = spec.config
        self._recipe = spec.recipe
        self._blocks = list(dict.fromkeys(block for layer in spec.config.decoder_layers for block in layer.blocks))
        self._kv_bits, self._random = kv_bits, np.random.default_rng(0)
        self.mailbox_shape = MailboxShape(MOST_ROWS, _TOP_K, width, min(self._config.hidden, 1024))
        shape = _EXPERTS, width, self.mailbox_shape.hidden
        self._all: Sequence[StoredExperts]  # one of each format that the device will read
        if not self._recipe.has_residuals:
            self._all = [synthetic.block_experts(self._random, shape, each) for each in dict.fromkeys(spec.kinds)]
        else:
            assert isinstance(self._recipe, SplitRecipe)
            self._all = split_experts(self._random, shape, self._recipe.name)
        self.bases, self.residuals = self._all[0], self._all[1] if self._recipe.has_residuals else None
        self._loaded: dict[tuple[Device, int], Any] = {}

    def __iter__(self) -> Iterator[KernelCheck]:
        for rows in (1, 2, 3, 8, 11):
            yield from self._products(rows)
        for rows in (2, 11):
            yield from self._rows(rows)
            yield from self._experts(rows)
            yield self.hand_off(rows)
        yield self._misses(3)
        for block in self._blocks:
            for use in block.kernel_uses():
                if use.state:
                    yield self._with_state(use)
                else:
                    yield from (self._without_state(use, rows) for rows in (2, 11))

    def hand_off(self, rows: int) -> KernelCheck:
        """The CPU's side holds `bases` and `residuals` as layer 0."""
        if not self.residuals:
            return self._misses(rows)
        shape, by_neuron = self.mailbox_shape, self._recipe.refines_neurons

        def run(
            device: Device, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, scores: Tensor, batch: Batch
        ) -> Any:
            base, activations = self._base_on(device), device.dense.activate(gate, up, 1.1)
            refinement = device.cpu.submit_refinement(0, x, routing, gate, up, scores, batch.thresholds[0], batch)
            begun = device.experts.begin_down(activations, routing, base, refinement) if by_neuron else None
            return (
                refinement.join(activations),
                device.experts.base_down(activations, routing, base, begun),
                batch.refined,
            )

        batch = empty_batch(rows, 1, 1, 1, urgent=True)
        batch.thresholds[0] = self._normal(rows) / 2
        gate, up = self._normal(2, rows, _TOP_K, shape.width)
        scores = self._normal(rows, _TOP_K, shape.width if by_neuron else 1)
        operands = self._normal(rows, shape.hidden), self._routing(rows), gate, up, scores, batch
        return KernelCheck("select, join and base_down", ROUNDED, run, operands)

    def _products(self, rows: int) -> Iterator[KernelCheck]:
        def run(device: Device, x: Tensor, blocks: Any) -> Tensor:
            return device.dense.linear(x, device.dense.load_matrix(blocks))

        hidden = self._config.hidden
        yield KernelCheck(
            "linear", ROUNDED, run, (self._normal(rows, hidden), synthetic.matrix(self._random, 75, hidden))
        )
        for block in self._blocks:
            for name in block.matrix_heads():
                columns = block.tensors(hidden)[name].shape[1]
                matrix = synthetic.matrix(self._random, 2 * 48, columns)
                yield KernelCheck("linear by head", ROUNDED, run, (self._normal(rows, 2, columns), matrix))

    def _rows(self, rows: int) -> Iterator[KernelCheck]:
        config = self._config
        (x, y), vector = self._normal(2, rows, config.hidden), self._normal(config.hidden) / config.hidden**0.5
        bias = self._normal(config.experts) / 8 * config.moe.router.sigmoid
        gating = Gating(self._normal(config.experts, config.hidden) / config.hidden**0.5, bias, config.moe.router)
        owners = torch.from_numpy(self._random.integers(_EXPERTS, size=16, dtype=np.int32))
        cases: dict[str, tuple[Any, ...]] = {
            "rms_norm": (x, vector, 1e-6),
            "add": (x, y, 0.3),
            "gate": (y, x, vector),
            "activate": (x, y, 1.1, config.expert_shape.activation),
            "rotate": (x, vector.sign(), rows > 2),
            "route": (x, gating),
            "kept_neurons": (
                x,
                self._routing(rows),
                owners,
                self._normal(16, 3, config.hidden) / config.hidden**0.5,
                config.expert_shape.activation,
            ),
        }
        for name, operands in cases.items():
            yield KernelCheck(name, FLOATS, partial(_call, name), operands)
        if self._recipe.refines_whole_experts:
            yield KernelCheck("arbitrate", FLOATS, _verdict, (x, gating, torch.full((rows,), 1.01 / config.top_k)))

    def _misses(self, rows: int) -> KernelCheck:
        """A row refines all or nothing, as the CPU's rounding may move a score across any other threshold."""

        def run(device: Device, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, batch: Batch) -> Any:
            noted = Routing(*map(torch.empty_like, routing))
            misses = device.cpu.submit_misses(0, x, routing, table, limits, noted, batch)
            return misses.join(), batch.refined, *noted, *device.experts.look_up(routing, table)

        limits = torch.tensor([0, torch.inf, 0]).repeat(rows)[:rows]
        limits = (self._normal(rows, _TOP_K) > 0).float() if self._recipe.refines_whole_experts else limits
        x, table = self._normal(rows, self.mailbox_shape.hidden), torch.tensor([-1, 7, -1, -1, 0], dtype=torch.int32)
        operands = x, self._routing(rows), table, limits, empty_batch(rows, 1, 1, 1, urgent=True)
        return KernelCheck("send_misses and join_misses", ROUNDED_TWICE, run, operands)

    def _experts(self, rows: int) -> Iterator[KernelCheck]:
        def products(device: Device, x: Tensor, activations: Tensor, routing: Routing, which: int) -> Any:
            base = self._base_on(device, which)
            return *device.experts.base_gate_up(x, routing, base), device.experts.base_down(activations, routing, base)

        def score(device: Device, gate: Tensor, up: Tensor, routing: Routing) -> Any:
            return device.experts.score_neurons(
                gate, up, routing, self._base_on(device), 1e4, 1.1, self._config.expert_shape.activation
            )

        shape, routing = self.mailbox_shape, self._routing(rows)
        routing.weights[0, 1] = 0
        operands = self._normal(rows, shape.hidden), self._normal(rows, _TOP_K, shape.width), routing
        for which in range(len(self._all)):
            yield KernelCheck("base_gate_up and base_down", ROUNDED, products, (*operands, which))
        if self._recipe.refines_neurons:
            yield KernelCheck("score_neurons", FLOATS, score, (*self._normal(2, rows, _TOP_K, shape.width), routing))

    def _without_state(self, use: KernelUse, rows: int) -> KernelCheck:
        """Checks one of a layer's own operations on rows from anywhere in a long context."""

        def run(device: Device, batch: Batch, *inputs: Tensor) -> Any:
            return use.call(device, batch, None, *inputs)

        batch = empty_batch(rows, sequences=1, pages=1, layers=1, urgent=False)
        batch.positions[:] = torch.from_numpy(self._random.integers(1 << 17, size=rows, dtype=np.int32))
        return KernelCheck(use.name, FLOATS, run, (batch, *(self._normal(rows, *shape) for shape in use.row_shapes)))

    def _with_state(self, use: KernelUse) -> KernelCheck:
        """Checks one of a layer's own operations on a page of prompt, and then on a token that goes on from its state.

        That token's page table repeats the page five times, so that its context is long enough to be split.
        """
        spec = use.state
        assert spec is not None

        def run(device: Device, prompt: Batch, token: Batch, *inputs: Tensor) -> Any:
            state = StateCapacity(pages=2, kv_bits=self._kv_bits, slots=2).allocate(device.dense, spec)
            from_prompt = use.call(device, prompt, state, *(x[:-1] for x in inputs))
            return from_prompt, use.call(device, token, state, *(x[-1:] for x in inputs))

        prompt = empty_batch(PAGE_TOKENS, sequences=1, pages=1, layers=1, urgent=False)
        prompt.positions[:] = torch.arange(PAGE_TOKENS)
        prompt.page_tables[0] = 1
        prompt.write_slots[0] = 1
        token = empty_batch(1, sequences=1, pages=6, layers=1, urgent=True)
        token.positions[0] = 5 * PAGE_TOKENS
        token.page_tables[0, :5] = 1
        token.read_slots[0] = 1
        token.write_slots[0] = 0
        inputs = [self._normal(PAGE_TOKENS + 1, *shape) for shape in use.row_shapes]
        return KernelCheck(use.name, ROUNDED, run, (prompt, token, *inputs))

    def _base_on(self, device: Device, which: int = 0) -> Any:
        if (device, which) not in self._loaded:
            self._loaded[device, which] = device.experts.load_base(self._all[which])
        return self._loaded[device, which]

    def _normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32))

    def _routing(self, rows: int) -> Routing:
        logits, experts = self._normal(rows, _EXPERTS).topk(_TOP_K)
        return Routing(experts.int(), logits.softmax(-1))


def _call(name: str, device: Device, *operands: Any) -> Any:
    operations = device.dense if hasattr(device.dense, name) else device.experts
    return getattr(operations, name)(*operands)


def _verdict(device: Device, x: Tensor, gating: Gating, thresholds: Tensor) -> tuple[Tensor, ...]:
    routing, shares, critical, rest = device.experts.arbitrate(x, gating, thresholds)
    return *routing, shares, critical.weights, rest.weights
