"""The GPU check's benchmarks, at toy sizes, so that they do not first run when there is a GPU to time."""

import pytest

import expert_timings
import layer_timings
import type_timings
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.quant_types import QUANT_TYPES
from sizes import SIZES

from support.cuda import only_simulated

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600), only_simulated]
SMALL = SIZES["small"]


def rows_of(table):
    heads, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(heads, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("model", "recipe", "eager"),
    [pytest.param("DeepSeek-V3", "neuron", False, marks=pytest.mark.sweep), ("Qwen3-235B", "paper", True)],
)
def test_the_timeline_refines_what_it_says_with_graphs_or_without(gpu, simulation, model, recipe, eager):
    _, kernels, _, _, timeline = expert_timings.tables(gpu, ModelSpec(SMALL.models[model], recipe), SMALL, eager)
    assert {"qkv", "base down"} < {row["Operation"] for row in rows_of(kernels)}
    assert [float(row["Counted"]) for row in rows_of(timeline)] == pytest.approx([0, 1, 2], abs=0.05)
    assert all(float(row["GPU before, us"]) > 0 for row in rows_of(timeline))
    assert bool(simulation.replays) != eager


def test_each_type_is_timed_as_a_dense_matrix_and_as_experts(gpu):
    _, _, dense, _, experts = type_timings.tables(gpu, ModelSpec(SMALL.models["DeepSeek-V3"], "neuron"), SMALL, False)
    assert [row["Type"] for row in rows_of(dense) + rows_of(experts)] == ["F16", "NVFP4"] * 2
    assert [row["MB"] for row in rows_of(dense)] == ["0.1", "0.0"]
    assert all(float(row["1 row, us"]) > 0 for row in rows_of(dense) + rows_of(experts))
    assert SIZES["full"].kinds == tuple(QUANT_TYPES)


def test_a_whole_layer_is_timed_at_the_default_refinement_and_streamed_with_every_neuron(gpu):
    _, table = layer_timings.tables(gpu, ModelSpec(SMALL.models["Qwen3-235B"], "neuron"), SMALL, eager=False)
    decode, _, prefill, later_prefill, streamed = rows_of(table)
    assert (decode["Rows"], prefill["Context"], later_prefill["Context"]) == ("1", "0", "32")
    assert float(prefill["Refined"]) == pytest.approx(0.5, abs=0.15)
    assert float(streamed["Refined"]) == 3.6  # These are both stages of two experts.
