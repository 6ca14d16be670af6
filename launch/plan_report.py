"""What `rapidmoe plan` prints (docs/planning.md)."""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

from rapidmoe.convert import cost
from rapidmoe.convert.printing import printable, table
from rapidmoe.coordinator.placement import gib
from rapidmoe.coordinator.speed import Speed, estimate
from rapidmoe.launch import sources
from rapidmoe.launch.planning import Hardware, plan_for, remedies
from rapidmoe.launch.topology import choose_devices
from rapidmoe.protocols.plan import Plan
from rapidmoe.weights.bundle import RecipeName
from rapidmoe.weights.profile import first_refine


class GpuRow(Struct, frozen=True):
    device: str
    node: int | None
    layers: Sequence[int]
    base_bytes: int
    other_bytes: int
    kv_bytes: int
    buffer_bytes: int
    free_bytes: int
    fitting_base_share: float


class NodeRow(Struct, frozen=True):
    node: int | None
    layers: Sequence[int]
    residual_bytes: int
    cores: int


class Estimates(Struct, frozen=True):
    refine: float
    decode: Speed
    prefill: Speed
    conversion_s: float | None
    conversion_bytes: int | None


class Report(Struct, frozen=True):
    model: str
    architecture: str
    recipe: RecipeName
    fits: bool
    shortages: Sequence[str]
    remedies: Sequence[str]
    context: int
    longest_context: int
    fitting_base_share: float
    gpus: list[GpuRow]
    nodes: list[NodeRow]
    numa: str
    host_bytes: int
    host_free_bytes: int
    estimates: Estimates


def make_report(model: str, recipe: RecipeName | None, refine: float | None, hardware: Hardware) -> Report:
    host, bundle = hardware.host(), sources.find_bundle(model, recipe)
    config, recipe = (
        (bundle.config, bundle.recipe) if bundle else (sources.peek(model), recipe or sources.DEFAULT_RECIPE)
    )
    if refine is None:
        refine = bundle.profile().default_refine if bundle else first_refine(config.top_k)
    config.checked_refine(refine)
    plan = plan_for(config, recipe, hardware, host)
    shares, cores = plan.gpu_workers, sum(len(node.cpus) for node in host.nodes)
    devices = choose_devices(host, hardware.gpus, hardware.devices)[0][: len(shares)]
    decode, prefill = (estimate(config, recipe, plan, host, devices, refine, rows) for rows in (1, plan.step_rows))
    conversion = cost.conversion_seconds(config, recipe, cores), cost.conversion_bytes(config, recipe)
    return Report(
        model=printable(model),
        architecture=config.architecture,
        recipe=recipe,
        fits=not plan.shortages,
        shortages=plan.shortages,
        remedies=remedies(config, recipe, hardware, host, plan) if plan.shortages else [],
        context=plan.context,
        longest_context=plan.longest_context,
        fitting_base_share=sum(each.fitting_base_bytes for each in shares) / sum(each.base_bytes for each in shares),
        gpus=[
            GpuRow(
                each.device,
                each.seat.node,
                each.layers,
                *(each.base_bytes, each.other_bytes, each.kv_bytes, each.buffer_bytes, each.free_bytes),
                each.fitting_base_bytes / each.base_bytes if each.base_bytes else 1.0,
            )
            for each in shares
        ],
        nodes=_node_rows(plan, config.moe_layers),
        numa=plan.numa,
        host_bytes=plan.host_bytes,
        host_free_bytes=host.free_bytes,
        estimates=Estimates(refine, decode, prefill, *((None, None) if bundle else conversion)),
    )


def _node_rows(plan: Plan, moe_layers: range) -> list[NodeRow]:
    held = [(each.seat, each.layers, each.weight_bytes) for each in plan.cpu_workers] or [
        (each.seat, tuple(n for n in each.layers if n in moe_layers), each.residual_bytes) for each in plan.gpu_workers
    ]
    return [NodeRow(seat.node, layers, size_bytes, len(set(seat.cpus))) for seat, layers, size_bytes in held]


def as_text(report: Report) -> str:
    def place(node: int | None) -> str:
        return "any" if node is None else str(node)

    gpus = table(
        ["Device", "Node", "Layers", "Bases", "Other weights", "KV", "Buffers", "Free", "Bases that fit"],
        (
            [
                *(each.device, place(each.node), _runs(each.layers)),
                *map(gib, (each.base_bytes, each.other_bytes, each.kv_bytes, each.buffer_bytes, each.free_bytes)),
                _percent(each.fitting_base_share),
            ]
            for each in report.gpus
        ),
    )
    nodes = table(
        ["Node", "Layers", "Residuals", "Cores"],
        ([place(each.node), _runs(each.layers), gib(each.residual_bytes), str(each.cores)] for each in report.nodes),
    )
    host = f"The host needs {gib(report.host_bytes)} of {gib(report.host_free_bytes)} free. NUMA is {report.numa}."
    title = f"{report.model}: {report.architecture}, the {report.recipe} recipe, {report.context:,} tokens of context."
    return "\n\n".join([title, gpus, nodes, host, _verdict(report), _estimates(report)])


def _verdict(report: Report) -> str:
    if report.fits:
        return f"It fits. The longest context that would is {report.longest_context:,} tokens."
    longest = f"all do at {report.longest_context:,}" if report.longest_context else "at no context do they all"
    lines = [
        f"It does not fit: {'; '.join(report.shortages)}.",
        f"At {report.context:,} tokens of context {_percent(report.fitting_base_share)} of the bases fit"
        + ("." if report.fitting_base_share == 1 else f", and {longest}."),
    ]
    return "\n".join([*lines, *(f"- {remedy}" for remedy in report.remedies)])


def _estimates(report: Report) -> str:
    found, proviso = report.estimates, "" if report.fits else ", if it fitted"
    lines = [f"Estimates, not measurements, for one request at R = {found.refine:g}{proviso}:"]
    for phase, speed in (("Decode", found.decode), ("Prefill", found.prefill)):
        rounded = float(f"{speed.tokens_per_s:.2g}")
        lines.append(f"- {phase}: about {rounded:g} tokens a second, limited by {speed.limit}.")
    if found.conversion_s and found.conversion_bytes:
        disk = f"{found.conversion_bytes / 1e9:.1f} GB of disk"
        lines.append(f"- Conversion: about {cost.duration(found.conversion_s)}, and {disk}.")
    return "\n".join(lines)


def _percent(share: float) -> str:
    """Rounded down: 100% means all."""
    return f"{int(100 * share)}%"


def _runs(numbers: Sequence[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
