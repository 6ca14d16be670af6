"""Turns flags into a plan, for `rapidmoe plan` and the launcher alike, and finds what to change if it does not fit."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.inputs import PlanInputs, PlanOptions
from rapidmoe.coordinator.planner.make_plan import find_largest_kv_tokens, make_plan
from rapidmoe.launch.hardware.topology import choose_devices, discover, read_topology, within_budget
from rapidmoe.launch.model.resolve import unconverted_spec
from rapidmoe.moe.recipes import EXACT, NEURON
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Plan, gib
from rapidmoe.protocols.topology import DeviceInfo, Node, Topology
from rapidmoe.shm.frames import safe_tier_bytes
from rapidmoe.store.model_store import ModelSpec

_MAX_SUGGESTED_GPUS = 16
_FIRST_IMAGINED_GPU = 4096  # No real GPU has so high an index.


@dataclass(frozen=True, kw_only=True)
class Hardware(PlanOptions):
    """Adds to the planner's options the flags that choose the host and its devices."""

    topology: str | None = None  # It is a file or a shipped topology's name. With None, this host is discovered.
    gpus: int | None = None  # With None, all usable GPUs are taken.
    devices: Sequence[str] | None = None  # If it is given, it names each GPU worker's device, and `gpus` is ignored.
    cpus: Collection[int] | None = None  # With None, any CPU that the process may use will do.
    cores: int | None = None  # This limits how many physical cores are used, without saying which.
    memory: int | None = None  # This limits the bytes of host memory that the plan may spend.
    prefix_store_size: int | None = None  # This counts bytes. With None, the store has its default size.

    def host(self, allowed: Sequence[Node] | None = None) -> Topology:
        """Returns the launch's share of the topology that was named, or else of this host. See `discover`."""
        whole = read_topology(self.topology) if self.topology else discover(allowed=allowed)
        return within_budget(whole, cores=self.cores, memory_bytes=self.memory)


def plan_inputs(spec: ModelSpec, hardware: Hardware, host: Topology) -> PlanInputs:
    """Chooses the devices, and works out the model's sizes in memory, for the planner.

    Devices beyond the number of layers would get none, so they are left out unless the user asked for them.
    """
    devices, wants_cpu_workers = choose_devices(host, hardware.gpus, hardware.devices)
    if not hardware.gpus and hardware.devices is None:
        devices = devices[: spec.config.num_layers]
    return PlanInputs(
        model=Footprint.of(spec.with_yarn(hardware.yarn), hardware.kv_bits).with_second_stage(
            hardware.second_stage or 0
        ),
        topology=host,
        devices=devices,
        options=hardware,
        wants_cpu_workers=wants_cpu_workers and not _have_own_cores(devices, host, hardware.threads),
        safe_tier_bytes=safe_tier_bytes(),
    )


def plan_for(spec: ModelSpec, hardware: Hardware, host: Topology) -> Plan:
    """Returns the plan, whether it fits or not."""
    return make_plan(plan_inputs(spec, hardware, host))


def converted_spec(spec: ModelSpec) -> ModelSpec | None:
    """Returns the spec of the model's bundle under the `neuron` recipe, or None if it cannot be converted."""
    try:
        NEURON.check_shape(spec.config.expert_shape)
    except RapidMoEError:
        return None
    return ModelSpec.of_bundle(spec.config, NEURON.name, has_mtp=spec.mtp is not None)


def launchable_plan(model: str, spec: ModelSpec, hardware: Hardware, host: Topology) -> Plan:
    """Returns the plan if it fits. Otherwise it raises an error that lists the shortages and the remedies.

    `model` is the name that the user gave, and `spec` what it was resolved to.
    """
    plan = plan_for(spec, hardware, host)
    if plan.shortages:
        advice = "".join(f"\n- {remedy}" for remedy in remedies(model, spec, hardware, host, plan))
        raise RapidMoEError(f"The model does not fit: {'; '.join(plan.shortages)}.{advice}")
    return plan


class _Change(NamedTuple):
    """Describes a change that may make a model fit, with the flags and the model that it leads to."""

    advice: str
    hardware: Hardware
    spec: ModelSpec | None = None  # None leaves the model as it is.


def remedies(model: str, spec: ModelSpec, hardware: Hardware, host: Topology, plan: Plan) -> list[str]:
    """Returns advice for a `plan` that does not fit. Each change is planned, and is given only if it fits.

    Changes of flags come first, then another recipe for `model`, and more GPUs or host memory last.
    """
    found = []
    for change in chain(_changes_to_try(spec, hardware, host, plan), _other_recipes(model, spec, hardware)):
        changed_plan = plan_for(change.spec or spec, change.hardware, host)
        if not changed_plan.shortages:
            found.append(_as_remedy(change.advice, changed_plan))
    used_gpus = sum(worker.device != "cpu" for worker in plan.gpu_workers)
    if purchase := _more_hardware(spec, hardware, host, used_gpus):
        found.append(purchase)
    return found or ["Choose a smaller model."]


def _as_remedy(advice: str, plan: Plan) -> str:
    return f"{advice}: then it fits, with {plan.context:,} tokens of context."


