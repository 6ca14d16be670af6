"""Reads the header of a GGUF file that may be damaged, or still on a server.

The `gguf` package's reader needs the whole file on disk, trusts its counts, and takes ten seconds over a vocabulary.
"""

import os
import struct
from pathlib import Path
from typing import IO, Any, NamedTuple

import gguf
from gguf import GGUFValueType as Type

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.tensors import FP8, TYPES, StoredTensor

_MAX_HEADER_BYTES = 128 << 20  # the largest vocabularies take about 15 MB
_READ_BYTES = 1 << 20
_FORMATS = {
    Type.UINT8: "B",
    Type.UINT16: "H",
    Type.UINT32: "I",
    Type.UINT64: "Q",
    Type.FLOAT32: "f",
    Type.FLOAT64: "d",
    Type.INT8: "b",
    Type.INT16: "h",
    Type.INT32: "i",
    Type.INT64: "q",
    Type.BOOL: "?",
}
_KINDS = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: list[StoredTensor]


def read_header(file: IO[bytes], path: Path) -> Header:
    """Every tensor that it returns has a known type, and lies within the file."""
    cursor = _Cursor(file, path)
    if (magic := cursor.take(min(4, cursor.size))) != b"GGUF":
        what = "a Git LFS pointer, not the weights. Run `git lfs pull`" if magic == b"vers" else "not a GGUF file"
        raise RapidMoEError(f"{path} is {what}.")
    if (version := cursor.number("I")) not in (2, 3):
        raise RapidMoEError(f"{path} is GGUF version {version}. Supported: versions 2 and 3, little-endian.")
    tensor_count, value_count = cursor.count("tensors", 24), cursor.count("keys", 13)
    values = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(value_count)}
    entries = [(cursor.text(), cursor.shape(), cursor.number("I"), cursor.number("Q")) for _ in range(tensor_count)]
    if len(values) < value_count:
        raise cursor.damaged("a key appears twice")
    if type(alignment := values.get("general.alignment", 32)) is not int or alignment < 1:
        raise cursor.damaged(f"its general.alignment is {alignment!r}")

    start, tensors = cursor.place + -cursor.place % alignment, []
    for name, shape, number, offset in entries:
        if (kind := _KINDS.get(number, f"number {number}")) not in TYPES:
            raise RapidMoEError(
                f"{name} in {path} has the type {kind}, which is not supported; nor are ik_llama.cpp's own types. "
                f"Supported: {', '.join(known for known in TYPES if known != FP8)}."
            )
        tensor = StoredTensor(name, path, start + offset, kind, shape)
        if shape[-1] % TYPES[kind][0]:
            raise cursor.damaged(f"the rows of {name} are not whole blocks of {kind}")
        if (end := tensor.offset + tensor.rows * tensor.row_bytes) > cursor.size:
            raise cursor.damaged(f"it has {cursor.size:,} bytes, and {name} ends at {end:,}")
        tensors.append(tensor)
    return Header(values, tensors)


class _Cursor:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.size = file.seek(0, os.SEEK_END)
        self.place = file.seek(0)
        self._file, self._path = file, path
        self._end = min(self.size, _MAX_HEADER_BYTES)
        self._data = bytearray()

    def take(self, size: int) -> bytearray:
        first, self.place = self.place, self.place + size
        if len(self._data) < self.place <= self._end:
            self._data += self._file.read(max(self.place - len(self._data), _READ_BYTES))
        if self.place > len(self._data):
            raise self.damaged("its header does not end")
        return self._data[first : self.place]

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, what: str, least_bytes: int) -> int:
        if (count := int.from_bytes(self.take(8), "little")) * least_bytes > self._end - self.place:
            raise self.damaged(f"its header claims {count:,} {what}, for which it has no room")
        return count

    def text(self) -> str:
        return self.take(self.count("bytes of text", 1)).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        """In torch's order."""
        if not 1 <= (axes := self.number("I")) <= 4:
            raise self.damaged(f"a tensor has {axes:,} axes")
        return tuple(reversed(self.numbers("Q", axes)))

    def value(self, kind: int) -> Any:
        if kind != Type.ARRAY:
            return self.text() if kind == Type.STRING else self.number(self._format(kind))
        if (kind := self.number("I")) == Type.STRING:
            return [self.text() for _ in range(self.count("strings", 8))]
        return self.numbers(self._format(kind), self.count("numbers", 1))

    def damaged(self, how: str) -> RapidMoEError:
        return RapidMoEError(f"{self._path} is truncated or damaged: {how}. Download it again.")

    def _format(self, kind: int) -> str:
        if kind not in _FORMATS:
            raise self.damaged(f"a value has the type {kind}")
        return _FORMATS[Type(kind)]
