"""Measures how the CPU's part of a layer scales with its cores. It uses no GPU."""

import os
import statistics
from collections.abc import Iterator

from msgspec import structs

from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.launch.hardware.topology import discover_nodes
from rapidmoe.moe.profile import first_refine
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.protocols.printing import table
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.planes import expert_bytes
from sizes import Sizes

from support.refining import RandomRequests
from support.synthetic import SyntheticBundle

_PREFILL_STEPS = 2  # The fastest of this many prefill steps is reported.


def core_counts(cores: int) -> list[int]:
    """Returns the powers of two below `cores`, and then `cores`."""
    return [*(1 << power for power in range((cores - 1).bit_length())), cores]


def tables(spec: ModelSpec, sizes: Sizes) -> Iterator[str]:
    """Yields the times of refining one row and a prefill step, on more and more of the first node's cores."""
    config = spec.config
    nodes = [node for node in discover_nodes() if node.cpus]
    node = nodes[0]
    allowed_cpus = os.sched_getaffinity(0)
    stages = SyntheticBundle(config, spec.recipe_name).residuals(0)
    whole_node = CpuAffinity(node.id, node.cpus, own_cores=True)
    residuals = tuple(map(Host(whole_node).hold_experts, stages))
    refine = first_refine(config.top_k)
    if spec.recipe.refines_whole_experts:
        refine = max(round(refine), 1)

    rows = []
    for count in core_counts(len(node.cpus)):
        host = Host(structs.replace(whole_node, cpus=node.cpus[:count]))
        refiner = Refiner(host.stream)
        refiner.add_layer(0, residuals)
        shape = config.mailbox_shape(sizes.prefill_rows)
        requests = RandomRequests(
            host,
            refiner,
            shape,
            config.num_experts,
            whole_experts=spec.recipe.refines_whole_experts,
            stages=len(stages),
        )
        host.pin()
        decode_s = statistics.median(requests.refine_s(0, 1, refine) for _ in range(sizes.repeats * sizes.tokens))
        prefill_s = min(requests.refine_s(0, sizes.prefill_rows, refine) for _ in range(_PREFILL_STEPS))
        os.sched_setaffinity(0, allowed_cpus)
        read_bytes_per_s = refine * expert_bytes(stages[0].format) / decode_s
        rows.append([str(count), f"{1e6 * decode_s:.0f}", f"{read_bytes_per_s / 1e9:.1f}", f"{1e3 * prefill_s:.1f}"])

    yield f"The refiner at r = {refine:g}, with its {host.stream.instruction_set} kernels, on 1 of {len(nodes)} nodes:"
    yield table(["Cores", "One row, us", "Read, GB/s", f"{sizes.prefill_rows} rows, ms"], rows)
