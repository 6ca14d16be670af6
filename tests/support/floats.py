"""Whole models in floats: by transformers, as the converter runs them, and split on the reference."""

import json
import re
from dataclasses import replace

import numpy as np
import torch

from rapidmoe.convert.observe import SourceDevice, SourcePass, SourceWeights, read_expert, whole_sequences
from rapidmoe.convert.pipeline import convert
from rapidmoe.kernels.reference.experts import FloatExperts
from rapidmoe.layers.common.decoder import StateCapacity, load_layer
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.biases import load_biases
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.moe.shape import GATE_UP_BIASES
from rapidmoe.protocols.steps import NO_SLOT
from rapidmoe.weights.source import open_source

from support.families import publisher_of

VISION = re.compile("visual|vision|mm_projector")  # The small models have only a token part of their vision tower.


def open_model(path):
    return SourceModel(open_source(path))


def convert_quietly(source, out, calibration, recipe="neuron", **options):
    convert(open_model(source), None, out, recipe, calibration, lambda *_: None, **options)
    return out


def neurons_of(model, layer):
    """[E, I, 3, H]"""
    experts = (read_expert(model, layer, expert) for expert in range(model.config.num_experts))
    return torch.stack([torch.stack([gate, up, down.T], 1) for gate, up, down in experts])


def transformers_model(folder):
    publisher = publisher_of(json.loads((folder / "config.json").read_text()))
    config = publisher.transformers_config(folder)
    model, loading = publisher.transformers_class(config).from_pretrained(
        folder, config=config, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not [name for name in loading["missing_keys"] if not VISION.search(name)]
    return model


def transformers_logits(folder, tokens):
    with torch.inference_mode():
        return transformers_model(folder)(torch.tensor([tokens])).logits[0]


def source_logits(path, tokens):
    """As the converter runs the source."""
    source = SourcePass(model := open_model(path), [tokens])
    for layer in range(model.config.num_layers):
        source.run(layer)
    return source.head()(source.values.hidden)


def split_in_floats(reference, model, layer):
    """Keeps a few neurons, rotates the rest, and cuts them into a base (their signs) and the exact residual."""
    neurons, biases, activation = neurons_of(model, layer), model.read_expert_biases(layer), model.config.activation
    signs = torch.randn(neurons.shape[-1]).sign()
    owners = torch.arange(len(neurons), dtype=torch.int32)
    kept = neurons[:, 0].clone()
    neurons[:, 0] = 0
    rotated = reference.experts.rotate(neurons, signs)
    base = rotated.sign() * rotated.abs().mean(-1, keepdim=True)
    scales = torch.ones(base.shape[:3])
    reference.cpu.add_layer(layer, [FloatExperts(rotated - base, scales)], activation=activation)
    return NeuronExperts(
        device=reference,
        layer=layer,
        base=FloatExperts(base, scales),
        stages=1,
        rough_gain=1.15,
        vector_gain=1.05,
        noise=0.0,
        signs=signs,
        kept_owners=owners,
        kept_vectors=kept,
        kept_biases=torch.from_numpy(biases[GATE_UP_BIASES][..., 0]) if biases else None,
        activation=activation,
        biases=load_biases(reference, biases),
    )


def reference_logits(folder, tokens, chunks, threshold=0.0):
    """Feeds `tokens` in chunks of the given sizes through KV pages in reverse order, and through two state slots."""
    model = open_model(folder)
    config, source, reference = model.config, SourcePass(model, [tokens]), SourceDevice()
    whole = whole_sequences([len(tokens)], 0)
    batches = [
        replace(
            whole_sequences([len(positions)], config.num_layers),
            positions=positions,
            page_tables=whole.page_tables.flip(1),
            read_slots=torch.tensor([step % 2 if step else NO_SLOT], dtype=torch.int32),
            write_slots=torch.tensor([(step + 1) % 2], dtype=torch.int32),
            thresholds=torch.full((config.num_layers, len(positions)), threshold),
        )
        for step, positions in enumerate(whole.positions.split(chunks))
    ]
    capacity = StateCapacity(pages=whole.page_tables.numel(), slots=2)
    values = [
        source.values.with_values(pieces) for pieces in zip(*source.values.map(lambda x: x.split(chunks)), strict=True)
    ]
    for index in range(config.num_layers):
        layer = load_layer(reference, config, index, SourceWeights.of(model, index), capacity)
        if index in config.moe_layers:
            layer = layer.with_experts(split_in_floats(reference, model, index))
        values = [layer(inputs, batch) for inputs, batch in zip(values, batches, strict=True)]
    return source.head()(torch.cat([each.hidden for each in values]))


def kl(reference, other):
    """Mean KL divergence between two sets of logits, in nats a token."""
    reference, other = (torch.from_numpy(np.asarray(x).copy()).log_softmax(-1) for x in (reference, other))
    return float((reference.exp() * (reference - other)).sum(-1).mean())
