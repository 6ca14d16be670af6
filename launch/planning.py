"""From flags to a plan, for `rapidmoe plan` and the launcher alike, and what to change if it does not fit."""

from collections.abc import Iterator, Sequence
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


def remedies(config: ModelConfig, recipe: RecipeName, hardware: Hardware, host: Topology, plan: Plan) -> Iterator[str]:
    """Changes that each make it fit, as found by planning them. Failing those, what is lacking."""

    def attempt(change: str, hardware: Hardware, recipe: RecipeName = recipe, host: Topology = host) -> list[str]:
        tried = plan_for(config, recipe, hardware, host)
        return [] if tried.shortages else [f"{change}: then it fits, with {tried.context:,} tokens of context."]

    found, used = [], len(plan.gpu_workers) if plan.cpu_workers else 0
    if 0 < plan.longest_context < plan.context:
        found += attempt(f"Give --context {plan.longest_context}", replace(hardware, context=plan.longest_context))
    if hardware.numa == "local":
        found += attempt("Give --numa off", replace(hardware, numa="off"))
    if recipe != "neuron":
        found += attempt("Convert with --recipe neuron, whose residuals are smaller", hardware, "neuron")
    if host.devices and any(share.needed_bytes > share.free_bytes for share in plan.gpu_workers):
        more = structs.replace(host, devices=host.devices + host.devices[-1:] * _MOST_GPUS)
        for count in range(used + 1, min(_MOST_GPUS, config.layers) + 1):
            change = f"Give --gpus {count}" if count <= len(host.devices) else f"Have {count} such GPUs"
            if enough := attempt(change, replace(hardware, gpus=count, devices=None), host=more):
                found += enough
                break
    if used and any(share.device != "cpu" for share in plan.gpu_workers):
        found += attempt("Give --gpus 0, to run on the CPU alone", replace(hardware, gpus=0, devices=None))
    yield from found
    if plan.host_bytes > host.free_bytes:
        yield f"Free or add {gib(plan.host_bytes - host.free_bytes)} of host memory."
    elif not found:
        yield "Free some memory on the devices, or choose a smaller model."
