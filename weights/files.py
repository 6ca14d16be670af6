"""The GGUF files inside a bundle, and writing any file so that it is whole or absent, by one process at a time."""

import errno
import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.blocks import BlockExperts, Blocks
from rapidmoe.weights.codes import CodedExperts
from rapidmoe.weights.parallel import fill_rows
from rapidmoe.weights.planes import ExpertSource
from rapidmoe.weights.tensor_spec import TensorSpec

log = logging.getLogger(__name__)

Q8_0 = gguf.GGMLQuantizationType.Q8_0
UNFINISHED_SUFFIX = ".part"

StoredExperts = CodedExperts | BlockExperts

_ALIGNMENT = 64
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


@contextmanager
def locked(folder: Path, if_busy: Callable[[], None]) -> Iterator[None]:
    """If another process holds the folder, calls `if_busy` and then waits."""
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
    """The contents of one file."""

    matrices: Mapping[str, NDArray[np.uint8]]  # Q8_0 blocks, a row of them per output
    arrays: Mapping[str, NDArray[Any]]
    experts: Mapping[str, ExpertSource]

    @property
    def scoring(self) -> tuple[float, float]:
        """A layer's `noise` and `rough_gain`, which only the `neuron` recipe has."""
        if "experts.noise" not in self.arrays:
            return 0.0, 1.0
        return float(self.arrays["experts.noise"][0]), float(self.arrays["experts.rough_gain"][0])


Appenders = dict[str, Callable[[NDArray[Any]], None]]


def quantize_matrix(matrix: NDArray[np.float32]) -> NDArray[np.uint8]:
    def quantize(rows: slice) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # a block of subnormals overflows, and its scale is 0 anyway
            return gguf.quantize(matrix[rows].ravel(), Q8_0)

    return fill_rows(np.empty(gguf.quant_shape_to_byte_shape(matrix.shape, Q8_0), np.uint8), quantize)


def dequantize_matrix(blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(gguf.dequantize(blocks, Q8_0), np.float32)


@contextmanager
def writing_part(path: Path, slots: Mapping[str, TensorSpec]) -> Iterator[Appenders]:
    """Yields a function for each tensor, which appends to it on disk. So no tensor need ever be whole in memory."""
    with replacing(path) as unfinished:
        _write_header(unfinished, slots)
        with unfinished.open("r+b") as file:
            sizes = [file.seek(0, os.SEEK_END), *(slot.size_bytes for slot in slots.values())]
            starts = list(accumulate(size + -size % _ALIGNMENT for size in sizes))
            places = dict(zip(slots, starts, strict=False))
            ends = {name: places[name] + slot.size_bytes for name, slot in slots.items()}

            def append(name: str, array: NDArray[Any]) -> None:
                file.seek(places[name])
                places[name] += file.write(np.ascontiguousarray(array).data)

            yield {name: partial(append, name) for name in slots}
            if wrong := [name for name in slots if places[name] != ends[name]]:
                raise ValueError(f"{', '.join(wrong)} did not get the bytes that the layout gives them")
            file.truncate(starts[-1])


def _write_header(path: Path, slots: Mapping[str, TensorSpec]) -> None:
    writer = gguf.GGUFWriter(path, "rapidmoe")
    writer.add_custom_alignment(_ALIGNMENT)
    for name, slot in slots.items():
        writer.add_tensor_info(name, slot.shape, np.dtype(np.float32), slot.size_bytes, raw_dtype=slot.kind)
        if name.endswith(".down"):
            coded = slot.kind == gguf.GGMLQuantizationType.I8
            writer.add_string(f"rapidmoe.{name.removesuffix('.down')}.type", _CODED if coded else _BLOCKS)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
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
