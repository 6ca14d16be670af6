"""`rapidmoe-launch`, from options to exit."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import NoReturn

from rapidmoe.client.repl import chat
from rapidmoe.kernels.cpu.host import instruction_set
from rapidmoe.launch.hardware.core_claims import claiming_cores
from rapidmoe.launch.hardware.preflight import check_gpus, software_lacking
from rapidmoe.launch.hardware.topology import choose_devices
from rapidmoe.launch.model import sources
from rapidmoe.launch.model.conversion import convert_model
from rapidmoe.launch.planning import Hardware, launchable_plan
from rapidmoe.launch.supervision.listener import listening, listening_for_http
from rapidmoe.launch.supervision.runtime import Serving, running
from rapidmoe.launch.supervision.supervisor import Supervisor
from rapidmoe.moe.recipes import ServedRecipe, SplitRecipe
from rapidmoe.protocols.control import WebAccess
from rapidmoe.protocols.endpoint import default_endpoint
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import CpuAffinity, Plan, gib
from rapidmoe.protocols.topology import DeviceInfo
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.model_store import ModelSpec, ModelStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    model: str | None
    recipe: ServedRecipe | None
    refine: float | None
    bind: str | None
    http: str | None
    api_key: str | None
    insecure: bool
    allow_origin: list[str]
    allow_host: list[str]
    no_prefix_reuse: bool
    hang_timeout: float
    drain_timeout: float
    chat: bool
    yes: bool


def serve(options: Options, hardware: Hardware) -> None:
    """Everything that can be refused quickly is refused before the model is fetched or loaded."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _exit)
    kernels = instruction_set()
    hardware, devices = _usable(hardware)
    endpoint, may_expose = options.bind or default_endpoint(), bool(options.api_key) or options.insecure
    with listening(endpoint, may_expose), listening_for_http(options.http, may_expose):
        pass  # only a trial: during a conversion nobody could answer there
    name = options.model or sources.default_model()
    bundle = sources.find_bundle(name, options.recipe)
    spec = bundle.spec if bundle else sources.peek(name, options.recipe)
    spec.config.checked_refine(options.refine or 0)
    eager_devices = _test_gpus(launchable_plan(spec, hardware), spec)
    model = bundle or _obtain(name, spec, devices, agreed=options.yes)
    with (
        listening(endpoint, may_expose) as listener,
        listening_for_http(options.http, may_expose) as http,
        claiming_cores(launchable_plan(model.spec, hardware), hardware.pinnable_nodes()) as plan,
    ):
        refine = _refine(model, options.refine)
        _check_rule(model, plan)
        _announce(plan, refine, kernels)
        serving = Serving(
            listener=listener,
            http=http,
            refine=refine,
            reuse=not options.no_prefix_reuse,
            api_key=options.api_key,
            web_access=WebAccess(options.allow_origin, [*options.allow_host, http.name] if http else []),
            hang_s=options.hang_timeout,
        )
        with running(model, plan, serving, eager_devices) as supervisor:
            try:
                _attend(supervisor, serving, options)
            except SystemExit:
                log.info("Stopping, once the open requests have ended or in %g s.", options.drain_timeout)
                supervisor.drain(options.drain_timeout)
                raise


def _attend(supervisor: Supervisor, serving: Serving, options: Options) -> None:
    endpoint = serving.listener.endpoint
    log.info("Ready on %s", endpoint)
    if serving.http:
        log.info("OpenAI's API is at %s/v1 and Anthropic's at %s", serving.http.endpoint, serving.http.endpoint)
    if options.chat:
        with _draining_on_hangup():
            _chat_while_watching(supervisor, endpoint, options.api_key)
    else:
        log.info("Talk to it with: rapidmoe chat%s", f" --connect {endpoint}" if options.bind else "")
        supervisor.watch()


def _test_gpus(plan: Plan, spec: ModelSpec) -> set[str]:
    """Raises if one of the plan's GPUs cannot serve. Returns those whose steps have to be launched eagerly."""
    gpus = list(dict.fromkeys(share.device for share in plan.gpu_workers if share.device != "cpu"))
    if gpus:
        log.info("Testing %s. A model's first launch also compiles its kernels.", ", ".join(gpus))
    checkups = check_gpus(gpus, spec, plan.kv_bits)
    if faults := [checkup.fault for checkup in checkups if checkup.fault]:
        raise RapidMoEError("\n".join(faults))
    reasons = {checkup.device: checkup.eager_because for checkup in checkups if checkup.eager_because}
    for device, reason in reasons.items():
        log.warning("%s will launch each kernel eagerly, which is slower, because %s.", device, reason)
    return set(reasons)


def _obtain(name: str, spec: ModelSpec, devices: list[DeviceInfo], agreed: bool) -> ModelStore:
    if not isinstance(spec.recipe, SplitRecipe):
        return sources.fetch_exact(name)
    bundle = Bundle(convert_model(name, None, spec.recipe.name, None, agreed, devices))
    _let_go_of_the_gpu()
    return bundle


