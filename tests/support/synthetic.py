"""Bundles of random weights at any model's shapes, made in memory as they are asked for."""

import json
import tempfile
from pathlib import Path

import numpy as np

from rapidmoe.layers.common.spec import is_matrix
from rapidmoe.models.common.registry import recognize
from rapidmoe.moe.arbiter import SHARES, first_profile
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.store.layout import layer_file
from rapidmoe.store.model_store import DenseFormats, ModelSpec, ModelStore
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.files import Part
from rapidmoe.weights.kinds import Kind


def config_of(settings, **changes):
    """From a config.json's contents, with some of its keys changed."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(settings | changes))
        return recognize(Checkpoint(Path(folder))).config


def mixed_spec(config, qkv, experts):
    """A GGUF's spec, in which each layer's `qkv` has a part of each type given. Other dense matrices are Q8_0."""
    formats = DenseFormats.declared(config)
    for layer in formats.layers:
        (whole,) = layer["qkv"]
        layer["qkv"] = tuple(whole._replace(kind=kind, rows=whole.rows // len(qkv)) for kind in qkv)
    return ModelSpec(config, "exact", tuple(experts), formats)


class SyntheticBundle(ModelStore):
    """Every MoE layer has the same experts. With fewer `stored_experts` than the router has, it cannot be run."""

    def __init__(self, config, recipe, stored_experts=None, kinds=(Q4_K, Q4_K, Kind.Q6_K)):
        self.config, self.recipe = config, recipe
        shape = (stored_experts or config.num_experts, config.expert_width, config.hidden_size)
        if recipe == "exact":
            self.spec = ModelSpec(config, recipe, (kinds,) * len(config.moe_layers))
            self.base, self._residuals = synthetic.block_experts(np.random.default_rng(0), shape, kinds), []
        else:
            self.spec = ModelSpec.of_bundle(config, recipe)
            self.base, self._residuals = split_experts(np.random.default_rng(0), shape, recipe)

    def profile(self):
        scores = (1 - SHARES) * (1e-4 if self.recipe == "neuron" else 1)
        return first_profile([list(scores)] * len(self.config.moe_layers), self.config.top_k, equal_shares=False)

    def residuals(self, layer):
        return self._residuals[: self.spec.stages(layer)]

    def residual_formats(self, layer):
        return [stage.format for stage in self.residuals(layer)]

    def bases(self, layer):
        return self.part(layer_file(layer))

    def tables(self):
        return {}

    def extents(self, layer):
        return []

    def tokenizer(self):
        raise NotImplementedError

    def part(self, name):
        random = np.random.default_rng(list(name.encode()))
        config, layers = self.config, {layer_file(layer): layer for layer in range(self.config.num_layers)}
        slots = config.layer_tensors(layers[name]) if name in layers else config.head_tensors()
        routed = layers.get(name) in config.moe_layers
        if routed and self.recipe != "exact":
            slots |= {
                key: slot
                for key, slot in self.spec.recipe.device_tensors(config.expert_shape).items()
                if "experts." in key
            }
        if routed:
            slots |= config.expert_shape.bias_tensors()
        matrices = {
            key: synthetic.matrix(random, *slot.shape, slot.kind) for key, slot in slots.items() if is_matrix(slot)
        }
        arrays = {key: self._array(random, key, slot.shape) for key, slot in slots.items() if key not in matrices}
        return Part(matrices, arrays, {"base": self.base} if routed else {})

    def _array(self, random, name, shape):
        if name.endswith("owners"):
            return random.integers(self.config.num_experts, size=shape, dtype=np.int32)
        if name.endswith(("norm", "gain", "noise", "visits")):
            return np.ones(shape, np.float32)
        if name.endswith("decay_rate"):
            return -random.uniform(0.01, 1, shape).astype(np.float32)
        values = random.standard_normal(shape, np.float32)
        if name.endswith(("gate_up_biases", "kept_biases")):
            return values / 2
        return np.sign(values) if name.endswith("signs") else values / np.float32(self.config.hidden_size**0.5)
