"""Operands of the wrong shape, past whose end a kernel would read."""

import pytest
import torch

from rapidmoe.kernels.device import Gating, Routing
from rapidmoe.kernels.router_config import Router
from rapidmoe.kernels.streams import HyperWeights

pytestmark = pytest.mark.cuda


def test_operands_of_streams_that_do_not_fit_are_refused(device):
    def zeros(*shape):
        return device.upload(torch.zeros(shape))

    dense = device.dense
    streams = zeros(2, 3, 32)
    weights = HyperWeights(zeros(15, 96), zeros(3), zeros(15), zeros(32), norm_eps=1, eps=1, sinkhorn_rounds=1)
    refusals = {
        "streams": lambda: dense.average_streams(streams[:, :2]),
        "gates": lambda: dense.average_streams(streams, zeros(1, 3, 32)),
        "projection": lambda: dense.hyper_connect(streams, weights._replace(projection=zeros(8, 96))),
        "scales": lambda: dense.hyper_connect(streams, weights._replace(scales=zeros(1))),
        "y": lambda: dense.write_streams(streams, zeros(1, 32), zeros(2, 3), None, 1),
        "mix": lambda: dense.write_streams(streams, zeros(2, 32), zeros(2, 3), zeros(2, 3), 1),
    }
    for name, call in refusals.items():
        with pytest.raises(ValueError, match=f"^{name} must be"):
            call()


def test_biases_and_preset_experts_that_do_not_fit_are_refused(device):
    def zeros(*shape):
        return device.upload(torch.zeros(shape))

    x = zeros(2, 32)
    gate = zeros(2, 3, 16)
    routing = Routing(device.upload(torch.zeros(2, 3, dtype=torch.int32)), zeros(2, 3))
    gating = Gating(zeros(4, 32), zeros(4), Router(top_k=3, preset=True), preset_experts=routing.experts[:1])
    with pytest.raises(ValueError, match="biases must be"):
        device.experts.add_gate_up_biases(gate, gate, routing, zeros(4, 16))
    with pytest.raises(ValueError, match="biases must be"):
        device.experts.add_down_biases(x, routing, zeros(4, 16))
    with pytest.raises(ValueError, match="preset experts must be"):
        device.experts.route(x, gating)
