"""What a CPU worker does with bases: misses, slices and staging."""

import numpy as np
import pytest
import torch

from rapidmoe.cpu_worker.store import ExpertStore
from rapidmoe.kernels.activation import SWIGLU
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.moe.exact import ExactExperts
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.moe.paper import PaperExperts
from rapidmoe.moe.recipes import Scoring
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.shm.mailbox import MailboxShape, private_mailbox
from rapidmoe.weights import synthetic
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import expert_bytes, laid_out
from rapidmoe.weights.quant_types import QUANT_TYPES

from support.kernels import EXPERTS, HIDDEN, TOP_K, batch_with, error, make_host, random_gating, random_routing

WIDTH, NOISE, GAIN = 587, 1e4, 1.15
SHAPE = EXPERTS, WIDTH, HIDDEN
EXPERTS_OF = {
    **{recipe: split_experts(np.random.default_rng(0), SHAPE, recipe) for recipe in ("neuron", "paper")},
    "exact": (synthetic.block_experts(np.random.default_rng(0), SHAPE, (Kind.Q5_K, Kind.Q8_0, Kind.Q6_K)), []),
}
SLICES = {"whole": [range(WIDTH)], "three slices": [range(256), range(256, 512), range(512, WIDTH)]}
each_recipe = pytest.mark.parametrize("recipe", EXPERTS_OF)
each_slicing = pytest.mark.parametrize("slices", SLICES.values(), ids=SLICES)


class Office(CpuDevice):
    """A device whose CPU workers answer as soon as it submits."""

    def __init__(self, recipe, slices, threads=2, bases=None):
        """`bases` replaces the recipe's own."""
        own_bases, residuals = EXPERTS_OF[recipe]
        bases, host = bases or own_bases, make_host(threads)
        size = 3 * max(expert_bytes(each.format) for each in (bases, *residuals))
        self.mailbox = private_mailbox(
            MailboxShape(40, TOP_K, bases.format.width, bases.format.hidden, len(slices), size)
        )
        self.refiners = []
        for index, neurons in enumerate(slices):
            store = ExpertStore(host, SWIGLU, index, neurons)
            store.add_layer(0, residuals, bases, Scoring(NOISE, GAIN) if recipe == "neuron" else None)
            store.refiner.add_mailbox(self.mailbox)
            self.refiners.append(store.refiner)
        super().__init__(host, self.mailbox)
        self.cpu = AnsweredAtOnce(self.cpu, self.answer)

    def answer(self):
        for refiner in self.refiners:
            refiner.serve(idle_s=0)


class AnsweredAtOnce:
    """A channel that calls `answer` after each request."""

    def __init__(self, channel, answer):
        self._channel, self._answer = channel, answer

    def __getattr__(self, name):
        def submit(*args, **keywords):
            pending = getattr(self._channel, name)(*args, **keywords)
            self._answer()
            return pending

        return submit


class Lacking:
    def __init__(self, device, table):
        self.device, self.table = device, torch.tensor(table, dtype=torch.int32)

    def submit_misses(self, x, inputs, routing, limits, batch):
        noted = Routing(*map(torch.empty_like, routing))
        return self.device.cpu.submit_misses(0, inputs, routing, self.table, limits, noted, batch)

    def look_up(self, routing):
        return self.device.experts.look_up(routing, self.table)


def layer_of(device, recipe, table):
    stored = EXPERTS_OF[recipe][0]
    base, residency = device.experts.new_base(stored.format, EXPERTS), Lacking(device, table)
    for expert, slot in enumerate(table):
        if slot >= 0:
            device.experts.fill_base(base, slot, stored.planes(expert))
    common = {"device": device, "layer": 0, "base": base, "residency": residency}
    if recipe != "neuron":
        return (PaperExperts if recipe == "paper" else ExactExperts)(**common)
    kept = {"kept_owners": torch.zeros(1, dtype=torch.int32), "kept_vectors": torch.zeros(1, 3, HIDDEN)}
    return NeuronExperts(
        stages=2, rough_gain=GAIN, vector_gain=GAIN ** (1 / 3), noise=NOISE, signs=torch.ones(HIDDEN), **kept, **common
    )


def thresholds_for(recipe, rows):
    return torch.tensor([0, torch.inf, 3e-4 if recipe == "neuron" else 0.3]).repeat(rows)[-rows:]


