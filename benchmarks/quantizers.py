"""Importance-weighted error of the IQ1_M, Q2_K and Q4_K quantizers beside llama.cpp's, on a real model's experts.

python benchmarks/quantizers.py --libggml PATH/libggml-base.so
"""

import argparse
import ctypes
from collections import defaultdict

import numpy as np
import torch

from rapidmoe.convert.blocks import quantize_blocks
from rapidmoe.convert.host import local_host
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.paper import importance
from rapidmoe.convert.texts import calibration_sequences, evenly
from rapidmoe.launch.model.sources import DEFAULT_MODEL, fetch
from rapidmoe.models.common.source import SourceModel
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K, QuantMatrix
from rapidmoe.weights.quant_types import QUANT_TYPES


def peer_blocks(library, kind, matrix, weights):
    rows, columns = matrix.shape
    matrix, data = matrix.contiguous(), np.zeros((rows, QUANT_TYPES[kind].row_bytes(columns)), np.uint8)
    source, out, counts = map(ctypes.c_void_p, (matrix.data_ptr(), data.ctypes.data, weights.data_ptr()))
    library.ggml_quantize_chunk(int(kind), source, out, *map(ctypes.c_int64, (0, rows, columns)), counts)
    return QuantMatrix(kind=kind, data=data, columns=columns)


def weighted_error(matrix, blocks, weights):
    missed = matrix - torch.from_numpy(blocks.dequantize())
    return float((missed.square() * weights).sum() / (matrix.square() * weights).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--libggml", required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()

    library, stream, model = ctypes.CDLL(args.libggml), local_host().stream, SourceModel(fetch(args.model))
    config, errors = model.config, defaultdict(list)
    source = SourcePass(model, evenly(calibration_sequences(model.source.tokenizer(), None, 512), 16))
    for layer in range(config.layers):  # one expert of each
        if not (observed := source.run(layer)):
            continue
        expert = layer % config.experts
        (gate, up, down), (of_x, of_h) = (
            observed.read(expert),
            (w[expert] for w in importance(config.expert_shape, observed)),
        )
        left = gate - torch.from_numpy(quantize_blocks(stream, IQ1_M, gate, of_x).dequantize())
        for kind, name, matrix, weights in (
            (IQ1_M, "up", up, of_x),
            (IQ1_M, "down", down, of_h),
            (Q2_K, "gate's residual", left, of_x),
            (Q4_K, "down", down, of_h),
        ):
            both = quantize_blocks(stream, kind, matrix, weights), peer_blocks(library, kind, matrix, weights)
            errors[kind.name, name].append([weighted_error(matrix, blocks, weights) for blocks in both])

    print("| Type | Tensor | RapidMoE | llama.cpp | Ratio | Worst tensor's ratio |\n|-|-|-|-|-|-|")
    for (kind, name), pairs in errors.items():
        ours, theirs = np.array(pairs).T
        ratios = f"{ours.mean() / theirs.mean():.3f} | {(ours / theirs).max():.3f}"
        print(f"| {kind} | {name} | {ours.mean():.4g} | {theirs.mean():.4g} | {ratios} |")


if __name__ == "__main__":
    main()
