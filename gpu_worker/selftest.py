"""What a GPU must pass before it serves: each kernel against its reference, and then the hand-off."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import torch
from torch import Tensor

from rapidmoe.gpu_worker.kernel_checks import KernelCheck, KernelChecks, worst_error
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import CpuAffinity, KvBits
from rapidmoe.shm.mailbox import Mailbox, private_mailbox
from rapidmoe.store.model_store import ModelSpec

HAND_OFF_TIMEOUT_S = 10.0
_REPLAYS = 3


def self_test(gpu: Gpu, spec: ModelSpec, kv_bits: KvBits = 16) -> str | None:
    """Raises if a result is wrong. Returns why steps have to be launched eagerly, if they do.

    In that case, this process should not use the GPU again.
    """
    trials, reference = KernelChecks(spec, kv_bits), ReferenceDevice()
    residuals = reference.experts.load_base(trials.residuals) if trials.residuals else None
    reference.cpu.add_layer(
        0, residuals, reference.experts.load_base(trials.bases), activation=spec.config.expert_shape.activation
    )
    mailbox, host = private_mailbox(trials.mailbox_shape), Host(CpuAffinity(None, (0,), own_cores=False))
    refiner = Refiner(host.stream)
    refiner.add_layer(
        0,
        host.hold_experts(trials.residuals) if trials.residuals else None,
        host.hold_experts(trials.bases),
        activation=spec.config.expert_shape.activation,
    )
    with serving(refiner, mailbox):
        with closing(Handoff(gpu, mailbox, eager=True)) as handoff:
            device = CudaDevice(gpu, handoff)
            for trial in trials:
                _check_kernel(gpu, trial, device, reference)
        if handoff.unpinned_because:
            return handoff.unpinned_because
        if os.environ.get("RAPIDMOE_EAGER", "0") not in ("", "0"):
            return "RAPIDMOE_EAGER is set"
        with closing(Handoff(gpu, mailbox, eager=False, timeout_s=HAND_OFF_TIMEOUT_S)) as handoff:
            device = CudaDevice(gpu, handoff)
            for feature, check in (("stream flags", _check_flags), ("CUDA graphs", _check_graphs)):
                try:
                    check(trials, device, reference)
                except (RapidMoEError, RuntimeError) as error:
                    with suppress(RuntimeError):  # The fault may have spoilt this process's context for good.
                        handoff.abandon_step()
                    return f"{feature} failed the self-test: {_gist(error)}"
    return None


@contextmanager
def serving(refiner: Refiner, mailbox: Mailbox, prepare: Callable[[], None] = lambda: None) -> Iterator[None]:
    """A thread stands in for the CPU worker, once it has called `prepare`."""
    refiner.add_mailbox(mailbox)
    done = threading.Event()

    def serve() -> None:
        prepare()
        while not done.is_set():
            refiner.serve(idle_s=0.05)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        mailbox.expect(False)
        thread.join()


def _check_kernel(gpu: Gpu, trial: KernelCheck, device: CudaDevice, reference: ReferenceDevice) -> None:
    expected = trial.results(reference)
    try:
        _compare(trial, trial.results(device), expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and the C compiler that it calls raise many kinds
        raise RapidMoEError(
            f"{gpu.device} failed its self-test in {trial.name}: {_gist(error)}. "
            "`rapidmoe doctor` may say why, and --gpus 0 runs on the CPU."
        ) from error


def _check_flags(trials: KernelChecks, device: CudaDevice, reference: ReferenceDevice) -> None:
    trial = trials.hand_off(2)
    _compare(trial, trial.results(device), trial.results(reference))


def _check_graphs(trials: KernelChecks, device: CudaDevice, reference: ReferenceDevice) -> None:
    """Each replay has a new input, so an answer that is read too early is the wrong one."""
    trial = trials.hand_off(2)
    x, *others = trial.uploaded(device)
    replay = device.capture(lambda: trial.run(device, x, *others)[0])
    for turn in range(_REPLAYS):
        fresh = trial.operands[0].roll(turn + 1)
        x.copy_(fresh)
        expected = trial._replace(operands=(fresh, *trial.operands[1:])).results(reference)
        _compare(trial, [device.download(replay())], expected[:1])


def _compare(trial: KernelCheck, found: list[Tensor], expected: list[Tensor]) -> None:
    if (error := worst_error(found, expected)) > trial.tolerance:
        raise RapidMoEError(f"the result is wrong, by {error:.2g} of its size where {trial.tolerance:g} is allowed")


def _gist(error: BaseException) -> str:
    while error.__cause__:  # Triton's own message begins with a place in the source
        error = error.__cause__
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
