import importlib.util
from pathlib import Path

import pytest

from support import tiny
from support.cuda import only_simulated
from support.synthetic import config_of

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600), only_simulated]


@pytest.mark.parametrize(("model", "recipe"), [("deepseek_v3", "neuron"), ("mixtral", "paper")])
def test_the_gpu_benchmark_runs_to_its_end_and_refines_what_it_says(gpu, model, recipe):
    """At toy sizes, so that it does not first run when there is a GPU to time."""
    spec = importlib.util.spec_from_file_location("gpu_layer", Path(__file__).parents[2] / "benchmarks/gpu_layer.py")
    spec.loader.exec_module(benchmark := importlib.util.module_from_spec(spec))
    benchmark.TOKENS, benchmark.REPEATS, benchmark.CONTEXT, benchmark.Bench.copies = 2, 1, 64, lambda *_: 1
    config = config_of(tiny.MODELS[model] | {"num_experts_per_tok": 2}, layers=1, dense_layers=0, expert_width=16)
    found = benchmark.measure(gpu, config, recipe)
    assert [counted for _, counted, *_ in found["timeline"]] == pytest.approx([0, 1, 2], abs=0.05)
    assert all(span > 0 for _, _, *spans in found["timeline"] for span in spans)
    assert "| base down" in benchmark.as_text(model, found, 1e9)
