"""The GGUF files inside a bundle, and writing any file so that it is either whole or absent."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.blocks import BlockExperts, Blocks
from rapidmoe.weights.codes import CodedExperts

Q8_0 = gguf.GGMLQuantizationType.Q8_0
UNFINISHED_SUFFIX = ".part"

StoredExperts = CodedExperts | BlockExperts

_CODED, _BLOCKS = "rapidmoe.neuron-codes", "rapidmoe.gguf-blocks"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this yields; it takes the real name only once it is safely on disk."""
    unfinished = path.with_name(path.name + UNFINISHED_SUFFIX)
    try:
        yield unfinished
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@dataclass(frozen=True)
class Part:
    """The contents of one file."""

    matrices: Mapping[str, NDArray[np.uint8]] = field(default_factory=dict)  # Q8_0 blocks, a row of them per output
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    experts: Mapping[str, StoredExperts] = field(default_factory=dict)


def quantize_matrix(matrix: NDArray[np.float32]) -> NDArray[np.uint8]:
    return np.asarray(gguf.quantize(matrix, Q8_0), np.uint8)


def dequantize_matrix(blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(gguf.dequantize(blocks, Q8_0), np.float32)


def write_part(path: Path, part: Part) -> None:
    with replacing(path) as unfinished:
        writer = gguf.GGUFWriter(unfinished, "rapidmoe")
        writer.add_custom_alignment(64)
        for name, blocks in part.matrices.items():
            writer.add_tensor(name, blocks, raw_dtype=Q8_0)
        for name, array in part.arrays.items():
            writer.add_tensor(name, array)
        for name, experts in part.experts.items():
            writer.add_string(f"rapidmoe.{name}.type", _CODED if isinstance(experts, CodedExperts) else _BLOCKS)
            for member, held in vars(experts).items():
                if isinstance(held, Blocks):
                    writer.add_tensor(f"{name}.{member}", held.data, raw_dtype=held.kind)
                else:  # GGUF has no unsigned tensors
                    writer.add_tensor(f"{name}.{member}", held.view(np.int8) if held.dtype == np.uint8 else held)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def read_part(path: Path) -> Part:
    """Read-only views of the mapped file."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: Blocks(tensor.tensor_type, np.asarray(tensor.data)) for tensor in reader.tensors}
    experts: dict[str, StoredExperts] = {}
    for key in [key for key in reader.fields if key.startswith("rapidmoe.") and key.endswith(".type")]:
        name = key.split(".")[1]
        if reader.fields[key].contents() == _BLOCKS:
            experts[name] = BlockExperts(*(tensors.pop(f"{name}.{member.name}") for member in fields(BlockExperts)))
            continue
        members: dict[str, Any] = {m.name: tensors.pop(f"{name}.{m.name}").data for m in fields(CodedExperts)}
        experts[name] = CodedExperts(
            **members | {codes: members[codes].view(np.uint8) for codes in ("gate_up", "down")}
        )
    matrices = {name: data for name, (kind, data) in tensors.items() if kind == Q8_0}
    return Part(matrices, {name: data for name, (kind, data) in tensors.items() if kind != Q8_0}, experts)
