"""How many layers get their second stage, for DeepSeek-V3 on the paper's machines with more or less host memory."""

import pytest
from msgspec import structs

from rapidmoe.launch.hardware.topology import read_topology
from rapidmoe.launch.planning import Hardware, plan_for
from rapidmoe.launch.reports.second_stage import describe_second_stage
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.model_store import ModelSpec

from support import published
from support.synthetic import config_of

GIB = 2**30
V3 = ModelSpec.of_bundle(config_of(published.DEEPSEEK_V3), "neuron")
LAYER_BYTES = 256 * 2048 * 3 * (7168 // 4 + 4)


def plan_with(host_gib, topology="4090x7", node_gib=None, spec=V3, **flags):
    host = read_topology(topology)
    nodes = tuple(structs.replace(node, memory_bytes=(node_gib or host_gib) * GIB) for node in host.nodes)
    return plan_for(spec, Hardware(**flags), structs.replace(host, nodes=nodes, free_bytes=host_gib * GIB))


@pytest.mark.parametrize("topology", ["a800x2", "4090x7"])
@pytest.mark.parametrize("host_gib", [272, 320, 512])
def test_it_takes_three_quarters_of_the_spare_host_memory_and_changes_nothing_on_the_gpus(topology, host_gib):
    without, plan = (plan_with(host_gib, topology, second_stage=count) for count in (0, None))
    layers = len(plan.second_stage_layers)
    assert layers == min(int(0.75 * (0.95 * host_gib * GIB - without.host_bytes) / LAYER_BYTES), 58) > 0
    assert plan.host_bytes - without.host_bytes == layers * LAYER_BYTES
    assert sum(each.residual_bytes for each in plan.cpu_workers) == layers * LAYER_BYTES + sum(
        each.residual_bytes for each in without.cpu_workers
    )
    assert (plan.gpu_workers, plan.context, plan.shortages) == (without.gpu_workers, without.context, ())


@pytest.mark.parametrize("numa", ["auto", "spread"])
def test_small_nodes_limit_it_and_keep_their_numa_mode(numa):
    without, plan = (plan_with(1024, node_gib=180, numa=numa, second_stage=count) for count in (0, None))
    assert 0 < len(plan.second_stage_layers) < 58
    assert plan.numa == without.numa
    assert all(worker.weight_bytes < 180 * GIB for worker in plan.cpu_workers)


def test_a_model_that_only_just_fits_gets_none_and_a_number_of_layers_that_does_not_fit_is_a_shortage():
    plan = plan_with(195, "a800x2")
    assert (plan.second_stage_layers, plan.shortages) == ((), ())
    assert "host needs" in plan_with(195, "a800x2", second_stage=1).shortages[0]
    assert len(plan_with(512, second_stage=999).second_stage_layers) == 58
    with pytest.raises(RapidMoEError, match="no second stage"):
        plan_with(512, spec=ModelSpec.of_bundle(V3.config, "neuron", stages=1), second_stage=1)


def test_the_report_says_how_much_is_loaded_and_what_the_rest_would_take():
    line = describe_second_stage(V3, plan_with(512, second_stage=29)).as_line()
    assert "29 of 58 layers, so R goes up to 12" in line
    assert f"{LAYER_BYTES / GIB:.2f} GiB on the host" in line
