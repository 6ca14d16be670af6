"""A stage runs a model of several residual streams in every kind of step, and gets what the reference does."""

import pytest
import torch
from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.kernels.cpu.dense import CpuDense
from rapidmoe.store.loading import load_head
from rapidmoe.store.model_store import ModelSpec

from support import tiny
from support.caching import cached_stage, on_cpu, run_steps
from support.kernels import error
from support.stepping import cpu_device
from support.streams import RESIDUALS
from support.synthetic import SyntheticBundle, config_of

PLAIN = config_of(tiny.MODELS["deepseek_v3"], num_hidden_layers=2)  # It has a dense layer and a shared expert.
ROWS = 40
STEP_ROWS = 16
ROUNDING = 0.03

each_kind = pytest.mark.parametrize("residual", RESIDUALS.values(), ids=RESIDUALS)


class LivelyBundle(SyntheticBundle):
    """Its hyper-connections have scales near 1, so that their weights differ much from token to token."""

    def _array(self, random, name, shape):
        values = super()._array(random, name, shape)
        return 1 + values if name.endswith("hc_scale") else values


@each_kind
def test_streamed_and_replayed_steps_equal_a_prefill_on_the_references_streams(reference, residual, monkeypatch):
    """The other kernels stay the CPU's, since their rounding would hide a small mistake.

    So would a second stage, which streamed prefill rounds apart from the first.
    """
    model = LivelyBundle(structs.replace(PLAIN, residual=residual), "neuron")
    model.spec = model.spec._replace(second_stage_layers=())
    refine = model.spec.max_refine
    hidden = torch.randn(ROWS, model.config.intermediate_widths.hidden)
    with cached_stage(model, on_cpu, STEP_ROWS, ROWS, expert_cache=0.5, stream_prefill=1) as harness:
        ordinary, _ = run_steps(harness.stage, hidden, [16, 14] + [1] * 10, refine)
        streamed, _ = run_steps(harness.stage, hidden, [ROWS], refine, streamed=1)
        for name in ("hyper_connect", "stream_gates", "average_streams", "write_streams"):
            monkeypatch.setattr(CpuDense, name, staticmethod(getattr(reference.dense, name)))
        expected, _ = run_steps(harness.stage, hidden, [16, 16, 8], refine)
    assert median_error(streamed[:30], ordinary[:30]) < 1e-4
    assert median_error(streamed[30:], ordinary[30:]) < 1e-4
    assert median_error(ordinary, expected) < ROUNDING


def median_error(found, expected):
    """Rounding gives some rows other experts, so this judges by the middle row."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


@each_kind
def test_the_head_reads_the_streams_as_the_reference_does(reference, residual):
    model = LivelyBundle(structs.replace(PLAIN, residual=residual), "paper")
    hidden = torch.randn(3, model.config.intermediate_widths.hidden)
    found, expected = (load_head(device, model)(hidden) for device in (cpu_device(model, 3), reference))
    assert error(found, expected) < ROUNDING


@each_kind
def test_the_planner_counts_the_streams_and_their_weights(residual):
    config = structs.replace(PLAIN, residual=residual)
    plain, found = (Footprint.of(ModelSpec(each, "neuron")) for each in (PLAIN, config))

    def declared_bytes(config):
        parts = [config.head_tensors(), *map(config.layer_tensors, range(config.num_layers))]
        return sum(spec.size_bytes for part in parts for spec in part.values())

    assert sum(found.other_bytes) - sum(plain.other_bytes) == declared_bytes(config) - declared_bytes(PLAIN) > 0
    assert (found.row_bytes, found.expert_row_bytes) == (residual.streams * plain.row_bytes, plain.row_bytes)
    assert found.step_bytes > plain.step_bytes
