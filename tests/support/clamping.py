"""Holds experts that are not plain SwiGLU to torch formulas. The `cpu` and `cuda` tests share these checks."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from rapidmoe.gpu_worker.selftest.check import KernelCheck
from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.moe.recipes import RECIPES
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights import synthetic
from rapidmoe.weights.files import Part
from rapidmoe.weights.kinds import Kind

from support.kernels import EXPERTS, HIDDEN, TOP_K, batch_with, error, random_gating, random_routing

WIDTH, ROWS, LIMIT, NOISE, GAIN = 64, 3, 0.5, 1e4, 1.15
_FLOATS = ReferenceDevice().experts


@dataclass(frozen=True)
class Variant:
    """Describes a layer's experts. `kind` is their type under the `exact` recipe."""

    activation: Activation
    hidden: int
    kind: Kind
    biased: bool

    @property
    def mailbox(self):
        return MailboxShape(ROWS, TOP_K, WIDTH, self.hidden)

    def factors(self, gate, up):
        gate = gate.clamp(max=LIMIT)
        return gate, (self.activation.alpha * gate).sigmoid(), up.clamp(-LIMIT, LIMIT) + self.activation.up_offset

    def activate(self, gate, up):
        gate, sigmoid, up = self.factors(gate, up)
        return gate * sigmoid * up

    def experts(self, recipe):
        """Returns a layer's bases and residuals."""
        random, shape = np.random.default_rng(0), (EXPERTS, WIDTH, self.hidden)
        if recipe == "exact":
            return synthetic.block_experts(random, shape, (self.kind,) * 3), []
        return split_experts(random, shape, recipe)

    def biases(self, *shape):
        """Returns the same values for the same shape. They are zeros if the experts have no biases."""
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return values if self.biased else torch.zeros(shape)

    def add_layer(self, cpu_side, recipe, hold, as_array=torch.Tensor.numpy):
        """Gives a refiner or the reference's channel the experts as layer 0, each as `hold` loads it."""
        bases, residuals = self.experts(recipe)
        scoring = {"noise": NOISE, "gain": GAIN} if recipe == "neuron" else {}
        biases = as_array(self.biases(EXPERTS, 2, WIDTH)) if self.biased else None
        cpu_side.add_layer(
            0, tuple(map(hold, residuals)), hold(bases), activation=self.activation, biases=biases, **scoring
        )


VARIANTS = {
    "clamped": Variant(Activation(limit=LIMIT), hidden=HIDDEN, kind=Kind.Q4_K, biased=False),
    "gpt-oss": Variant(Activation(limit=LIMIT, alpha=1.702, up_offset=1), hidden=320, kind=Kind.MXFP4, biased=True),
}


def _results(device, run, *operands):
    return KernelCheck("", 0, run, operands).results(device)


def check_kernels(device, variant):
    def run(device, gate, up, routing, x, owners, vectors, biases):
        base = device.experts.load_base(bases)
        return (
            device.dense.activate(gate, up, GAIN, variant.activation),
            *device.experts.score_vectors(gate, up, routing, base, NOISE, GAIN, variant.activation),
            device.experts.kept_neurons(x, routing, owners, vectors, variant.activation, biases),
        )

    bases, _ = variant.experts("neuron")
    (gate, up), routing = 2 * torch.randn(2, ROWS, TOP_K, WIDTH), random_routing(ROWS)
    x, biases = torch.randn(ROWS, variant.hidden), variant.biases(16, 2)
    owners, vectors = torch.arange(16, dtype=torch.int32) % EXPERTS, torch.randn(16, 3, variant.hidden) / 10
    operands = gate, up, routing, x, owners, vectors, biases if variant.biased else None
    activated, rough, scores, kept = _results(device, run, *operands)

    assert error(activated, GAIN * variant.activate(gate, up)) < 1e-5
    assert error(rough, GAIN * variant.activate(gate, up)) < 1e-5
    a, sigmoid, b = variant.factors(gate, up)
    sg, su, sd = _FLOATS.load_base(bases).scales[routing.experts].unbind(-1)
    slope = 1 + (variant.activation.alpha * a * (1 - sigmoid)).relu()
    variances = [
        NOISE * (sg * b * slope) ** 2,
        NOISE * su**2 * (a**2 + 0.136 * NOISE * sg**2),
        (a * b) ** 2 + 0.136 * NOISE * ((sg * b) ** 2 + (su * a) ** 2),
    ]
    for found, variance in zip(scores.unbind(2), variances, strict=True):
        assert error(found, routing.weights[..., None] * sd * sigmoid * variance.sqrt()) < 1e-5
    weights = ((routing.experts[..., None] == owners) * routing.weights[..., None]).sum(1)
    kept_activations = variant.activate(x @ vectors[:, 0].T + biases[:, 0], x @ vectors[:, 1].T + biases[:, 1])
    assert error(kept, (kept_activations * weights) @ vectors[:, 2]) < 1e-4