def _changes_to_try(spec: ModelSpec, hardware: Hardware, host: Topology, plan: Plan) -> Iterator[_Change]:
    """Yields the changes of flags that might save memory where the plan lacks it."""
    if hardware.kv_tokens is not None:
        yield from _smaller_pools(spec, hardware, host)
    if 0 < plan.longest_context < plan.context:
        yield _Change(f"Give --context {plan.longest_context}", replace(hardware, context=plan.longest_context))
    if hardware.numa in ("local", "spread"):
        yield _Change("Give --numa auto", replace(hardware, numa="auto"))
    if hardware.second_stage:
        yield _Change("Leave out --second-stage", replace(hardware, second_stage=None))
    if hardware.draft == "mtp":
        yield _Change("Leave out --draft", replace(hardware, draft="auto"))
    if hardware.prefix_memory:
        yield _Change("Leave out --prefix-memory", replace(hardware, prefix_memory=None))
    if hardware.expert_cache is not None:
        yield _Change("Leave out --expert-cache", replace(hardware, expert_cache=None))
    if plan.transfers.chunk_rows:
        yield _Change("Give --stream-prefill off", replace(hardware, stream_prefill="off"))
    if hardware.kv_bits == 16 and (hardware.context or hardware.kv_tokens):
        yield _Change("Give --kv-bits 8", replace(hardware, kv_bits=8))
    on_gpus = [worker for worker in plan.gpu_workers if worker.device != "cpu"]
    if with_room := [worker.device for worker in on_gpus if worker.memory.fits]:
        yield _Change(f"Give --devices {','.join(with_room)}", replace(hardware, gpus=None, devices=with_room))
    if on_gpus:
        yield _Change("Give --gpus 0, to run on the CPU alone", replace(hardware, gpus=0, devices=None))


def _other_recipes(model: str, spec: ModelSpec, hardware: Hardware) -> Iterator[_Change]:
    """Yields the model under other recipes. A bundle is smaller than a Q4_K GGUF, but larger than a Q3_K one."""
    if spec.recipe is EXACT:
        if converted := converted_spec(spec):
            yield _Change("Give --recipe neuron, to serve a conversion of the GGUF", hardware, converted)
        return
    if spec.recipe is not NEURON:
        yield _Change(
            "Convert with --recipe neuron, which is smaller",
            hardware,
            ModelSpec.of_bundle(spec.config, NEURON.name, has_mtp=spec.mtp is not None),
        )
    if as_it_is := unconverted_spec(model):
        yield _Change("Give --recipe exact, to serve the GGUF as it is", replace(hardware, second_stage=None), as_it_is)


def _smaller_pools(spec: ModelSpec, hardware: Hardware, host: Topology) -> Iterator[_Change]:
    """Yields the changes that make the KV pool smaller than `--kv-tokens` asked for."""
    largest = find_largest_kv_tokens(plan_inputs(spec, hardware, host))
    if largest:
        yield _Change(f"Give --kv-tokens {largest}", replace(hardware, kv_tokens=largest))
    yield _Change("Leave out --kv-tokens", replace(hardware, kv_tokens=None))
    if not largest and hardware.context is not None:
        yield _Change("Leave out --kv-tokens and --context", replace(hardware, kv_tokens=None, context=None))


def _more_hardware(spec: ModelSpec, hardware: Hardware, host: Topology, used_gpus: int) -> str | None:
    """Suggests the fewest GPUs with which the model fits, and any host memory that would also have to be added.

    `used_gpus` counts those of the plan that did not fit. If that is 0, only memory is suggested. Returns None if
    nothing that it tries would fit.
    """
    max_gpus = min(_MAX_SUGGESTED_GPUS, spec.config.num_layers) if used_gpus else 0
    for gpus in range(used_gpus, max_gpus + 1):
        steps = []
        new_hardware = hardware
        new_host = host
        if gpus > used_gpus:
            steps.append(f"give --gpus {gpus}" if gpus <= len(host.devices) else f"have {gpus} such GPUs")
            new_hardware = replace(hardware, gpus=gpus, devices=None)
            new_host = _with_more_gpus(host, gpus - used_gpus)
        plan = plan_for(spec, new_hardware, new_host)
        if plan.host_bytes > host.free_bytes:
            if host.free_bytes == hardware.memory:
                steps.append(f"raise --memory by {gib(plan.host_bytes - host.free_bytes)}")
            else:
                steps.append(f"free or add {gib(plan.host_bytes - host.free_bytes)} of host memory")
            plan = plan_for(spec, new_hardware, structs.replace(new_host, free_bytes=plan.host_bytes))
        if steps and not plan.shortages:
            advice = ", and ".join(steps)
            return _as_remedy(advice[0].upper() + advice[1:], plan)
    return None


def _with_more_gpus(host: Topology, count: int) -> Topology:
    """Returns the host as it would be with so many more copies of its largest GPU."""
    largest = max(host.devices, key=lambda device: device.free_bytes or 0)
    copies = [structs.replace(largest, name=f"cuda:{_FIRST_IMAGINED_GPU + n}") for n in range(count)]
    return structs.replace(host, devices=(*host.devices, *copies))


def _have_own_cores(devices: Sequence[DeviceInfo], host: Topology, threads: int | None) -> bool:
    """Tells whether these are several `cpu` devices, with so few threads that none of them need share a core.

    They then refine for themselves, since a CPU worker that served them all would keep them waiting for each other.
    """
    if threads is None or len(devices) < 2 or any(device.is_gpu for device in devices):
        return False
    return all(threads * sum(device.node == node.id for device in devices) <= len(node.cpus) for node in host.nodes)
