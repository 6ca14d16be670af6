"""Calls of the operations on residual streams, with random operands, which every device's tests compare."""

import torch

from rapidmoe.kernels.streams import HyperWeights
from rapidmoe.layers.gated_residual import GatedResidual
from rapidmoe.layers.hyper_connections import HyperConnections

RESIDUALS = {
    "hyper-connections": HyperConnections(streams=4, sinkhorn_rounds=20, eps=1e-6),
    "gated": GatedResidual(streams=3, rank=64),
}


def _hyper_weights(projection, scales, bias, norm):
    """The two epsilons are large and differ, and the rounds are few, so that a mistake in any of them shows."""
    return HyperWeights(projection, scales, bias, norm, norm_eps=0.03, eps=0.01, sinkhorn_rounds=3)


def _connect(device, streams, y, *weights):
    x, write_weights, mix = device.dense.hyper_connect(streams, _hyper_weights(*weights))
    written = (device.dense.write_streams(streams, y[:, 5:], write_weights, each, 0.7) for each in (mix, None))
    return x, write_weights, mix, *written


def _connect_head(device, streams, *weights):
    x, write_weights, mix = device.dense.hyper_connect(streams, _hyper_weights(*weights))
    assert (write_weights, mix) == (None, None)
    return (x,)


def _gate(device, streams, gates, down):
    count = streams.shape[1]
    low_rank, no_weights = device.dense.stream_gates(down[:, :-count], 288, 0.3)
    assert no_weights.shape == (len(down), 0)
    averages = device.dense.average_streams(streams), device.dense.average_streams(streams, gates)
    return low_rank, *device.dense.stream_gates(down, 288, 0.3), *averages


CALLS = {"block": _connect, "head": _connect_head, "gates": _gate}


def operands_for(call, rows, count, size):
    """Returns the operands of one of `CALLS`: first those that have a row for each token, and then the weights."""
    streams = torch.randn(rows, count, size) * torch.rand(rows, count, 1) * 3
    if call == "gates":
        return [streams, 3 * torch.randn_like(streams), 5 * torch.randn(rows, 288 + count)], []
    logits = count * (2 + count) if call == "block" else count
    projection = torch.randn(logits, count * size) / (count * size) ** 0.5
    scales = torch.tensor([0.8, -1.3, 2.1] if call == "block" else [1.2])
    by_row = [streams, torch.randn(rows, 5 + size)] if call == "block" else [streams]
    return by_row, [projection, scales, torch.randn(logits), torch.randn(size)]
