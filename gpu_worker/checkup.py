"""`python -m rapidmoe.gpu_worker.checkup DEVICE [MODEL]` prints a `GpuCheckup` as JSON.

MODEL is JSON too: a pair of a `ModelSpec` and the bits of the KV cache. With it, only that model's self-test runs.
Without it, the GPU's bandwidths are measured, and sample models are tested.
"""

import os
import sys
import time
from itertools import cycle

import msgspec
import torch
from msgspec import structs

from rapidmoe.gpu_worker.selftest.run import self_test
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.gpu import Gpu, explaining_memory
from rapidmoe.layers.common.samples import SAMPLE_CONFIGS
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import KvBits
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.kinds import Kind

_FORMATS: tuple[tuple[RecipeName, KvBits], ...] = (("neuron", 16), ("paper", 8))
# Between them, these use every kernel for a bundle, and one type of each family that only a GGUF has.
_SAMPLES: tuple[tuple[ModelSpec, KvBits], ...] = (
    *((ModelSpec(config, recipe), kv_bits) for config, (recipe, kv_bits) in zip(SAMPLE_CONFIGS, cycle(_FORMATS))),
    (ModelSpec(SAMPLE_CONFIGS[0], "exact", kinds=((Kind.IQ2_XXS, Kind.F16, Kind.MXFP4),)), 16),
)


def check_for_model(device: str, spec: ModelSpec, kv_bits: KvBits) -> GpuCheckup:
    """Runs the self-test on the kernels that one model uses, with any MTP head."""
    gpu = Gpu(device)
    reason = self_test(gpu, spec, kv_bits)
    if spec.mtp and not reason:  # No more can be run in this process after a failed capture.
        reason = self_test(gpu, spec.mtp, kv_bits)
    return GpuCheckup(device, eager_because=reason)


def check_thoroughly(device: str) -> GpuCheckup:
    """Measures a GPU and tests the sample models. After a fault, the result keeps what was measured before it."""
    gpu = Gpu(device)
    major, minor = torch.cuda.get_device_capability(device)
    checkup = GpuCheckup(device, torch.cuda.get_device_name(device), capability=f"{major}.{minor}")
    try:
        checkup = structs.replace(checkup, memory_bytes_per_s=bandwidth.memory_bytes_per_s(gpu))
        upload, download = bandwidth.link_bytes_per_s(gpu)
        checkup = structs.replace(checkup, upload_bytes_per_s=upload, download_bytes_per_s=download)
        began = time.monotonic()
        reason = _test_samples(gpu)
    except RapidMoEError as error:
        return structs.replace(checkup, fault=str(error))
    return structs.replace(checkup, self_test_s=time.monotonic() - began, eager_because=reason)


def _test_samples(gpu: Gpu) -> str | None:
    """Self-tests each sample model. Returns the first reason found why CUDA graphs cannot be used, or else None."""
    for spec, kv_bits in _SAMPLES:
        reason = self_test(gpu, spec, kv_bits)
        if reason:
            return reason
    return None


def main(device: str, model_json: str | None = None) -> GpuCheckup:
    """Checks a GPU, and reports a fault in the result instead of raising it."""
    try:
        with explaining_memory("Stop what is using it."):
            if model_json is None:
                return check_thoroughly(device)
            spec, kv_bits = msgspec.json.decode(model_json, type=tuple[ModelSpec, KvBits])
            return check_for_model(device, spec, kv_bits)
    except RapidMoEError as error:
        return GpuCheckup(device, fault=str(error))


if __name__ == "__main__":
    print(msgspec.json.encode(main(*sys.argv[1:])).decode(), flush=True)
    os._exit(0)  # After a fault of the GPU, torch may abort while the interpreter shuts down.
