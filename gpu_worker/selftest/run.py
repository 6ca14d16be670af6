"""Runs the self-test: first each kernel against the reference, and then the hand-off to the CPU."""

import os
from contextlib import closing, suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.cpu_worker.store import ExpertStore
from rapidmoe.cpu_worker.thread import serving
from rapidmoe.gpu_worker.selftest.check import KernelCheck, worst_error
from rapidmoe.gpu_worker.selftest.suite import KernelChecks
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
    """Compares a GPU's kernels for one model with the reference, and raises if a result is wrong.

    It returns None if the GPU can replay steps as CUDA graphs. Otherwise it returns the reason why steps have to run
    eagerly, one kernel at a time, and this process should not use the GPU again.
    """
    checks = KernelChecks(spec, kv_bits)
    activation = spec.config.activation
    bases = checks.experts.bases
    residuals = checks.experts.residuals
    reference = ReferenceDevice()
    reference_residuals = [reference.experts.load_base(stage) for stage in residuals]
    reference.cpu.add_layer(0, reference_residuals, bases=reference.experts.load_base(bases), activation=activation)
    store = ExpertStore(Host(CpuAffinity(node=None, cpus=(0,), own_cores=False)), activation)
    store.add_layer(0, residuals, bases)
    mailbox = private_mailbox(checks.experts.mailbox_shape)

    with serving(store.refiner, mailbox):
        with closing(Handoff(gpu, mailbox, eager=True)) as handoff:
            device = CudaDevice(gpu, handoff)
            for check in checks:
                _check_kernel(gpu, check, device, reference)
        if handoff.unpinned_because:
            return handoff.unpinned_because
        if os.environ.get("RAPIDMOE_EAGER", "0") not in ("", "0"):
            return "RAPIDMOE_EAGER is set"
        return _check_replay_support(gpu, mailbox, checks, reference)


def _check_replay_support(gpu: Gpu, mailbox: Mailbox, checks: KernelChecks, reference: ReferenceDevice) -> str | None:
    """Tries stream flags and then CUDA graphs. Returns a description of the first that fails, or else None."""
    with closing(Handoff(gpu, mailbox, eager=False, timeout_s=HAND_OFF_TIMEOUT_S)) as handoff:
        device = CudaDevice(gpu, handoff)
        for feature, check_feature in (("stream flags", _check_flags), ("CUDA graphs", _check_graphs)):
            try:
                check_feature(checks, device, reference)
            except (RapidMoEError, RuntimeError) as error:
                with suppress(RuntimeError):  # The fault may have spoilt this process's context for good.
                    handoff.abandon_step()
                return f"{feature} failed the self-test: {_root_cause(error)}"
    return None


def _check_kernel(gpu: Gpu, check: KernelCheck, device: CudaDevice, reference: ReferenceDevice) -> None:
    """Runs a check on both devices. Any failure on the GPU but a lack of memory becomes an error for the user."""
    expected = check.results(reference)
    try:
        _compare(check, check.results(device), expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, and the C compiler that it calls, raise many kinds.
        raise RapidMoEError(
            f"{gpu.device} failed its self-test in {check.name}: {_root_cause(error)}. "
            "`rapidmoe doctor` may say why, and --gpus 0 runs on the CPU."
        ) from error


def _check_flags(checks: KernelChecks, device: CudaDevice, reference: ReferenceDevice) -> None:
    """Checks a request to the CPU in which the CUDA stream itself sets the mailbox's flag and waits for the answer."""
    check = checks.experts.hand_off(2)
    _compare(check, check.results(device), check.results(reference))


def _check_graphs(checks: KernelChecks, device: CudaDevice, reference: ReferenceDevice) -> None:
    """Records a request to the CPU in a CUDA graph, with the copies and the top-k of a decode step, and replays it.

    Each replay gets a new input, so that an answer that is read too early is a wrong one.
    """
    check = checks.experts.hand_off(2)
    x, *others = check.uploaded(device)
    pinned = device.pinned(x.nbytes).view(x.dtype).view(x.shape)
    temperatures = device.upload(torch.ones(len(x)))

    def step() -> list[NDArray[Any]]:
        out = check.run(device, device.upload(pinned), *others)[0]
        return device.download_later([out, device.candidates(out, temperatures).logits])

    replay = device.capture(step)
    for shift in range(1, _REPLAYS + 1):
        fresh = pinned.copy_(check.operands[0].roll(shift))
        expected, *_ = check._replace(operands=(fresh, *check.operands[1:])).results(reference)
        out, largest = map(torch.from_numpy, replay())
        device.synchronize()
        _compare(check, [out, largest.sort(descending=True).values], [expected, expected.topk(largest.shape[1]).values])


def _compare(check: KernelCheck, found: list[Tensor], expected: list[Tensor]) -> None:
    error = worst_error(found, expected)
    if error > check.tolerance:
        raise RapidMoEError(f"the result is wrong, by {error:.2g} of its size where {check.tolerance:g} is allowed")


def _root_cause(error: BaseException) -> str:
    """Returns the first line of the innermost error, because Triton's outer message only points into the source."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
