"""Each kind of residual connection reads and writes the streams as its module in transformers does."""

from types import SimpleNamespace

import msgspec
import pytest
import torch

from rapidmoe.convert.observe import SourceDevice, SourceWeights
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.decoder import load_weights
from rapidmoe.layers.common.streams import ATTENTION_BRANCH, HEAD_BRANCH, MLP_BRANCH
from rapidmoe.layers.gated_residual import GatedResidual
from rapidmoe.layers.hyper_connections import HyperConnections
from rapidmoe.layers.single_stream import SingleStream
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.lazy_tensor import LazyTensor

from support import tiny
from support.synthetic import config_of

ROWS = 7
HIDDEN = 96
STREAMS = 3
RANK = 64
# The two epsilons are large and differ, and the rounds are few, so that a mistake in any of them shows.
NORM_EPS = 0.03
EPS = 0.01
ROUNDS = 2
SETTINGS = SimpleNamespace(
    hidden_size=HIDDEN,
    rms_norm_eps=NORM_EPS,
    hc_mult=STREAMS,
    hc_sinkhorn_iters=ROUNDS,
    hc_eps=EPS,
    hc_count=STREAMS,
    hc_lowrank=RANK,
)


class Roles(dict):
    """Implements `LayerSource` for tensors that are given by role."""

    def has(self, role):
        return role in self

    def tensor(self, role, *shape):
        values = self.pop(role).detach().numpy()
        assert values.shape == shape
        return LazyTensor((lambda: values,))


def randomized(module):
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=2 * parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.7)
    return module


def connect(residual, branch, roles, streams, y=None):
    """Returns a branch's input and, given its output y, the new streams. Every one of `roles` must be read."""
    device = SourceDevice()
    source = Roles(roles)
    specs = residual.tensors(branch, HIDDEN)
    weights = SourceWeights.declared(residual.read(source, branch, HIDDEN), specs)
    assert not source
    matrices, tensors = load_weights(device, specs, weights)
    config = SimpleNamespace(norm_eps=NORM_EPS, branch_scale=1.0)
    owner = SimpleNamespace(ops=device.dense, config=config, matrices=matrices, tensors=tensors)
    hidden = streams.flatten(1)
    x, write_weights, mix = residual.block_input(owner, branch, hidden)
    if y is None:
        return x
    return x, residual.by_stream(residual.add_output(owner, hidden, y, write_weights, mix))


def rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, NORM_EPS)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_hyper_connections_match_transformers_in_a_block(family):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextHyperConnection

    module_class = DeepseekV4HyperConnection if family == "deepseek_v4" else Glm5NextTextHyperConnection
    module = randomized(module_class(SETTINGS))
    streams, y, norm = torch.randn(ROWS, STREAMS, HIDDEN), torch.randn(ROWS, HIDDEN), torch.randn(HIDDEN)
    post, comb, collapsed = (each[0] for each in module(streams[None]))
    expected = rms_norm(collapsed, norm), post[:, :, None] * y[:, None] + comb.transpose(1, 2) @ streams

    roles = {"hc_ffn_fn": module.fn, "hc_ffn_base": module.base, "hc_ffn_scale": module.scale, "ffn_norm": norm}
    residual = HyperConnections(streams=STREAMS, sinkhorn_rounds=ROUNDS, eps=EPS)
    torch.testing.assert_close(connect(residual, MLP_BRANCH, roles, streams, y), expected)


def test_hyper_connections_match_transformers_in_the_head():
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperHead
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextHyperHead

    streams, norm = torch.randn(ROWS, STREAMS, HIDDEN), torch.randn(HIDDEN)
    module = randomized(DeepseekV4HyperHead(SETTINGS))
    roles = {f"output_hc_{part}": getattr(module, f"hc_{part}") for part in ("fn", "base", "scale")}
    residual = HyperConnections(streams=STREAMS, sinkhorn_rounds=ROUNDS, eps=EPS)
    found = connect(residual, HEAD_BRANCH, roles | {"output_norm": norm}, streams)
    torch.testing.assert_close(found, rms_norm(module(streams[None])[0], norm))

    averaging = msgspec.structs.replace(residual, averaging_head=True)
    found = connect(averaging, HEAD_BRANCH, {"output_norm": norm}, streams)
    torch.testing.assert_close(found, rms_norm(Glm5NextTextHyperHead()(streams[None])[0], norm))


def gated_module(role, writes):
    """Returns transformers' module, and its weights by role."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextGatedResidual

    module = randomized(Qwen4ExpTextGatedResidual(SETTINGS, use_combine=writes))
    roles = {
        f"{role}_norm": 1 + module.hc_norm.weight,
        f"{role}_down": module.input_mix_weight_down.weight,
        f"{role}_up": module.input_mix_weight_up.weight,
    }
    if writes:
        roles[f"{role}_inject"] = module.block_inject_weight.weight
    return module, roles


@pytest.mark.parametrize("joined", [False, True])
def test_the_gated_residual_matches_transformers_in_a_block(joined):
    module, roles = gated_module("hc_attn", writes=True)
    if joined:
        roles["hc_attn_down_inject"] = torch.cat([roles.pop("hc_attn_down"), roles.pop("hc_attn_inject")])
    streams, y = torch.randn(ROWS, STREAMS, HIDDEN), torch.randn(ROWS, HIDDEN)
    x, _, injection = module(streams.flatten(1))
    found = connect(GatedResidual(streams=STREAMS, rank=RANK), ATTENTION_BRANCH, roles, streams, y)
    torch.testing.assert_close(found, (x, streams + injection[:, :, None] * y[:, None]))


def test_the_gated_residual_matches_transformers_in_the_head():
    module, roles = gated_module("output_hc", writes=False)
    streams = torch.randn(ROWS, STREAMS, HIDDEN)
    found = connect(GatedResidual(streams=STREAMS, rank=RANK), HEAD_BRANCH, roles, streams)
    torch.testing.assert_close(found, module(streams.flatten(1)))


def test_a_stored_config_keeps_its_kind_and_has_one_stream_if_it_names_none():
    config = config_of(tiny.MODELS["granite"])
    stored = msgspec.to_builtins(msgspec.structs.replace(config, residual=GatedResidual(streams=4, rank=RANK)))
    assert msgspec.convert(stored, ModelConfig).intermediate_widths.hidden == 4 * config.hidden_size
    del stored["residual"]
    assert msgspec.convert(stored, ModelConfig) == config


@pytest.mark.parametrize(
    ("kind", "fields", "complaint"),
    [
        (SingleStream, {"streams": 2}, "its 2 residual streams"),
        (GatedResidual, {"streams": 9, "rank": 32}, "9 residual streams, and not 1 to 8"),
        (GatedResidual, {"streams": 4, "rank": 40}, "rank, 40, is not a multiple of 32"),
        (HyperConnections, {"streams": 0, "sinkhorn_rounds": 20, "eps": EPS}, "0 residual streams"),
        (HyperConnections, {"streams": 4, "sinkhorn_rounds": 0, "eps": EPS}, "0 Sinkhorn rounds"),
    ],
)
def test_sizes_that_the_kernels_lack_are_refused(kind, fields, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        kind(**fields)
