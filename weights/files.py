"""Reads and writes the GGUF files inside a bundle, and writes any file atomically and under a lock."""

import errno
import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.blocks import BlockExperts, DenseMatrix, QuantMatrix
from rapidmoe.weights.codes import CodedExperts
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import ExpertSource
from rapidmoe.weights.tensor_spec import TensorSpec

log = logging.getLogger(__name__)

UNFINISHED_SUFFIX = ".part"

StoredExperts = CodedExperts | BlockExperts
Appenders = dict[str, Callable[[NDArray[Any]], None]]  # The keys are the tensors' names.

ALIGNMENT_BYTES = 64
_ARCHITECTURE = "rapidmoe"
# The header's key `rapidmoe.base.type` or `rapidmoe.residual.type` has one of these values.
_CODED_FORMAT = "rapidmoe.neuron-codes"
_BLOCK_FORMAT = "rapidmoe.gguf-blocks"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. The file takes its real name only once it is safely on disk."""
    unfinished = path.with_name(path.name + UNFINISHED_SUFFIX)
    unfinished.unlink(missing_ok=True)  # In a downloaded folder it may be a link, which must not be written through.
    try:
        yield unfinished
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, if_busy: Callable[[], None]) -> Iterator[None]:
    """Holds an exclusive lock on a folder. If another process has it, this calls `if_busy` and then waits."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if_busy()
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            log.warning("The disk of %s has no locks. Do not write there from two commands at once.", folder)
        yield
    finally:
        os.close(fd)


@dataclass(frozen=True)
class Part:
    """Holds the tensors of one of a bundle's files, by name."""

    matrices: Mapping[str, DenseMatrix]  # These are for `linear`.
    arrays: Mapping[str, NDArray[Any]]  # These are not quantized. Norms and routers are among them.
    experts: Mapping[str, ExpertSource]  # The key is "base" or "residual".


@contextmanager
def writing_part(path: Path, specs: Mapping[str, TensorSpec]) -> Iterator[Appenders]:
    """Writes one of a bundle's GGUF files, with the tensors in `specs`.

    It yields a function for each tensor that appends an array's bytes to it on disk, so that no tensor need be whole in
    memory. The file takes its name on leaving, provided that every tensor has received exactly its size.
    """
    with replacing(path) as unfinished:
        _write_header(unfinished, specs)
        with unfinished.open("r+b") as file:
            positions: dict[str, int] = {}
            ends: dict[str, int] = {}
            file_bytes = _aligned(file.seek(0, os.SEEK_END))
            for name, spec in specs.items():
                positions[name] = file_bytes
                ends[name] = file_bytes + spec.size_bytes
                file_bytes = _aligned(ends[name])

            def append(name: str, array: NDArray[Any]) -> None:
                file.seek(positions[name])
                positions[name] += file.write(np.ascontiguousarray(array).data)

            yield {name: partial(append, name) for name in specs}

            wrong_size = [name for name in specs if positions[name] != ends[name]]
            if wrong_size:
                raise ValueError(f"{', '.join(wrong_size)} did not get the bytes that the layout gives them")
            file.truncate(file_bytes)


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT_BYTES


def part_metadata(specs: Mapping[str, TensorSpec]) -> dict[str, str | int]:
    """Returns every key and value in the header of a bundle's file that has these tensors."""
    return {"general.architecture": _ARCHITECTURE, "general.alignment": ALIGNMENT_BYTES, **_expert_formats(specs)}


def _expert_formats(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """Returns the keys and values that name the format of any bases or residuals among the tensors."""
    return {
        f"rapidmoe.{name.removesuffix('.down')}.type": _CODED_FORMAT if spec.kind == Kind.I8 else _BLOCK_FORMAT
        for name, spec in specs.items()
        if name.endswith(".down")
    }


def _write_header(path: Path, specs: Mapping[str, TensorSpec]) -> None:
    """Writes a GGUF header that lists the tensors, and records the format of any bases or residuals among them."""
    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    writer.add_custom_alignment(ALIGNMENT_BYTES)
    for name, spec in specs.items():
        # `raw_dtype` is the real type. Passing float32 as well keeps the writer from taking the shape to count bytes.
        raw_dtype = gguf.GGMLQuantizationType(spec.kind)
        writer.add_tensor_info(name, spec.shape, np.dtype(np.float32), spec.size_bytes, raw_dtype=raw_dtype)
    for key, expert_format in _expert_formats(specs).items():
        writer.add_string(key, expert_format)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def read_part(path: Path) -> Part:
    """Maps one of a bundle's GGUF files into memory, and returns read-only views of its tensors."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}

    experts: dict[str, StoredExperts] = {}
    for key, field in reader.fields.items():
        if key.startswith("rapidmoe.") and key.endswith(".type"):
            name = key.removeprefix("rapidmoe.").removesuffix(".type")
            pop_experts = _pop_block_experts if field.contents() == _BLOCK_FORMAT else _pop_coded_experts
            experts[name] = pop_experts(tensors, name)

    matrices = {}
    arrays = {}
    for name, tensor in tensors.items():
        if tensor.data.dtype == np.uint8:  # The reader gives quantized tensors, and only those, as plain bytes.
            matrices[name] = _as_matrix(tensor, columns=int(tensor.shape[0]))  # GGUF lists the columns first.
        else:
            arrays[name] = np.asarray(tensor.data)
    return Part(matrices=matrices, arrays=arrays, experts=experts)


def _as_matrix(tensor: gguf.ReaderTensor, columns: int) -> QuantMatrix:
    return QuantMatrix(kind=Kind(tensor.tensor_type), data=np.asarray(tensor.data), columns=columns)


def _pop_block_experts(tensors: dict[str, gguf.ReaderTensor], name: str) -> BlockExperts:
    """Removes from `tensors` the gate, up and down of `name`, "base" or "residual", and returns them as experts."""
    gate, up, down = (tensors.pop(f"{name}.{projection}") for projection in ("gate", "up", "down"))
    # A file's shapes count the padding of the columns, so the true sizes come from the rows. GGUF lists those second.
    width = int(gate.shape[1])
    hidden = int(down.shape[1])
    return BlockExperts(gate=_as_matrix(gate, hidden), up=_as_matrix(up, hidden), down=_as_matrix(down, width))


def _pop_coded_experts(tensors: dict[str, gguf.ReaderTensor], name: str) -> CodedExperts:
    """Removes from `tensors` the codes, scales and codebook of `name`, "base" or "residual", and returns them."""

    def pop(member: str) -> NDArray[Any]:
        return np.asarray(tensors.pop(f"{name}.{member}").data)

    return CodedExperts(
        codebook=pop("codebook"),
        gate_up=pop("gate_up").view(np.uint8),
        gate_up_scales=pop("gate_up_scales"),
        down=pop("down").view(np.uint8),
        down_scales=pop("down_scales"),
    )
