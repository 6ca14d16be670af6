"""A launch plans from a survey of the host, and must agree with `rapidmoe plan`."""

import json

from rapidmoe.launch.hardware.survey import survey_host
from rapidmoe.launch.planning import Hardware, plan_for
from rapidmoe.store.model_store import ModelSpec

from support import tiny
from support.synthetic import config_of


def test_without_a_gpu_a_launch_leaves_out_the_numa_nodes_that_would_get_no_layer(tmp_path):
    nodes = [{"id": node, "cpus": [node], "memory_bytes": 2**35} for node in range(4)]
    topology = tmp_path / "topology.json"
    topology.write_text(json.dumps({"nodes": nodes, "free_bytes": 2**36}))
    spec = ModelSpec(config_of(tiny.MODELS["mixtral"], num_hidden_layers=2), "neuron")

    host = survey_host(Hardware(topology=str(topology)))
    assert len(plan_for(spec, host.hardware, host.topology).gpu_workers) == 2
