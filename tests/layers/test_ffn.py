"""A model's activation function reaches its MLPs and its experts, in the converter and in a bundle."""

import pytest
import torch
from msgspec import structs

from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.pipeline import convert
from rapidmoe.kernels.activation import Activation
from rapidmoe.quality.policies import server_policy
from rapidmoe.quality.sweep import Sweep
from rapidmoe.store.bundle import Bundle

from support import tiny
from support.floats import kl, open_model, transformers_model

TOKENS = tiny.random_tokens(60)
LIMIT = 0.3


@pytest.fixture(scope="module")
def clamped(models):
    """No family has a limit yet, so this is DeepSeek-V2 with one: a dense MLP, shared experts and routed experts."""
    model = open_model(models["deepseek_v2"])
    model.config = structs.replace(model.config, activation=Activation(limit=LIMIT))
    return model


@pytest.fixture(scope="module")
def expected(models):
    """The logits of transformers, without the limit and then with it."""
    model = transformers_model(models["deepseek_v2"])

    def apply_gate(gate_up):
        gate, up = gate_up.chunk(2, -1)
        return torch.nn.functional.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)

    def routed(experts):
        def forward(x, chosen, weights):
            every = torch.einsum(
                "tei,ehi->teh", apply_gate(torch.einsum("th,eih->tei", x, experts.gate_up_proj)), experts.down_proj
            )
            return (every[torch.arange(len(x))[:, None], chosen] * weights[..., None]).sum(1)

        return forward

    with torch.inference_mode():
        plain = model(torch.tensor([TOKENS])).logits[0]
        for name, module in model.named_modules():
            if name.endswith("gate_proj"):
                module.register_forward_hook(lambda _, __, out: out.clamp(max=LIMIT))
            elif name.endswith("up_proj"):
                module.register_forward_hook(lambda _, __, out: out.clamp(-LIMIT, LIMIT))
            elif name.endswith(".experts"):
                module.forward = routed(module)
        return plain, model(torch.tensor([TOKENS])).logits[0]


def test_the_converter_runs_the_source_with_the_limit(clamped, expected):
    source = SourcePass(clamped, [TOKENS])
    for layer in range(clamped.config.num_layers):
        source.run(layer)
    torch.testing.assert_close(source.head()(source.values.hidden), expected[1], atol=2e-4, rtol=0)


def test_a_bundle_keeps_the_limit_and_the_cpu_device_applies_it(clamped, expected, calibration, tmp_path):
    convert(clamped, None, tmp_path, "neuron", calibration, lambda *_: None)
    bundle = Bundle(tmp_path)
    sweep = Sweep(bundle, [TOKENS], 1, [server_policy(bundle.arbiter(), bundle.spec.max_refine)]).run(lambda *_: None)
    plain, limited = expected
    assert kl(limited, sweep.harness.head()(sweep.lanes[0].hidden)) < kl(limited, plain) / 20
