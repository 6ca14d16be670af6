"""Formats what `rapidmoe doctor` has found."""

from rapidmoe.launch.reports.doctor import Findings, NodeCheckup
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.plan import gib
from rapidmoe.protocols.printing import table

_NODE_COLUMNS = ["Node", "Cores", "Memory", "Read", "GPUs"]
_GPU_COLUMNS = ["Device", "Name", "Capability", "Memory copy", "From the host", "To the host", "Self-test"]


def as_text(findings: Findings) -> str:
    sections = [_summary(findings), table(_NODE_COLUMNS, map(_node_row, findings.nodes))]
    if findings.gpus:
        sections.append(table(_GPU_COLUMNS, map(_gpu_row, findings.gpus)))
    notes = [f"Fault: {fault}" for fault in findings.faults]
    notes += [f"Advice: {advice}" for advice in findings.advice]
    sections.append("\n".join(notes) or "Nothing to change.")
    return "\n\n".join(sections)


def _summary(findings: Findings) -> str:
    versions = [f"{name} {version}" if version else f"no {name}" for name, version in findings.versions.items()]
    return (
        f"{', '.join(versions)}.\n"
        f"CPU kernels: {findings.instruction_set}, of {', '.join(findings.instruction_sets)}. "
        f"{gib(findings.free_bytes)} of memory are free."
    )


def _node_row(node: NodeCheckup) -> list[str]:
    return [str(node.id), str(node.cores), gib(node.memory_bytes), _rate(node.read_bytes_per_s), ", ".join(node.gpus)]


def _gpu_row(gpu: GpuCheckup) -> list[str]:
    return [
        gpu.device,
        gpu.name,
        gpu.capability,
        _rate(gpu.memory_bytes_per_s),
        _rate(gpu.upload_bytes_per_s),
        _rate(gpu.download_bytes_per_s),
        _self_test_result(gpu),
    ]


def _self_test_result(gpu: GpuCheckup) -> str:
    if gpu.fault:
        return "failed"
    launch_mode = "eager" if gpu.eager_because else "graphs"
    return f"passed in {gpu.self_test_s:.0f} s, {launch_mode}"


def _rate(bytes_per_s: float | None) -> str:
    return f"{bytes_per_s / 1e9:.1f} GB/s" if bytes_per_s else "-"
