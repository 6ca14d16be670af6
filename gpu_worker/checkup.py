"""`python -m rapidmoe.gpu_worker.checkup DEVICE` prints a `GpuCheckup` as JSON."""

import sys
import time

import msgspec
import torch
from msgspec import structs

from rapidmoe.gpu_worker.selftest import self_test
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.gpu import Gpu, explaining_memory
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.config import GroupedQuery, Latent, ModelConfig, Rope, Router
from rapidmoe.weights.served import Outline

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


def check(device: str) -> GpuCheckup:
    found = GpuCheckup(device)
    try:
        with explaining_memory("Stop what is using it."):
            gpu = Gpu(device)
            name, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
            rates = bandwidth.memory_bytes_per_s(gpu), *bandwidth.link_bytes_per_s(gpu)
            found, began = GpuCheckup(device, name, f"{major}.{minor}", *rates), time.monotonic()
            reasons = self_test(gpu, Outline(_LATENT, "neuron")), self_test(gpu, Outline(_GROUPED, "paper"), kv_bits=8)
    except RapidMoEError as error:
        return structs.replace(found, fault=str(error))
    return structs.replace(found, self_test_s=time.monotonic() - began, eager_because=reasons[0] or reasons[1])


if __name__ == "__main__":
    print(msgspec.json.encode(check(sys.argv[1])).decode())
