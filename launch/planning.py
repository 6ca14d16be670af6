"""From flags to a plan, for `rapidmoe plan` and the launcher alike, and what to change if it does not fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.placement import PlanOptions, make_plan
from rapidmoe.launch.hardware.topology import allowed_nodes, choose_devices, discover, read_topology
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Plan, gib
from rapidmoe.protocols.topology import Node, Topology
from rapidmoe.store.model_store import ModelSpec

_MOST_GPUS = 16


@dataclass(frozen=True, kw_only=True)
class Hardware(PlanOptions):
    """What the user asked of the host."""

    topology: str | None = None
    gpus: int | None = None
    devices: Sequence[str] | None = None

    def host(self) -> Topology:
        return read_topology(self.topology) if self.topology else discover()

    def pinnable_nodes(self) -> Sequence[Node]:
        """Returns the nodes with every core that a thread may be pinned to. A CPU quota limits only how many are."""
        return self.host().nodes if self.topology else allowed_nodes()


def plan_for(spec: ModelSpec, hardware: Hardware, host: Topology) -> Plan:
    devices, cpu_workers = choose_devices(host, hardware.gpus, hardware.devices)
    if hardware.gpus is None and hardware.devices is None:
        devices = devices[: spec.config.layers]
    return make_plan(Footprint.of(spec, hardware.kv_bits), host, devices, hardware, cpu_workers)


def launchable_plan(spec: ModelSpec, hardware: Hardware) -> Plan:
    plan = plan_for(spec, hardware, host := hardware.host())
    if plan.shortages:
        changes = "".join(f"\n- {change}" for change in remedies(spec, hardware, host, plan))
        raise RapidMoEError(f"The model does not fit: {'; '.join(plan.shortages)}.{changes}")
    return plan


def remedies(spec: ModelSpec, hardware: Hardware, host: Topology, plan: Plan) -> list[str]:
    """Changes that each make it fit, as found by planning them. Flags come before purchases."""

    def attempt(change: str, hardware: Hardware, spec: ModelSpec = spec, host: Topology = host) -> list[str]:
        tried = plan_for(spec, hardware, host)
        return [] if tried.shortages else [f"{change}: then it fits, with {tried.context:,} tokens of context."]

    found, cards = [], [share for share in plan.gpu_workers if share.device != "cpu"]
    if 0 < plan.longest_context < plan.context:
        found += attempt(f"Give --context {plan.longest_context}", replace(hardware, context=plan.longest_context))
    if hardware.numa in ("local", "spread"):
        found += attempt("Give --numa auto", replace(hardware, numa="auto"))
    if hardware.expert_cache is not None:
        found += attempt("Leave out --expert-cache", replace(hardware, expert_cache=None))
    if plan.transfers.chunk_rows:
        found += attempt("Give --stream-prefill off", replace(hardware, stream_prefill="off"))
    if hardware.kv_bits == 16 and hardware.context:
        found += attempt("Give --kv-bits 8", replace(hardware, kv_bits=8))
    if spec.recipe != "neuron":
        found += attempt("Convert with --recipe neuron, which is smaller", hardware, ModelSpec(spec.config, "neuron"))
    if roomy := [share.device for share in cards if share.needed_bytes <= share.free_bytes]:
        found += attempt(f"Give --devices {','.join(roomy)}", replace(hardware, gpus=None, devices=roomy))
    if cards:
        found += attempt("Give --gpus 0, to run on the CPU alone", replace(hardware, gpus=0, devices=None))
    return found + _more_hardware(spec, hardware, host, len(cards)) or ["Choose a smaller model."]


def _more_hardware(spec: ModelSpec, hardware: Hardware, host: Topology, used: int) -> list[str]:
    """The fewest GPUs that would do, with the host memory that they lack."""
    largest = max(host.devices, key=lambda device: device.free_bytes or 0) if used else None
    for count in range(used, min(_MOST_GPUS, spec.config.layers) + 1 if used else 1):
        added = [structs.replace(largest, name=f"cuda:{4096 + n}") for n in range(count - used)] if largest else []
        more = replace(hardware, gpus=count, devices=None) if added else hardware
        tried = plan_for(spec, more, bigger := structs.replace(host, devices=(*host.devices, *added)))
        if (lacking := tried.host_bytes - host.free_bytes) > 0:
            tried = plan_for(spec, more, structs.replace(bigger, free_bytes=tried.host_bytes))
        gpus = f"give --gpus {count}" if count <= len(host.devices) else f"have {count} such GPUs"
        changes = [gpus] * bool(added) + [f"free or add {gib(lacking)} of host memory"] * (lacking > 0)
        if changes and not tried.shortages:
            text = ", and ".join(changes)
            return [f"{text[0].upper()}{text[1:]}: then it fits, with {tried.context:,} tokens of context."]
    return []
