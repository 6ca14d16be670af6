"""A refiner that is loaded from a model computes that model's experts."""

import pytest
import torch
from msgspec.structs import replace

from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.device import Routing
from rapidmoe.shm.mailbox import private_mailbox

from support import tiny
from support.kernels import batch_with, make_host
from support.synthetic import SyntheticBundle, config_of


@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_the_refiner_gets_the_models_activation(recipe):
    config = replace(config_of(tiny.CONFIG), activation=Activation(limit=2.0))
    shape = config.expert_shape
    host = make_host(1)
    refiner = load_refiner(host, SyntheticBundle(config, recipe), config.moe_layers[:1])
    device = CpuDevice(host, private_mailbox(config.mailbox_shape(1)), refiner)

    routing = Routing(torch.arange(shape.top_k, dtype=torch.int32)[None], torch.ones(1, shape.top_k))
    large, batch = torch.full((1, shape.top_k, shape.width), 50.0), batch_with([0.0])
    x, activations = torch.zeros(1, shape.hidden), torch.zeros_like(large)
    device.cpu.submit_refinement(0, x, routing, large, large, routing.weights, batch.thresholds[0], batch).join(
        activations
    )
    assert activations == pytest.approx(4 * torch.tensor(2.0).sigmoid().item())
