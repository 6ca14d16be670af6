"""Builds the checks of the routed experts' kernels, and of the hand-off to the CPU."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.gpu_worker.selftest.check import FLOAT_TOLERANCE, ROUNDED_TOLERANCE, WHOLE_EXPERT_TOLERANCE, KernelCheck
from rapidmoe.gpu_worker.selftest.operands import EXPERTS, TOP_K, RandomOperands
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Base, Device, Routing
from rapidmoe.moe.recipes import SplitRecipe
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights import synthetic
from rapidmoe.weights.files import StoredExperts

_MAX_ROWS = 16
_MAX_HIDDEN = 1024
_WIDTH = 80
_GAIN = 1.1
_NOISE = 1e4
_SLOT_TABLE = (-1, 7, -1, -1, 0)  # This has an entry for each expert. Those with -1 are not on the device.


class ExpertChecks:
    """Builds checks on a few narrow, random experts, in the formats that a model's own experts have.

    Attributes:
        mailbox_shape: The shape of the mailbox that the hand-off checks need.
        bases: The experts that the device holds. The CPU's side of a hand-off must hold them too, as layer 0.
        residuals: That layer's residuals, if the recipe has any.
    """

    def __init__(self, spec: ModelSpec, random: RandomOperands) -> None:
        self._recipe = spec.recipe
        self._activation = spec.config.activation
        self._random = random
        self._hidden = min(spec.config.hidden_size, _MAX_HIDDEN)
        self.mailbox_shape = MailboxShape(rows=_MAX_ROWS, top_k=TOP_K, width=_WIDTH, hidden=self._hidden)
        self._formats = self._experts_in_each_format(spec)
        self.bases = self._formats[0]
        self.residuals = self._formats[1] if self._recipe.has_residuals else None
        self._loaded: dict[tuple[Device, int], Base] = {}

    def kernels(self, rows: int) -> Iterator[KernelCheck]:
        """Checks the products in each format, and the neurons' scores if the recipe has them."""

        def products(
            device: Device, x: Tensor, activations: Tensor, routing: Routing, format_index: int
        ) -> tuple[Tensor, ...]:
            base = self._base_on(device, format_index)
            gate, up = device.experts.base_gate_up(x, routing, base)
            return gate, up, device.experts.base_down(activations, routing, base)

        def score(device: Device, gate: Tensor, up: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
            return device.experts.score_neurons(
                gate, up, routing, self._base_on(device), noise=_NOISE, gain=_GAIN, activation=self._activation
            )

        routing = self._random.routing(rows)
        routing.weights[0, 1] = 0  # An expert of weight 0 must give zeros.
        x = self._random.normal(rows, self._hidden)
        activations = self._random.normal(rows, TOP_K, _WIDTH)
        for format_index in range(len(self._formats)):
            yield KernelCheck(
                name="base_gate_up and base_down",
                tolerance=ROUNDED_TOLERANCE,
                run=products,
                operands=(x, activations, routing, format_index),
            )
        if self._recipe.refines_neurons:
            gate, up = self._random.normal(2, rows, TOP_K, _WIDTH)
            yield KernelCheck(name="score_neurons", tolerance=FLOAT_TOLERANCE, run=score, operands=(gate, up, routing))

    def hand_off(self, rows: int) -> KernelCheck:
        """Checks a request to the CPU: a refinement if the recipe has residuals, and otherwise missing experts.

        Its first operand is the layer's input, and its first result is the CPU's answer.
        """
        return self._refinement(rows) if self.residuals else self.misses(rows)

    def misses(self, rows: int) -> KernelCheck:
        """Checks that the CPU computes the experts that are not on the device, and that the rest find their slots."""

        def run(
            device: Device, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, batch: Batch
        ) -> tuple[Tensor, ...]:
            noted = Routing(experts=torch.empty_like(routing.experts), weights=torch.empty_like(routing.weights))
            misses = device.cpu.submit_misses(
                layer=0, x=x, routing=routing, table=table, limits=limits, noted=noted, batch=batch
            )
            answer = misses.join()
            slots = device.experts.look_up(routing, table)
            return answer, batch.refined, noted.experts, noted.weights, slots.experts, slots.weights

        if self._recipe.refines_whole_experts:
            limits = (self._random.normal(rows, TOP_K) > 0).float()
        else:
            # A row refines all or nothing, because the CPU's rounding may move a score across any other threshold.
            limits = torch.tensor([0, torch.inf, 0]).repeat(rows)[:rows]
        x = self._random.normal(rows, self._hidden)
        routing = self._random.routing(rows)
        table = torch.tensor(_SLOT_TABLE, dtype=torch.int32)
        batch = empty_batch(rows, sequences=1, pages=1, layers=1, urgent=True)
        return KernelCheck(
            name="submit_misses and look_up",
            tolerance=WHOLE_EXPERT_TOLERANCE,
            run=run,
            operands=(x, routing, table, limits, batch),
        )

    def _refinement(self, rows: int) -> KernelCheck:
        """Checks a refinement, and the down projection of the activations that it corrects."""
        by_neuron = self._recipe.refines_neurons

        def run(
            device: Device, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, scores: Tensor, batch: Batch
        ) -> tuple[Tensor, ...]:
            base = self._base_on(device)
            activations = device.dense.activate(gate, up, _GAIN)
            refinement = device.cpu.submit_refinement(
                layer=0,
                x=x,
                routing=routing,
                gate=gate,
                up=up,
                scores=scores,
                thresholds=batch.thresholds[0],
                batch=batch,
            )
            begun = device.experts.begin_down(activations, routing, base, refinement) if by_neuron else None
            from_residuals = refinement.join(activations)
            from_bases = device.experts.base_down(activations, routing, base, begun)
            return from_residuals, from_bases, batch.refined

        batch = empty_batch(rows, sequences=1, pages=1, layers=1, urgent=True)
        batch.thresholds[0] = self._random.normal(rows) / 2
        gate, up = self._random.normal(2, rows, TOP_K, _WIDTH)
        scores = self._random.normal(rows, TOP_K, _WIDTH if by_neuron else 1)
        x = self._random.normal(rows, self._hidden)
        routing = self._random.routing(rows)
        return KernelCheck(
            name="submit_refinement and base_down",
            tolerance=ROUNDED_TOLERANCE,
            run=run,
            operands=(x, routing, gate, up, scores, batch),
        )

    def _experts_in_each_format(self, spec: ModelSpec) -> Sequence[StoredExperts]:
        """Returns the recipe's bases and then its residuals, or else experts for each mix of quant types in use."""
        shape = EXPERTS, _WIDTH, self._hidden
        if self._recipe.has_residuals:
            assert isinstance(self._recipe, SplitRecipe)
            return split_experts(self._random.generator, shape, self._recipe.name)
        return [synthetic.block_experts(self._random.generator, shape, kinds) for kinds in dict.fromkeys(spec.kinds)]

    def _base_on(self, device: Device, format_index: int = 0) -> Base:
        """Loads experts onto a device only once, so that the recording of a graph finds them already there."""
        key = device, format_index
        if key not in self._loaded:
            self._loaded[key] = device.experts.load_base(self._formats[format_index])
        return self._loaded[key]
