"""Compares the importance-weighted error of our IQ1_M, Q2_K and Q4_K quantizers with llama.cpp's, on real experts.

python benchmarks/quantizers.py --libggml PATH/libggml-base.so
"""

import argparse
import ctypes
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from rapidmoe.convert.blocks import quantize_blocks
from rapidmoe.convert.host import local_host
from rapidmoe.convert.observe import ObservedExpert, ObservedExperts, SourcePass
from rapidmoe.convert.paper import importance, mean_squares
from rapidmoe.convert.texts import WINDOW_TOKENS, calibration_sequences, pick_evenly
from rapidmoe.kernels.cpu._native import Stream
from rapidmoe.launch.model.sources import DEFAULT_MODEL, fetch
from rapidmoe.models.common.source import SourceModel
from rapidmoe.protocols.printing import table
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K, QuantMatrix
from rapidmoe.weights.quant_types import QUANT_TYPES

CALIBRATION_SEQUENCES = 16


class Case(NamedTuple):
    """Holds one matrix to quantize, and the importance of each of its columns."""

    quant_type: GGMLQuantizationType
    name: str
    matrix: Tensor
    importance: Tensor


class Errors(NamedTuple):
    """Holds both quantizers' relative errors on one matrix."""

    ours: float
    llama_cpp: float


def cases_of(stream: Stream, observed: ObservedExperts, expert: ObservedExpert) -> list[Case]:
    """Returns one expert's matrices, with the types that the `paper` recipe and its evaluation quantize them to."""
    gate, up, down = expert.gate, expert.up, expert.down
    input_importance, activation_importance = importance(observed, expert, mean_squares(observed))
    gate_residual = gate - torch.from_numpy(quantize_blocks(stream, IQ1_M, gate, input_importance).dequantize())
    return [
        Case(quant_type=IQ1_M, name="up", matrix=up, importance=input_importance),
        Case(quant_type=IQ1_M, name="down", matrix=down, importance=activation_importance),
        Case(quant_type=Q2_K, name="gate's residual", matrix=gate_residual, importance=input_importance),
        Case(quant_type=Q4_K, name="down", matrix=down, importance=activation_importance),
    ]


def quantize_with_llama_cpp(libggml: ctypes.CDLL, case: Case) -> QuantMatrix:
    matrix = case.matrix.contiguous()
    rows, columns = matrix.shape
    data = np.zeros((rows, QUANT_TYPES[case.quant_type].row_bytes(columns)), np.uint8)
    first_value = 0
    libggml.ggml_quantize_chunk(
        int(case.quant_type),
        ctypes.c_void_p(matrix.data_ptr()),
        ctypes.c_void_p(data.ctypes.data),
        ctypes.c_int64(first_value),
        ctypes.c_int64(rows),
        ctypes.c_int64(columns),
        ctypes.c_void_p(case.importance.data_ptr()),
    )
    return QuantMatrix(kind=case.quant_type, data=data, columns=columns)


def weighted_error(case: Case, quantized: QuantMatrix) -> float:
    """Returns the importance-weighted squared error, relative to the matrix's own weighted square."""
    error = case.matrix - torch.from_numpy(quantized.dequantize())
    return float((error.square() * case.importance).sum() / (case.matrix.square() * case.importance).sum())


def summary_cells(errors: list[Errors]) -> list[str]:
    """Returns both mean errors, their ratio, and the ratio on the matrix where ours is worst."""
    ours = np.mean([error.ours for error in errors])
    llama_cpp = np.mean([error.llama_cpp for error in errors])
    worst_ratio = max(error.ours / error.llama_cpp for error in errors)
    return [f"{ours:.4g}", f"{llama_cpp:.4g}", f"{ours / llama_cpp:.3f}", f"{worst_ratio:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--libggml", required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()

    libggml = ctypes.CDLL(args.libggml)
    stream = local_host().stream
    model = SourceModel(fetch(args.model))
    config = model.config
    sequences = calibration_sequences(model.source.tokenizer(), path=None, max_positions=WINDOW_TOKENS)
    source_pass = SourcePass(model, pick_evenly(sequences, CALIBRATION_SEQUENCES))

    errors_by_case: dict[tuple[str, str], list[Errors]] = defaultdict(list)
    for layer in range(config.num_layers):
        with source_pass.running(layer) as observed:
            if observed is None:  # This layer has no experts.
                continue
            # One expert of each layer is enough.
            expert = next(expert for expert in observed if expert.number == layer % config.num_experts)
        for case in cases_of(stream, observed, expert):
            ours = quantize_blocks(stream, case.quant_type, case.matrix, case.importance)
            theirs = quantize_with_llama_cpp(libggml, case)
            errors = Errors(ours=weighted_error(case, ours), llama_cpp=weighted_error(case, theirs))
            errors_by_case[case.quant_type.name, case.name].append(errors)

    rows = [[type_name, name, *summary_cells(errors)] for (type_name, name), errors in errors_by_case.items()]
    print(table(["Type", "Tensor", "RapidMoE", "llama.cpp", "Ratio", "Worst tensor's ratio"], rows))


if __name__ == "__main__":
    main()
