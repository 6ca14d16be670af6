"""Formats the report of `rapidmoe plan` for a terminal."""

from collections.abc import Iterable

from rapidmoe.convert import cost
from rapidmoe.launch.reports.launch_report import describe_drafts
from rapidmoe.launch.reports.plan_report import GpuRow, NodeRow, Report
from rapidmoe.moe.recipes import RECIPES
from rapidmoe.protocols.plan import gib
from rapidmoe.protocols.printing import table, two_digits


def as_text(report: Report) -> str:
    form = f"the {report.recipe} recipe" if RECIPES[report.recipe].has_residuals else "served as it is"
    paragraphs = [
        f"{report.model}: {report.architecture}, {form}, {report.context:,} tokens of context.",
        _table([_gpu_cells(gpu, is_recurrent=report.state_slots > 0) for gpu in report.gpus]),
        _table([_node_cells(node) for node in report.nodes]),
        _pools(report),
        _host(report),
        _verdict(report),
        _estimates(report),
    ]
    if report.conversion_gain:
        paragraphs.append(report.conversion_gain.as_line())
    return "\n\n".join(paragraphs)


def _table(rows: list[dict[str, str]]) -> str:
    """Formats rows that each map the same headings to their cells."""
    return table(list(rows[0]), [list(row.values()) for row in rows])


def _gpu_cells(gpu: GpuRow, is_recurrent: bool) -> dict[str, str]:
    """Returns a GPU worker's cells by heading. Only a model with recurrent state gets the State column."""
    cells = {
        "Device": gpu.device,
        "Node": _node_name(gpu.node),
        "Layers": _ranges(gpu.layers),
        "Bases": gib(gpu.base_bytes),
        "Cached": _percent(gpu.cached_bytes / gpu.base_bytes if gpu.base_bytes else 1),
        "Other weights": gib(gpu.other_bytes),
        "KV": gib(gpu.kv_bytes),
        "State": gib(gpu.state_bytes),
        "Buffers": gib(gpu.slot_bytes + gpu.buffer_bytes),
        "Free": gib(gpu.free_bytes),
    }
    if not is_recurrent:
        del cells["State"]
    return cells


def _node_cells(node: NodeRow) -> dict[str, str]:
    return {
        "Node": _node_name(node.node),
        "Layers": _ranges(node.layers),
        "Neurons": _ranges(range(*node.neurons)),
        "Residuals": gib(node.residual_bytes),
        "Bases": gib(node.base_bytes),
        "Cores": str(node.cores),
    }


def _pools(report: Report) -> str:
    text = f"All sequences share a KV pool of {report.kv_tokens:,} tokens"
    if report.state_slots:
        text += f" and {report.state_slots} slots of recurrent state"
    if report.prefix_memory_bytes:
        text += f".\nUp to {gib(report.prefix_memory_bytes)} of host memory keeps evicted prefixes: "
        text += f"{report.prefix_memory_tokens:,} tokens"
    if report.prefix_memory_snapshots:
        text += f" and {report.prefix_memory_snapshots:,} snapshots"
    return text + "."


def _host(report: Report) -> str:
    text = f"The host needs {gib(report.host_bytes)} of {gib(report.host_free_bytes)} free. NUMA is {report.numa}."
    if report.second_stage:
        text += f"\n{report.second_stage.as_line()}"
    if report.table_bytes:
        text += f"\nTables of {gib(report.table_bytes)} stay on disk, and each token reads a few rows. Use an SSD."
    return text


def _verdict(report: Report) -> str:
    if not report.fits:
        lines = [f"It does not fit: {'; '.join(report.shortages)}."]
        lines += [f"- {remedy}" for remedy in report.remedies]
        return "\n".join(lines)
    lines = [f"It fits. The longest context that would is {report.longest_context:,} tokens."]
    partial_layers = [layer for gpu in report.gpus for layer in gpu.partial_layers]
    if partial_layers:
        cached = _percent(report.cached_share)
        lines.append(f"{cached} of the bases are cached. Layers {_ranges(partial_layers)} have misses.")
    if report.streams:
        lines.append("Long prompts may be streamed.")
    lines.append(describe_drafts(report.drafts))
    return "\n".join(lines)


def _estimates(report: Report) -> str:
    estimates = report.estimates
    proviso = "" if report.fits else ", if it fitted"
    at_refine = f" at R = {estimates.refine:g}" if RECIPES[report.recipe].has_residuals else ""
    lines = [f"Estimates, not measurements, for one request without drafts{at_refine}{proviso}:"]
    speeds = {
        "Decode": estimates.decode,
        f"Decode after {report.context:,} tokens": estimates.decode_at_context,
        "Prefill": estimates.prefill,
    }
    for phase, speed in speeds.items():
        lines.append(f"- {phase}: about {two_digits(speed.tokens_per_s)} tokens a second, limited by {speed.limit}.")
    for mode, rates in estimates.by_numa.items():
        lines.append(f"- With --numa {mode}: decode {two_digits(rates.decode)}, prefill {two_digits(rates.prefill)}.")
    if estimates.advised_numa:
        lines.append(f"- Try --numa {estimates.advised_numa}. It puts every node's memory to work on each request.")
    if estimates.conversion_s and estimates.conversion_bytes:
        disk = f"{estimates.conversion_bytes / 1e9:.1f} GB of disk"
        lines.append(f"- Conversion: about {cost.duration(estimates.conversion_s)}, and {disk}.")
    return "\n".join(lines)


def _node_name(node: int | None) -> str:
    return "any" if node is None else str(node)


def _percent(fraction: float) -> str:
    """Rounds down, so that 100% means all."""
    return f"{int(100 * fraction)}%"


def _ranges(numbers: Iterable[int]) -> str:
    """Abbreviates consecutive numbers, as in "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
