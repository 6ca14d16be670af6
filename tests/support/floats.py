"""Whole models in floats: by transformers, as the converter runs them, and split on the reference."""

from dataclasses import replace

import numpy as np
import torch

from rapidmoe.convert.observe import SourcePass, StreamingDevice, read_expert, streamed_weights, whole_sequences
from rapidmoe.convert.pipeline import convert
from rapidmoe.kernels.reference.experts import FloatExperts
from rapidmoe.models.decoder import build_layer
from rapidmoe.models.source import SourceModel
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.store.layout import layer_slots
from rapidmoe.weights.source import open_source


def open_model(path):
    return SourceModel(open_source(path))


def convert_quietly(source, out, calibration, recipe="neuron"):
    convert(open_model(source), None, out, recipe, calibration, lambda *_: None)
    return out


def neurons_of(model, layer):
    """[E, I, 3, H]"""
    experts = (read_expert(model, layer, expert) for expert in range(model.config.experts))
    return torch.stack([torch.stack([gate, up, down.T], 1) for gate, up, down in experts])


def transformers_model(folder):
    from transformers import AutoModelForCausalLM  # It takes seconds to import, and most tests do without.

    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"]
    return model


def transformers_logits(folder, tokens):
    with torch.inference_mode():
        return transformers_model(folder)(torch.tensor([tokens])).logits[0]


def source_logits(path, tokens):
    """As the converter runs the source."""
    source = SourcePass(model := open_model(path), [tokens])
    for layer in range(model.config.layers):
        source.run(layer)
    return source.head()(source.hidden)


def split_in_floats(reference, layer, neurons):
    """Keeps a few neurons, rotates the rest, and cuts them into a base (their signs) and the exact residual."""
    signs = torch.randn(neurons.shape[-1]).sign()
    owners = torch.arange(len(neurons), dtype=torch.int32)
    kept = neurons[:, 0].clone()
    neurons[:, 0] = 0
    rotated = reference.experts.rotate(neurons, signs)
    base = rotated.sign() * rotated.abs().mean(-1, keepdim=True)
    scales = torch.ones(base.shape[:3])
    reference.cpu.add_layer(layer, FloatExperts(rotated - base, scales))
    return NeuronExperts(
        device=reference,
        layer=layer,
        base=FloatExperts(base, scales),
        rough_gain=1.15,
        noise=0.0,
        signs=signs,
        kept_owners=owners,
        kept_vectors=kept,
    )


def reference_logits(folder, tokens, chunks, threshold=0.0):
    """Feeds `tokens` through the KV pages in chunks of the given sizes."""
    model, reference = open_model(folder), StreamingDevice()
    config, source = model.config, SourcePass(model, [tokens])
    whole, pages = whole_sequences([len(tokens)], 0)
    batches = [
        replace(
            whole,
            positions=positions,
            sequences=torch.zeros_like(positions),
            page_tables=whole.page_tables.flip(1),
            thresholds=torch.full((config.layers, len(positions)), threshold),
            refined=torch.zeros_like(positions),
        )
        for positions in whole.positions.split(chunks)
    ]
    states = source.hidden.split(chunks)
    for index in range(config.layers):
        experts = split_in_floats(reference, index, neurons_of(model, index)) if index in config.moe_layers else None
        layer = build_layer(
            reference, config, streamed_weights(model.layers[index], layer_slots(config, index)), experts
        )
        cache = reference.dense.new_cache(pages, config.attention.cache_width)
        states = [layer(x, batch, cache) for x, batch in zip(states, batches, strict=True)]
    return source.head()(torch.cat(states))


def kl(reference, other):
    """Mean KL divergence between two sets of logits, in nats a token."""
    reference, other = (torch.from_numpy(np.asarray(x).copy()).log_softmax(-1) for x in (reference, other))
    return float((reference.exp() * (reference - other)).sum(-1).mean())
