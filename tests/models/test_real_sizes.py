"""At each published model's real size, the layout agrees with transformers and the planner answers."""

import json
import math

import pytest
import torch

from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.launch.reports.plan_text import as_text
from rapidmoe.moe.recipes import NEURON
from rapidmoe.store.layout import bundle_tensors

from support.families import publisher_of, publishers
from support.floats import VISION

REAL = {name: model for publisher in publishers() for name, model in publisher.real.items()}

every_model = pytest.mark.parametrize("name", REAL)


def config_only(folder, config):
    (folder / "config.json").write_text(json.dumps(publisher_of(config).config_json(config)))
    return str(folder)


def declared_parameters(config):
    files = bundle_tensors(config, NEURON, stages=1)
    specs = [spec for name in ("embedding.gguf", "head.gguf") for spec in files[name].values()]
    specs += [spec for layer in range(config.num_layers) for spec in config.layer_tensors(layer).values()]
    specs += [table.spec for table in config.tables.values() if table.index_limit is None]
    specs += [*config.expert_shape.bias_tensors().values()] * len(config.moe_layers)
    return config.expert_weights + sum(math.prod(spec.shape) for spec in specs)


@every_model
def test_it_has_as_many_parameters_as_in_transformers(tmp_path, name):
    ours = resolve_model(config_only(tmp_path, REAL[name].config)).spec.config
    publisher = publisher_of(REAL[name].config)
    config = publisher.transformers_config(tmp_path)
    with torch.device("meta"):
        model = publisher.transformers_class(config).from_config(config)
    theirs = sum(each.numel() for key, each in model.named_parameters() if not VISION.search(key))
    assert declared_parameters(ours) == pytest.approx(theirs, rel=1e-4)


@every_model
def test_plan_answers_for_each_shipped_topology_and_the_bases_have_their_known_size(tmp_path, name):
    folder = config_only(tmp_path, REAL[name].config)
    spec = resolve_model(folder).spec
    for topology in ("4090x1", "4090x7", "a800x2"):
        report = make_report(folder, "auto", None, Hardware(topology=topology))
        assert [layer for gpu in report.gpus for layer in gpu.layers] == list(range(spec.config.num_layers))
        assert report.fits != bool(report.shortages)
        assert all(shortage in as_text(report) for shortage in report.shortages)
    base_bytes = spec.config.num_experts * sum(sizes.base_bytes for sizes in spec.expert_sizes())
    assert base_bytes / 1e9 == pytest.approx(REAL[name].base_gb, rel=0.03)