def check_nan_survives(device, variant):
    gate, up = torch.ones(2, ROWS, WIDTH)
    gate[0], up[1] = torch.nan, torch.nan
    (out,) = _results(device, lambda d, *operands: d.dense.activate(*operands, 1.0, variant.activation), gate, up)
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


def check_layer(device, variant, recipe):
    """The device's CPU side must have been given to `variant.add_layer`.

    Row 0 is left at its bases and the others are refined fully. Each way is checked with and without misses.
    """
    hidden = variant.hidden
    bases, residuals = variant.experts(recipe)
    signs, kept = torch.randn(hidden).sign(), torch.randn(1, 3, hidden) / 20
    gate_up_biases, kept_biases = variant.biases(EXPERTS, 2, WIDTH), variant.biases(1, 2)
    down_biases = variant.biases(EXPERTS, hidden) / 10
    arrays = {"signs": signs, "kept_owners": torch.zeros(1, dtype=torch.int32), "kept_vectors": kept}
    arrays |= {"noise": torch.tensor([NOISE]), "rough_gain": torch.tensor([GAIN])}
    if variant.biased:
        arrays |= {"gate_up_biases": gate_up_biases, "down_biases": down_biases, "kept_biases": kept_biases}
    part = Part({}, {f"experts.{name}": array.numpy() for name, array in arrays.items()}, {"base": bases})
    shape = ExpertShape(
        count=EXPERTS, width=WIDTH, hidden=hidden, top_k=TOP_K, activation=variant.activation, biased=variant.biased
    )
    x, gating = 2 * torch.randn(ROWS, hidden), random_gating()
    gating = gating._replace(matrix=gating.matrix[:, :hidden].contiguous())

    def run(device, x, gating, batch):
        layer = RECIPES[recipe].load_experts(device, part, shape=shape, layer=0, stages=len(residuals))
        return layer(x, gating, batch), replace(layer, residency=_Partial(device))(x, gating, batch)

    def formula(activate):
        routing = _FLOATS.route(x, gating)
        vectors = _FLOATS.load_base(bases).vectors[routing.experts]
        for stage in residuals:
            corrections = _FLOATS.load_base(stage).vectors[routing.experts]
            if recipe == "paper":
                vectors[1:, :, :, 2] = 0  # The CPU's down replaces the base's.
            vectors[1:] += corrections[1:]
        inputs = _FLOATS.rotate(x, signs) if recipe == "neuron" else x
        projections = torch.einsum("th,tkivh->tkvi", inputs, vectors[..., :2, :]) + gate_up_biases[routing.experts]
        out = torch.einsum("tki,tk,tkih->th", activate(*projections.unbind(2)), routing.weights, vectors[..., 2, :])
        from_biases = torch.einsum("tk,tkh->th", routing.weights, down_biases[routing.experts])
        if recipe != "neuron":
            return out + from_biases
        out[0] *= GAIN
        weight = ((routing.experts == 0) * routing.weights).sum(1, keepdim=True)
        from_kept = weight * activate(*(x @ kept[0, :2].T + kept_biases).chunk(2, 1)) @ kept[:, 2]
        return _FLOATS.rotate(out, signs, inverse=True) + from_kept + from_biases

    expected = formula(variant.activate)
    assert error(formula(lambda gate, up: gate * gate.sigmoid() * up), expected) > 0.5
    for found in _results(device, run, x, gating, batch_with([torch.inf, 0.0, 0.0])):
        assert error(found, expected) < 0.04