def _refine(model: ModelStore, asked: float | None) -> float:
    if asked is not None and not model.spec.recipe.has_residuals:
        log.warning("--refine has no effect: under --recipe exact every expert is whole.")
    elif asked is not None:
        return model.config.checked_refine(asked)
    return model.profile().default_refine


def _check_rule(model: ModelStore, plan: Plan) -> None:
    by_neuron = model.spec.recipe.refines_neurons
    if model.profile().rule == "averaged" and by_neuron and any(gpu.partial_layers for gpu in plan.gpu_workers):
        raise RapidMoEError(
            f"{model.path} was calibrated with --rule averaged, which needs every neuron's score and so every base on "
            "its device. Run `rapidmoe calibrate` again without that flag, or make room: see `rapidmoe plan`."
        )


def _usable(hardware: Hardware) -> tuple[Hardware, list[DeviceInfo]]:
    """GPUs that the software cannot drive are an error only if they were asked for."""
    devices, cpu_workers = choose_devices(hardware.host(), hardware.gpus, hardware.devices)
    automatic = hardware.gpus is None and hardware.devices is None
    if automatic and not cpu_workers:
        log.info("Running on the CPU: no GPU was found.")
    if all(device.name == "cpu" for device in devices) or not (lack := software_lacking()):
        return hardware, devices
    if not automatic:
        raise RapidMoEError(f"Cannot use the GPUs: {lack} --gpus 0 runs on the CPU.")
    log.warning("Running on the CPU: %s", lack)
    return replace(hardware, gpus=0), []


def _let_go_of_the_gpu() -> None:
    """After a conversion on it. A CUDA context, and the memory that it takes, last as long as the program."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        log.info("Starting again, to give the GPU's memory back.")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _exit(number: int, frame: FrameType | None) -> NoReturn:
    # A terminal that closes sends SIGHUP twice, from the shell and from the kernel. The second must not end the drain.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise SystemExit(0)


@contextmanager
def _draining_on_hangup() -> Iterator[None]:
    """A chat may see its terminal close, as an error or the end of its input, before SIGHUP says so."""
    had_terminal = sys.stdin.isatty()
    try:
        yield
    finally:
        if had_terminal and not sys.stdin.isatty():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # what is still buffered would fail the exit
            _exit(signal.SIGHUP, None)


def _announce(plan: Plan, refine: float, kernels: str) -> None:
    def where(affinity: CpuAffinity) -> str:
        return f"{len(affinity.cpus)} thread{'s' * (len(affinity.cpus) > 1)}" + (
            "" if affinity.node is None else f" on node {affinity.node}"
        )

    for index, gpu in enumerate(plan.gpu_workers):
        layers = f"layers {gpu.layers[0]}-{gpu.layers[-1]}" + (" and their residuals" if gpu.residual_bytes else "")
        layers += (
            f" with {100 * gpu.memory.cached_bytes // gpu.memory.base_bytes}% of their bases"
            if gpu.partial_layers
            else ""
        )
        log.info(
            "GPU worker %d (%s): %s, %s, %s", index, gpu.device, layers, gib(gpu.weight_bytes), where(gpu.affinity)
        )
    for index, cpu in enumerate(plan.cpu_workers):
        held = [f"residuals of {len(cpu.layers)} layers"] * bool(cpu.residual_bytes)
        held += [f"bases of {len(cpu.base_layers)} layers"] * bool(cpu.base_layers)
        what = (" and ".join(held) or "nothing") + f", neurons {cpu.neurons[0]}-{cpu.neurons[1] - 1}" * (
            plan.slices > 1
        )
        log.info("CPU worker %d: %s, %s, %s", index, what, gib(cpu.weight_bytes), where(cpu.affinity))
    log.info("Context %d, refine %g, %s kernels, NUMA %s.", plan.context, refine, kernels, plan.numa)
    if plan.transfers.chunk_rows and not plan.transfers.stream_from:
        log.info("Once loaded, it times some long prompts, streamed and not. --stream-prefill off or N skips that.")
    elif (plan.transfers.stream_from or 0) >= plan.context:
        log.warning("No prompt will be streamed: --stream-prefill is longer than the context allows.")


def _chat_while_watching(supervisor: Supervisor, endpoint: str, api_key: str | None) -> None:
    """The REPL needs the main thread, for Ctrl-C. If a child dies, the watcher interrupts it with a signal."""
    failures: list[RapidMoEError] = []
    finished = os.eventfd(0)

    def watch() -> None:
        try:
            supervisor.watch(also=finished)
        except RapidMoEError as error:
            failures.append(error)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, _exit)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        chat(endpoint, api_key)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        os.eventfd_write(finished, 1)
        watcher.join()
        if failures:
            raise failures[0]
