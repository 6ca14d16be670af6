"""Builds the checks of the routed experts' kernels, and of the hand-off to the CPU."""

from collections.abc import Iterator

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
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import BLOCK_WEIGHTS

_MAX_ROWS = 16
_MAX_COLUMNS = 1024  # Whole blocks beyond this many columns of an expert's matrix are read by the same kernel.
_WIDTH = 80
_GAIN = 1.1
_NOISE = 1e4
_SLOT_TABLE = (-1, 7, -1, -1, 0)  # This has an entry for each expert. Those with -1 are not on the device.


class ExpertChecks:
    """Builds checks on a few narrow, random experts, in the formats that a model's own experts have.

    Attributes:
        mailbox_shape: The shape of the mailbox that the hand-off checks need.
        bases: The experts that the device holds. The CPU's side of a hand-off must hold them too, as layer 0.
        residuals: The stages of that layer's residuals, which are all that the recipe can have.
    """

    def __init__(self, spec: ModelSpec, random: RandomOperands) -> None:
        self._recipe = spec.recipe
        self._activation = spec.config.activation
        self._random = random
        self._hidden = _shortened(spec.config.hidden_size)
        self.mailbox_shape = MailboxShape(rows=_MAX_ROWS, top_k=TOP_K, width=_WIDTH, hidden=self._hidden)
        self._loaded: dict[Device, Base] = {}

        shape = EXPERTS, _WIDTH, self._hidden
        self.bases: StoredExperts
        self.residuals: list[StoredExperts] = []
        if isinstance(self._recipe, SplitRecipe):
            self.bases, self.residuals = split_experts(random.generator, shape, self._recipe.name)
            stages = {f"stage {number} of the residuals": each for number, each in enumerate(self.residuals, start=1)}
            self._gate_up_samples = {"the bases": self.bases} | stages
            self._down_samples = self._gate_up_samples
        else:
            self.bases = synthetic.block_experts(random.generator, shape, spec.kinds[0])
            # A kernel reads one type, so each is checked once, whatever the mixes in which the layers have it.
            gate_up_kinds = [kind for gate, up, _ in spec.kinds for kind in (gate, up)]
            down_kinds = [down for _, _, down in spec.kinds]
            down_columns = _shortened(spec.config.expert_width)
            self._gate_up_samples = self._in_each_kind(gate_up_kinds, shape)
            self._down_samples = self._in_each_kind(down_kinds, (EXPERTS, down_columns, _WIDTH))

    def kernels(self, rows: int) -> Iterator[KernelCheck]:
        """Checks the products in each format, and the vectors' scores if the recipe has them."""

        def gate_up(device: Device, x: Tensor, routing: Routing, experts: StoredExperts) -> tuple[Tensor, Tensor]:
            return device.experts.base_gate_up(x, routing, device.experts.load_base(experts))

        def down(device: Device, activations: Tensor, routing: Routing, experts: StoredExperts) -> Tensor:
            return device.experts.base_down(activations, routing, device.experts.load_base(experts))

        def score(device: Device, gate: Tensor, up: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
            return device.experts.score_vectors(
                gate, up, routing, self._base_on(device), noise=_NOISE, gain=_GAIN, activation=self._activation
            )

        routing = self._random.routing(rows)
        routing.weights[0, 1] = 0  # An expert of weight 0 must give zeros.
        x = self._random.normal(rows, self._hidden)
        for name, experts in self._gate_up_samples.items():
            yield KernelCheck(
                name=f"base_gate_up with {name}",
                tolerance=ROUNDED_TOLERANCE,
                run=gate_up,
                operands=(x, routing, experts),
            )
        for name, experts in self._down_samples.items():
            activations = self._random.normal(rows, TOP_K, experts.format.width)
            yield KernelCheck(
                name=f"base_down with {name}",
                tolerance=ROUNDED_TOLERANCE,
                run=down,
                operands=(activations, routing, experts),
            )
        if self._recipe.refines_neurons:
            gate, up = self._random.normal(2, rows, TOP_K, _WIDTH)
            yield KernelCheck(name="score_vectors", tolerance=FLOAT_TOLERANCE, run=score, operands=(gate, up, routing))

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
            device: Device,
            x: Tensor,
            routing: Routing,
            gate: Tensor,
            up: Tensor,
            scores: Tensor,
            signs: Tensor,
            batch: Batch,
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
                stages=len(self.residuals),
                vector_gain=_GAIN,
            )
            if not by_neuron:
                return refinement.join(activations), device.experts.base_down(activations, routing, base), batch.refined
            begun = device.experts.begin_down(activations, routing, base, refinement)
            from_cpu = refinement.join(activations)
            out = device.experts.finish_down(
                activations, routing, base, begun, from_cpu=from_cpu, signs=signs, onto=from_cpu
            )
            return from_cpu, out, batch.refined

        batch = empty_batch(rows, sequences=1, pages=1, layers=1, urgent=True)
        batch.thresholds[0] = self._random.normal(rows).abs() / 2
        gate, up = self._random.normal(2, rows, TOP_K, _WIDTH)
        scores = self._random.normal(rows, TOP_K, 3, _WIDTH) if by_neuron else self._random.normal(rows, TOP_K)
        x = self._random.normal(rows, self._hidden)
        routing = self._random.routing(rows)
        return KernelCheck(
            name="submit_refinement and base_down",
            tolerance=ROUNDED_TOLERANCE,
            run=run,
            operands=(x, routing, gate, up, scores, x[0].sign(), batch),
        )

    def _in_each_kind(self, kinds: list[Kind], shape: synthetic.Shape) -> dict[str, StoredExperts]:
        """Returns experts that are wholly of one type, for each distinct type, under its name."""
        generator = self._random.generator
        return {kind.name: synthetic.block_experts(generator, shape, (kind, kind, kind)) for kind in sorted(set(kinds))}

    def _base_on(self, device: Device) -> Base:
        """Loads the bases onto a device only once, so that the recording of a graph finds them already there."""
        if device not in self._loaded:
            self._loaded[device] = device.experts.load_base(self.bases)
        return self._loaded[device]


def _shortened(columns: int) -> int:
    """Returns a length of row that is quick to check. It keeps any last, partial block, which other code reads."""
    return min(columns, _MAX_COLUMNS + columns % BLOCK_WEIGHTS)
