"""What `rapidmoe plan` prints (docs/planning.md)."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from msgspec import Struct

from rapidmoe.convert import cost
from rapidmoe.coordinator.planner.numa import NumaMode
from rapidmoe.coordinator.planner.speed import Speed, estimate
from rapidmoe.launch.hardware.topology import choose_devices
from rapidmoe.launch.model import sources
from rapidmoe.launch.planning import Hardware, plan_for, remedies
from rapidmoe.layers.config import ModelConfig
from rapidmoe.moe.profile import first_refine
from rapidmoe.moe.recipes import ServedRecipe
from rapidmoe.protocols.plan import CpuAffinity, Plan, gib
from rapidmoe.protocols.printing import printable, table


class GpuRow(Struct, frozen=True):
    device: str
    node: int | None
    layers: Sequence[int]
    partial_layers: Sequence[int]
    base_bytes: int
    cached_bytes: int
    other_bytes: int
    kv_bytes: int
    slot_bytes: int
    buffer_bytes: int
    free_bytes: int


class NodeRow(Struct, frozen=True):
    node: int | None
    layers: Sequence[int]
    neurons: tuple[int, int]
    residual_bytes: int
    base_bytes: int
    cores: int


class Rates(Struct, frozen=True):
    decode: float
    prefill: float


class Estimates(Struct, frozen=True):
    refine: float
    decode: Speed
    prefill: Speed
    by_numa: dict[str, Rates]
    conversion_s: float | None
    conversion_bytes: int | None


class Report(Struct, frozen=True):
    model: str
    architecture: str
    recipe: ServedRecipe
    fits: bool
    shortages: Sequence[str]
    remedies: Sequence[str]
    context: int
    longest_context: int
    cached_share: float
    streams: bool
    gpus: list[GpuRow]
    nodes: list[NodeRow]
    numa: str
    host_bytes: int
    host_free_bytes: int
    estimates: Estimates


def make_report(model: str, recipe: ServedRecipe | None, refine: float | None, hardware: Hardware) -> Report:
    host, bundle = hardware.host(), sources.find_bundle(model, recipe)
    config, recipe, _ = spec = bundle.spec if bundle else sources.peek(model, recipe)
    if refine is None:
        refine = bundle.profile().default_refine if bundle else first_refine(config.top_k)
    config.checked_refine(refine)
    plan = plan_for(spec, hardware, host)
    shares, cores = plan.gpu_workers, sum(len(node.cpus) for node in host.nodes)
    conversion: tuple[float, int] | tuple[None, None] = None, None
    if not bundle and recipe != "exact":
        conversion = cost.conversion_seconds(config, recipe, cores), cost.conversion_bytes(config, recipe)

    def speeds(of: Plan) -> tuple[Speed, Speed]:
        devices = choose_devices(host, hardware.gpus, hardware.devices)[0][: len(shares)]
        return estimate(spec, of, host, devices, refine, 1), estimate(spec, of, host, devices, refine, of.step_rows)

    modes: Sequence[NumaMode] = ("local", "spread") if sum(bool(node.cpus) for node in host.nodes) > 1 else ()
    others = {mode: plan_for(spec, replace(hardware, numa=mode, context=plan.context), host) for mode in modes}
    by_numa: dict[str, Rates] = {
        mode: Rates(*(each.tokens_per_s for each in speeds(of))) for mode, of in others.items() if not of.shortages
    }
    return Report(
        model=printable(model),
        architecture=config.architecture,
        recipe=recipe,
        fits=not plan.shortages,
        shortages=plan.shortages,
        remedies=remedies(spec, hardware, host, plan) if plan.shortages else [],
        context=plan.context,
        longest_context=plan.longest_context,
        cached_share=sum(each.cached_bytes for each in shares) / sum(each.base_bytes for each in shares),
        streams=plan.transfers.chunk_rows > 0,
        gpus=[
            GpuRow(
                *(each.device, each.affinity.node, each.layers, list(each.partial), each.base_bytes, each.cached_bytes),
                *(each.other_bytes, each.kv_bytes, each.slot_bytes, each.buffer_bytes, each.free_bytes),
            )
            for each in shares
        ],
        nodes=_node_rows(plan, config),
        numa=plan.numa,
        host_bytes=plan.host_bytes,
        host_free_bytes=host.free_bytes,
        estimates=Estimates(config.top_k if recipe == "exact" else refine, *speeds(plan), by_numa, *conversion),
    )


def _node_rows(plan: Plan, config: ModelConfig) -> list[NodeRow]:
    def row(
        affinity: CpuAffinity, layers: Sequence[int], neurons: tuple[int, int], residuals: int, bases: int
    ) -> NodeRow:
        routed = [layer for layer in layers if layer in config.moe_layers]
        return NodeRow(affinity.node, routed, neurons, residuals, bases, len(set(affinity.cpus)))

    return [row(c.affinity, c.layers, c.neurons, c.residual_bytes, c.base_bytes) for c in plan.cpu_workers] or [
        row(gpu.affinity, gpu.layers, (0, config.expert_width), gpu.residual_bytes, 0) for gpu in plan.gpu_workers
    ]


def as_text(report: Report) -> str:
    def place(node: int | None) -> str:
        return "any" if node is None else str(node)

    gpus = table(
        ["Device", "Node", "Layers", "Bases", "Cached", "Other weights", "KV", "Buffers", "Free"],
        (
            [
                *(each.device, place(each.node), _runs(each.layers), gib(each.base_bytes)),
                _percent(each.cached_bytes / each.base_bytes if each.base_bytes else 1),
                *map(gib, (each.other_bytes, each.kv_bytes, each.slot_bytes + each.buffer_bytes, each.free_bytes)),
            ]
            for each in report.gpus
        ),
    )
    nodes = table(
        ["Node", "Layers", "Neurons", "Residuals", "Bases", "Cores"],
        (
            [
                *(place(each.node), _runs(each.layers), _runs(range(*each.neurons))),
                *(gib(each.residual_bytes), gib(each.base_bytes), str(each.cores)),
            ]
            for each in report.nodes
        ),
    )
    host = f"The host needs {gib(report.host_bytes)} of {gib(report.host_free_bytes)} free. NUMA is {report.numa}."
    title = f"{report.model}: {report.architecture}, the {report.recipe} recipe, {report.context:,} tokens of context."
    return "\n\n".join([title, gpus, nodes, host, _verdict(report), _estimates(report)])


def _verdict(report: Report) -> str:
    if not report.fits:
        lines = [f"It does not fit: {'; '.join(report.shortages)}.", *(f"- {remedy}" for remedy in report.remedies)]
        return "\n".join(lines)
    lines = [f"It fits. The longest context that would is {report.longest_context:,} tokens."]
    if partial := [layer for gpu in report.gpus for layer in gpu.partial_layers]:
        lines.append(f"{_percent(report.cached_share)} of the bases are cached. Layers {_runs(partial)} have misses.")
    return "\n".join(lines + ["Long prompts may be streamed."] * report.streams)


def _estimates(report: Report) -> str:
    found, proviso = report.estimates, "" if report.fits else ", if it fitted"
    lines = [f"Estimates, not measurements, for one request at R = {found.refine:g}{proviso}:"]
    for phase, speed in (("Decode", found.decode), ("Prefill", found.prefill)):
        lines.append(f"- {phase}: about {_rounded(speed.tokens_per_s)} tokens a second, limited by {speed.limit}.")
    for mode, rates in found.by_numa.items():
        lines.append(f"- With --numa {mode}: decode {_rounded(rates.decode)}, prefill {_rounded(rates.prefill)}.")
    if found.conversion_s and found.conversion_bytes:
        disk = f"{found.conversion_bytes / 1e9:.1f} GB of disk"
        lines.append(f"- Conversion: about {cost.duration(found.conversion_s)}, and {disk}.")
    return "\n".join(lines)


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):g}"


def _percent(share: float) -> str:
    """Rounded down: 100% means all."""
    return f"{int(100 * share)}%"


def _runs(numbers: Sequence[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
