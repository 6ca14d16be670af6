"""Holds a device's clamped activations to plain torch formulas. The `cpu` and `cuda` tests share these checks."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import silu

from rapidmoe.gpu_worker.selftest.check import KernelCheck
from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.moe.recipes import RECIPES
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K
from rapidmoe.weights.files import Part

from support.kernels import EXPERTS, HIDDEN, TOP_K, batch_with, error, random_gating, random_routing

WIDTH, ROWS, LIMIT, NOISE, GAIN = 64, 3, 0.5, 1e4, 1.15
CLAMPED = Activation(limit=LIMIT)
MAILBOX = MailboxShape(ROWS, TOP_K, WIDTH, HIDDEN)
_FLOATS = ReferenceDevice().experts


def clamped_swiglu(gate, up):
    return silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)


def experts_of(recipe):
    """Returns a layer's bases and residuals."""
    random, shape = np.random.default_rng(0), (EXPERTS, WIDTH, HIDDEN)
    if recipe == "exact":
        return synthetic.block_experts(random, shape, (Q4_K, Q4_K, Q4_K)), None
    return split_experts(random, shape, recipe)


def _results(device, run, *operands):
    return KernelCheck("", 0, run, operands).results(device)


def check_kernels(device):
    def run(device, gate, up, routing, x, owners, vectors):
        base = device.experts.load_base(bases)
        return (
            device.dense.activate(gate, up, GAIN, CLAMPED),
            *device.experts.score_neurons(gate, up, routing, base, NOISE, GAIN, CLAMPED),
            device.experts.kept_neurons(x, routing, owners, vectors, CLAMPED),
        )

    bases, _ = experts_of("neuron")
    (gate, up), routing, x = 2 * torch.randn(2, ROWS, TOP_K, WIDTH), random_routing(ROWS), torch.randn(ROWS, HIDDEN)
    owners, vectors = torch.arange(16, dtype=torch.int32) % EXPERTS, torch.randn(16, 3, HIDDEN) / 10
    activated, rough, scores, kept = _results(device, run, gate, up, routing, x, owners, vectors)

    assert error(activated, GAIN * clamped_swiglu(gate, up)) < 1e-5
    assert error(rough, GAIN * clamped_swiglu(gate, up)) < 1e-5
    a, b = gate.clamp(max=LIMIT), up.clamp(-LIMIT, LIMIT)
    sg, su, sd = _FLOATS.load_base(bases).scales[routing.experts].unbind(-1)
    spread = ((a * b) ** 2 + NOISE * ((sg * b) ** 2 + (su * a) ** 2)).sqrt()
    assert error(scores, routing.weights[..., None] * sd * a.sigmoid() * spread) < 1e-5
    weights = ((routing.experts[..., None] == owners) * routing.weights[..., None]).sum(1)
    assert error(kept, (clamped_swiglu(x @ vectors[:, 0].T, x @ vectors[:, 1].T) * weights) @ vectors[:, 2]) < 1e-4


def check_nan_survives(device):
    gate, up = torch.ones(2, ROWS, WIDTH)
    gate[0], up[1] = torch.nan, torch.nan
    (out,) = _results(device, lambda d, *operands: d.dense.activate(*operands, 1.0, CLAMPED), gate, up)
    assert out.isnan().all(1).tolist() == [True, True, False]


class _Partial:
    """Implements a `Residency` in which the odd experts are misses."""

    def __init__(self, device):
        self._device = device
        self._table = device.upload(torch.tensor([0, -1, 2, -1, 4], dtype=torch.int32))

    def submit_misses(self, x, inputs, routing, limits, batch):
        noted = Routing(*map(torch.empty_like, routing))
        return self._device.cpu.submit_misses(0, inputs, routing, self._table, limits, noted, batch)

    def look_up(self, routing):
        return self._device.experts.look_up(routing, self._table)


def scoring_of(recipe):
    return {"noise": NOISE, "gain": GAIN} if recipe == "neuron" else {}


def check_layer(device, recipe):
    """The device's CPU side must hold `experts_of(recipe)` as layer 0, with `CLAMPED` and `scoring_of(recipe)`.

    Row 0 is left at its bases and the others are refined fully. Each way is checked with and without misses.
    """
    bases, residuals = experts_of(recipe)
    signs, kept = torch.randn(HIDDEN).sign(), torch.randn(1, 3, HIDDEN) / 20
    arrays = {"signs": signs, "kept_owners": torch.zeros(1, dtype=torch.int32), "kept_vectors": kept}
    arrays |= {"noise": torch.tensor([NOISE]), "rough_gain": torch.tensor([GAIN])}
    part = Part({}, {f"experts.{name}": array.numpy() for name, array in arrays.items()}, {"base": bases})
    shape = ExpertShape(count=EXPERTS, width=WIDTH, hidden=HIDDEN, top_k=TOP_K, activation=CLAMPED)
    x, gating = 2 * torch.randn(ROWS, HIDDEN), random_gating()

    def run(device, x, gating, batch):
        layer = RECIPES[recipe].load_experts(device, part, shape=shape, layer=0)
        return layer(x, gating, batch), replace(layer, residency=_Partial(device))(x, gating, batch)

    def formula(activate):
        routing = _FLOATS.route(x, gating)
        vectors = _FLOATS.load_base(bases).vectors[routing.experts]
        if residuals:
            corrections = _FLOATS.load_base(residuals).vectors[routing.experts]
            if recipe == "paper":
                vectors[1:, :, :, 2] = 0  # The CPU's down replaces the base's.
            vectors[1:] += corrections[1:]
        inputs = _FLOATS.rotate(x, signs) if recipe == "neuron" else x
        gate, up = torch.einsum("th,tkivh->vtki", inputs, vectors[..., :2, :])
        out = torch.einsum("tki,tk,tkih->th", activate(gate, up), routing.weights, vectors[..., 2, :])
        if recipe != "neuron":
            return out
        out[0] *= GAIN
        weight = ((routing.experts == 0) * routing.weights).sum(1, keepdim=True)
        from_kept = weight * activate(x @ kept[:, 0].T, x @ kept[:, 1].T) @ kept[:, 2]
        return _FLOATS.rotate(out, signs, inverse=True) + from_kept

    expected = formula(clamped_swiglu)
    assert error(formula(lambda gate, up: silu(gate) * up), expected) > 0.5
    for found in _results(device, run, x, gating, batch_with([torch.inf, 0.0, 0.0])):
        assert error(found, expected) < 0.04
