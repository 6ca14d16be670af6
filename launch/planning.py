"""From flags to a plan, for `rapidmoe plan` and the launcher alike, and what to change if it does not fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from rapidmoe.coordinator.footprint import Footprint
from rapidmoe.coordinator.placement import NumaMode, gib, make_plan
from rapidmoe.launch.topology import choose_devices, discover, read_topology
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Plan
from rapidmoe.protocols.topology import Topology
from rapidmoe.weights.bundle import RecipeName
from rapidmoe.weights.config import ModelConfig

_MOST_GPUS = 16


@dataclass(frozen=True)
class Hardware:
    """What the user asked of the host."""

    topology: str | None = None
    gpus: int | None = None
    devices: Sequence[str] | None = None
    numa: NumaMode = "auto"
    threads: int | None = None
    context: int | None = None

    def host(self) -> Topology:
        return read_topology(self.topology) if self.topology else discover()


def plan_for(config: ModelConfig, recipe: RecipeName, hardware: Hardware, host: Topology) -> Plan:
    devices, cpu_workers = choose_devices(host, hardware.gpus, hardware.devices)
    if hardware.gpus is None and hardware.devices is None:
        devices = devices[: config.layers]
    return make_plan(
        Footprint.of(config, recipe),
        host,
        devices,
        numa=hardware.numa,
        threads=hardware.threads,
        context=hardware.context,
        cpu_workers=cpu_workers,
    )


def launchable_plan(config: ModelConfig, recipe: RecipeName, hardware: Hardware) -> Plan:
    plan = plan_for(config, recipe, hardware, host := hardware.host())
    if plan.shortages:
        changes = "".join(f"\n- {change}" for change in remedies(config, recipe, hardware, host, plan))
        raise RapidMoEError(f"The model does not fit: {'; '.join(plan.shortages)}.{changes}")
    return plan


def remedies(config: ModelConfig, recipe: RecipeName, hardware: Hardware, host: Topology, plan: Plan) -> list[str]:
    """Changes that each make it fit, as found by planning them. Flags come before purchases."""

    def attempt(change: str, hardware: Hardware, recipe: RecipeName = recipe, host: Topology = host) -> list[str]:
        tried = plan_for(config, recipe, hardware, host)
        return [] if tried.shortages else [f"{change}: then it fits, with {tried.context:,} tokens of context."]

    found, cards = [], [share for share in plan.gpu_workers if share.device != "cpu"]
    if 0 < plan.longest_context < plan.context:
        found += attempt(f"Give --context {plan.longest_context}", replace(hardware, context=plan.longest_context))
    if hardware.numa == "local":
        found += attempt("Give --numa off", replace(hardware, numa="off"))
    if recipe != "neuron":
        found += attempt("Convert with --recipe neuron, whose residuals are smaller", hardware, "neuron")
    if roomy := [share.device for share in cards if share.needed_bytes <= share.free_bytes]:
        found += attempt(f"Give --devices {','.join(roomy)}", replace(hardware, gpus=None, devices=roomy))
    if cards:
        found += attempt("Give --gpus 0, to run on the CPU alone", replace(hardware, gpus=0, devices=None))
    return found + _more_hardware(config, recipe, hardware, host, len(cards)) or ["Choose a smaller model."]


def _more_hardware(config: ModelConfig, recipe: RecipeName, hardware: Hardware, host: Topology, used: int) -> list[str]:
    """The fewest GPUs that would do, with the host memory that they lack."""
    largest = max(host.devices, key=lambda device: device.free_bytes or 0) if used else None
    for count in range(used, min(_MOST_GPUS, config.layers) + 1 if used else 1):
        added = [structs.replace(largest, name=f"cuda:{4096 + n}") for n in range(count - used)] if largest else []
        ample = structs.replace(host, free_bytes=1 << 60, devices=(*host.devices, *added))
        tried = plan_for(config, recipe, replace(hardware, gpus=count, devices=None) if added else hardware, ample)
        gpus = f"give --gpus {count}" if count <= len(host.devices) else f"have {count} such GPUs"
        lacking = tried.host_bytes - host.free_bytes
        changes = [gpus] * bool(added) + [f"free or add {gib(lacking)} of host memory"] * (lacking > 0)
        if changes and not tried.shortages:
            text = ", and ".join(changes)
            return [f"{text[0].upper()}{text[1:]}: then it fits, with {tried.context:,} tokens of context."]
    return []