@each_recipe
@each_slicing
@pytest.mark.parametrize("rows", [1, 39])
@pytest.mark.parametrize("table", [[-1] * 5, [-1, 3, -1, 0, 1]], ids=["all miss", "some hit"])
def test_a_miss_refines_the_very_vectors_that_a_hit_does_and_gives_its_output(isa, recipe, slices, rows, table):
    x, gating = torch.randn(rows, HIDDEN), random_gating()
    batches = [batch_with(thresholds_for(recipe, rows)) for _ in range(2)]
    expected = layer_of(Office(recipe, SLICES["whole"]), recipe, range(EXPERTS))(x, gating, batches[0])
    assert error(layer_of(Office(recipe, slices), recipe, table)(x, gating, batches[1]), expected) < 2e-5
    assert torch.equal(batches[0].refined, batches[1].refined)
    assert recipe == "exact" or 0 < batches[0].refined[-1] < TOP_K * WIDTH * NEURON_COST


@each_recipe
def test_misses_match_their_reference(reference, recipe):
    (bases, residuals), x, gating = EXPERTS_OF[recipe], torch.randn(9, HIDDEN), random_gating()
    held = list(map(reference.experts.load_base, residuals)), reference.experts.load_base(bases)
    reference.cpu.add_layer(0, *held, *((NOISE, GAIN) if recipe == "neuron" else ()))
    found, expected = (
        layer_of(device, recipe, [-1, 3, -1, 0, -1])(x, gating, batch_with(thresholds_for(recipe, 9)))
        for device in (Office(recipe, SLICES["whole"]), reference)
    )
    assert error(found, expected) < 0.04


@each_recipe
@each_slicing
def test_staged_weights_are_the_stored_ones_byte_for_byte(recipe, slices):
    office = Office(recipe, slices)
    bases, residuals = EXPERTS_OF[recipe]
    for stage, stored in enumerate([bases, *residuals]):
        tray = office.mailbox.staging[stage % 2]
        tray.ask_for_weights(0, [4, 0, 2], stage)
        office.answer()
        tray.await_answer(spin=False)
        for expert, *planes in zip([4, 0, 2], *laid_out(stored.format, tray.staged, 3), strict=True):
            assert [plane.tobytes() for plane in planes] == [plane.tobytes() for plane in stored.planes(expert)]


@pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
def test_experts_of_any_type_are_computed_and_staged_in_slices(reference, kind):
    block = QUANT_TYPES[kind].block_weights
    width, hidden = 3 * block, 256 if block == 256 else 3 * block
    bases = synthetic.block_experts(np.random.default_rng(0), (EXPERTS, width, hidden), (kind,) * 3)
    office = Office("exact", [range(block), range(block, width)], bases=bases)

    x, routing, batch = torch.randn(4, hidden), random_routing(4), batch_with([0.0] * 4)
    found = Lacking(office, [-1] * EXPERTS).submit_misses(None, x, routing, batch.thresholds[0], batch).join()
    floats = reference.experts.load_base(bases)
    activations = reference.dense.activate(*reference.experts.base_gate_up(x, routing, floats), gain=1.0)
    assert error(found, reference.experts.base_down(activations, routing, floats)) < 0.03

    tray = office.mailbox.staging[0]
    tray.ask_for_weights(0, [4, 1], 0)
    office.answer()
    tray.await_answer(spin=False)
    for expert, *planes in zip([4, 1], *laid_out(bases.format, tray.staged, 2), strict=True):
        assert [plane.tobytes() for plane in planes] == [plane.tobytes() for plane in bases.planes(expert)]


@pytest.mark.parametrize(
    ("recipe", "layer", "experts", "stage"),
    [
        ("neuron", 0, [0, 1, 2, 3], 1),
        ("exact", 0, [0] * 4, 0),
        ("neuron", 0, [5], 0),
        ("paper", 1, [0], 0),
        ("exact", 0, [0], 1),
        ("paper", 0, [0], 2),
        ("neuron", 0, [0], -1),
    ],
    ids=[
        "too many codes",
        "too many blocks",
        "no such expert",
        "no such layer",
        "no residuals",
        "one stage",
        "negative stage",
    ],
)
def test_a_request_for_weights_that_cannot_be_met_is_refused(recipe, layer, experts, stage):
    office = Office(recipe, SLICES["three slices"])
    office.mailbox.staging[0].ask_for_weights(layer, experts, stage)
    office.answer()
    with pytest.raises(RuntimeError, match="malformed"):
        office.mailbox.staging[0].await_answer(spin=False)


def test_a_miss_in_a_layer_whose_bases_are_not_held_is_refused():
    office, batch = Office("neuron", SLICES["whole"]), batch_with([0.0])
    office.refiners[0].add_layer(0, tuple(map(make_host().hold_experts, EXPERTS_OF["neuron"][1])))
    misses = Lacking(office, [-1] * 5).submit_misses(
        None, torch.ones(1, HIDDEN), random_routing(1), batch.thresholds[0], batch
    )
    with pytest.raises(RuntimeError, match="malformed"):
        misses.join()
