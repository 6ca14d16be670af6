"""`python -m rapidmoe.gpu_worker.checkup DEVICE [MODEL]` prints a `GpuCheckup` as JSON.

MODEL is JSON too: an `ModelSpec` and the bits of the KV cache.
"""

import os
import sys
import time

import msgspec
import torch
from msgspec import structs

from rapidmoe.gpu_worker.selftest import self_test
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.gpu import Gpu, explaining_memory
from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.config import GroupedQuery, Latent, ModelConfig, Rope
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import KvBits
from rapidmoe.store.model_store import ModelSpec

# Between them, and with a recipe each, they take every kernel that serves a bundle.
_GROUPED = ModelConfig(
    architecture="test",
    layers=1,
    hidden=1024,
    heads=16,
    attention=GroupedQuery(1, 128),
    attention_scale=1,
    rope=Rope(1e4),
    router=Router(4),
    experts=16,
    expert_width=256,
    vocab_size=1,
    max_positions=1,
    norm_eps=1,
)
_LATENT = structs.replace(
    _GROUPED, attention=Latent(0, 512, 128, 64, 128), router=Router(4, sigmoid=True, groups=4, kept_groups=2)
)


def check_for_model(device: str, spec: ModelSpec, kv_bits: KvBits) -> GpuCheckup:
    return GpuCheckup(device, eager_because=self_test(Gpu(device), spec, kv_bits))


def check_thoroughly(device: str) -> GpuCheckup:
    gpu = Gpu(device)
    major, minor = torch.cuda.get_device_capability(device)
    found = GpuCheckup(device, torch.cuda.get_device_name(device), capability=f"{major}.{minor}")
    try:
        found = structs.replace(found, memory_bytes_per_s=bandwidth.memory_bytes_per_s(gpu))
        upload, download = bandwidth.link_bytes_per_s(gpu)
        found = structs.replace(found, upload_bytes_per_s=upload, download_bytes_per_s=download)
        began = time.monotonic()
        reason = self_test(gpu, ModelSpec(_LATENT, "neuron")) or self_test(gpu, ModelSpec(_GROUPED, "paper"), kv_bits=8)
    except RapidMoEError as error:
        return structs.replace(found, fault=str(error))
    return structs.replace(found, self_test_s=time.monotonic() - began, eager_because=reason)


def main(device: str, model: str | None = None) -> GpuCheckup:
    try:
        with explaining_memory("Stop what is using it."):
            if model is None:
                return check_thoroughly(device)
            return check_for_model(device, *msgspec.json.decode(model, type=tuple[ModelSpec, KvBits]))
    except RapidMoEError as error:
        return GpuCheckup(device, fault=str(error))


if __name__ == "__main__":
    print(msgspec.json.encode(main(*sys.argv[1:])).decode(), flush=True)
    os._exit(0)  # After a fault of the GPU, torch may abort while the interpreter shuts down.
