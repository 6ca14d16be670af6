"""Times one random MoE layer of a large model's shapes. docs/internals/gpu-check.md explains the figures."""

import argparse
import os
import sys
from collections.abc import Iterator

import torch

import expert_timings
import layer_timings
import refiner_timings
import type_timings
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.launch.hardware.preflight import check_gpus
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.blocks import Q4_K
from sizes import SIZES

_GPU_BENCHMARKS = {"experts": expert_timings.tables, "layer": layer_timings.tables, "types": type_timings.tables}
_DEVICE = "cuda:0"


def _print_each(tables: Iterator[str]) -> None:
    for table in tables:
        print(f"{table}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=[*_GPU_BENCHMARKS, "refiner"])
    parser.add_argument("model")
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--size", choices=SIZES, required=True)
    arguments = parser.parse_args()
    sizes = SIZES[arguments.size]
    config = sizes.models[arguments.model]
    if arguments.subject == "types":  # It times a GGUF's types, whatever the other parts' recipe is.
        spec = ModelSpec(config, "exact", kinds=((Q4_K, Q4_K, Q4_K),) * len(config.moe_layers))
    else:
        spec = ModelSpec.of_bundle(config, arguments.recipe)
    torch.set_num_threads(1)
    print(f"{arguments.model}'s shapes ({arguments.size}), under the {spec.recipe} recipe.")
    if arguments.subject == "refiner":
        _print_each(refiner_timings.tables(spec, sizes))
        return

    (checkup,) = check_gpus([_DEVICE], spec)
    if checkup.fault and not os.environ.get("RAPIDMOE_EAGER"):
        sys.exit(checkup.fault)
    # RAPIDMOE_EAGER marks the retry after a failure. It goes on despite a fault, as a wrong kernel can still be timed.
    eager_because = checkup.fault or checkup.eager_because
    if eager_because:
        print(f"Kernels are launched eagerly: {eager_because}\n")
    else:
        print("Decode steps are replayed from graphs.\n")
    benchmark = _GPU_BENCHMARKS[arguments.subject]
    _print_each(benchmark(Gpu(_DEVICE), spec, sizes, eager=bool(eager_because)))


if __name__ == "__main__":
    main()
