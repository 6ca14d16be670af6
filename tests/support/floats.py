"""The whole split model on the twins, with quantization taken out."""

from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rapidmoe import models
from rapidmoe.convert.observe import whole_sequences
from rapidmoe.kernels.reference import FloatExperts, ReferenceDevice
from rapidmoe.models.common import head_logits, read_embedding, read_head
from rapidmoe.moe.split import NeuronSplit, per_token
from rapidmoe.weights.checkpoint import Checkpoint


def transformers_logits(folder, tokens):
    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
        return model(torch.tensor([tokens])).logits[0]


def split_in_floats(twins, layer, neurons):
    """Keeps a few neurons, rotates the rest, and cuts them into a base (their signs) and the exact residual."""
    signs = torch.randn(neurons.shape[-1]).sign()
    owners = torch.arange(len(neurons), dtype=torch.int32)
    kept = neurons[:, 0].clone()
    neurons[:, 0] = 0
    rotated = twins.rotate(neurons, signs)
    base = rotated.sign() * rotated.abs().mean(-1, keepdim=True)
    scales = torch.ones(base.shape[:3])
    twins.residuals = {layer: FloatExperts(rotated - base, scales)}
    return NeuronSplit(twins, layer, FloatExperts(base, scales), per_token, 1.15, 0.0, signs, owners, kept)


def twin_logits(folder, tokens, chunks, threshold=0.0):
    """Feeds `tokens` through the KV pages in chunks of the given sizes."""
    checkpoint, twins = Checkpoint(folder), ReferenceDevice()
    config = models.read_config(checkpoint)
    architecture = models.architecture(config.architecture)
    embedding = read_embedding(checkpoint, config)
    whole, pages = whole_sequences([len(tokens)], config.layers)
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
    states = (embedding[tokens] * config.embedding_scale).split(chunks)
    for index in range(config.layers):
        neurons = torch.stack([architecture.read_expert(checkpoint, config, index, e) for e in range(config.experts)])
        weights = architecture.read_layer(checkpoint, config, index)
        layer = architecture.build_layer(twins, config, weights, split_in_floats(twins, index, neurons))
        cache = twins.new_cache(pages, config.kv_heads, config.head_dim)
        states = [layer(x, batch, cache) for x, batch in zip(states, batches, strict=True)]
    head = read_head(checkpoint, config)
    head = replace(head, matrices={"output": embedding} | dict(head.matrices))
    return head_logits(twins, config, head, torch.cat(states))


def kl(reference, other):
    """Mean KL divergence between two sets of logits, in nats a token."""
    reference, other = (torch.from_numpy(np.asarray(x).copy()).log_softmax(-1) for x in (reference, other))
    return float((reference.exp() * (reference - other)).sum(-1).mean())
