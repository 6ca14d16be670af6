"""`rapidmoe-launch`, from options to exit."""

import logging
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NoReturn

from rapidmoe.client.repl import chat
from rapidmoe.coordinator.placement import Footprint, NumaMode, gib, make_plan
from rapidmoe.kernels.cpu.host import instruction_set
from rapidmoe.launch import sources
from rapidmoe.launch.listener import listening
from rapidmoe.launch.runtime import running
from rapidmoe.launch.supervisor import Supervisor
from rapidmoe.launch.topology import choose_devices, discover, read_topology
from rapidmoe.protocols.endpoint import default_endpoint
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Plan, Seat
from rapidmoe.weights.bundle import RecipeName

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    model: str | None
    gpus: int | None
    devices: list[str] | None
    numa: NumaMode
    topology: Path | None
    recipe: RecipeName | None
    refine: float | None
    threads: int | None
    context: int | None
    bind: str | None
    api_key: str | None
    insecure: bool
    chat: bool
    yes: bool


def serve(options: Options) -> None:
    """Everything that can be refused quickly is refused before the model is fetched or loaded."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _exit)
    kernels = instruction_set()
    topology = read_topology(options.topology) if options.topology else discover()
    devices, cpu_workers = choose_devices(topology, options.gpus, options.devices)
    endpoint, may_expose = options.bind or default_endpoint(), bool(options.api_key) or options.insecure
    with listening(endpoint, may_expose):
        pass  # only a trial: during a conversion nobody could answer there
    bundle = sources.obtain_bundle(options.model or sources.default_model(), options.recipe, options.yes)
    with listening(endpoint, may_expose) as listener:
        profile = bundle.profile()
        refine = bundle.config.checked_refine(profile.default_refine if options.refine is None else options.refine)
        plan = make_plan(
            Footprint.of(bundle),
            topology,
            devices,
            numa=options.numa,
            threads=options.threads,
            context=options.context,
            cpu_workers=cpu_workers,
        )
        _announce(plan, refine, kernels)
        with running(bundle, plan, listener, refine, options.api_key) as supervisor:
            log.info("Ready on %s", listener.endpoint)
            if options.chat:
                _chat_while_watching(supervisor, listener.endpoint, options.api_key)
            else:
                log.info("Talk to it with: rapidmoe chat%s", f" --connect {listener.endpoint}" if options.bind else "")
                supervisor.watch()


def _exit(number: int, frame: FrameType | None) -> NoReturn:
    raise SystemExit(0)


def _announce(plan: Plan, refine: float, kernels: str) -> None:
    def where(seat: Seat) -> str:
        return f"{len(seat.cpus)} threads" + ("" if seat.node is None else f" on node {seat.node}")

    for index, gpu in enumerate(plan.gpu_workers):
        layers = f"layers {gpu.layers[0]}-{gpu.layers[-1]}" + (" and their residuals" if gpu.cpu_worker is None else "")
        log.info("GPU worker %d (%s): %s, %s, %s", index, gpu.device, layers, gib(gpu.weight_bytes), where(gpu.seat))
    for index, cpu in enumerate(plan.cpu_workers):
        log.info(
            "CPU worker %d: residuals of %d layers, %s, %s",
            index,
            len(cpu.layers),
            gib(cpu.weight_bytes),
            where(cpu.seat),
        )
    log.info("Context %d, refine %g, %s kernels, NUMA %s.", plan.context, refine, kernels, plan.numa)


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
