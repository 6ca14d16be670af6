"""The very kernels that the largest models launch, at their real shapes."""

import pytest
import torch

from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.gpu_worker.selftest.run import self_test
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.steps import Segment
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.model_store import ModelSpec

from support import published
from support.cuda import refined_by_a_thread
from support.kernels import make_host
from support.synthetic import SyntheticBundle, config_of

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(1200)]
each_model = pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        pytest.param(published.DEEPSEEK_V3 | {"n_routed_experts": 16}, "neuron", marks=pytest.mark.sweep),
        (published.QWEN3_235B | {"num_experts": 8}, "paper"),
    ],
    ids=["DeepSeek-V3", "Qwen3-235B"],
)


@each_model
def test_a_layer_decodes_as_on_the_cpu_device(gpu, monkeypatch, settings, recipe):
    def branches(device):
        """What the layer adds to its input."""
        monkeypatch.setattr(device, "graph_rows", [])
        monkeypatch.setattr(device, "warm_up", lambda step: None)
        stage = Stage(device, bundle, [0], capacity=StateCapacity(pages=1), step_rows=1)
        added = (
            stage.run([Segment([0], n, [0], 8, 0, None, phase="decode")], Intermediates(x)).intermediates.hidden - x
            for n, x in enumerate(inputs.numpy())
        )
        return list(map(torch.from_numpy, added))

    config, host = config_of(settings, num_hidden_layers=1, first_k_dense_replace=0), make_host()
    bundle, inputs, shape = (
        SyntheticBundle(config, recipe),
        torch.randn(2, 1, config.hidden_size),
        config.mailbox_shape(1),
    )
    expected = branches(CpuDevice(host, private_mailbox(shape), load_refiner(host, bundle, [0])))
    with refined_by_a_thread(gpu, shape, [bundle.residuals(0)]) as device:
        assert worst_error(branches(device), expected) < 0.03  # each rounds every product's input to 8 bits


@each_model
def test_the_self_test_passes(gpu, settings, recipe):
    assert self_test(gpu, ModelSpec(config_of(settings), recipe)) is None
