"""Reads the header of a GGUF file that may be damaged, or still on a server.

The `gguf` package's reader needs the whole file on disk, trusts its counts, and takes ten seconds over a vocabulary.
"""

import os
import struct
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, NamedTuple

from gguf import GGUFValueType

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.foreign_kinds import describe_foreign_kind
from rapidmoe.weights.kinds import MODEL_KINDS, Kind, block_size
from rapidmoe.weights.tensor_spec import TensorSpec
from rapidmoe.weights.tensors import StoredTensor

_MAX_HEADER_BYTES = 128 << 20  # The largest vocabularies take about 15 MB.
_READ_BYTES = 1 << 20
_DEFAULT_ALIGNMENT = 32
_MAX_AXES = 4
_LENGTH_BYTES = 8  # A string or an array begins with its length.
# An entry takes at least this much of the header, which bounds the counts that a header may claim.
_MIN_TENSOR_BYTES = 24
_MIN_KEY_BYTES = 13
_MIN_STRING_BYTES = 8
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.UINT16: "H",
    GGUFValueType.UINT32: "I",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.INT8: "b",
    GGUFValueType.INT16: "h",
    GGUFValueType.INT32: "i",
    GGUFValueType.INT64: "q",
    GGUFValueType.BOOL: "?",
}


class Header(NamedTuple):
    """Holds a file's metadata by key, and where its tensors are stored."""

    values: dict[str, Any]
    tensors: list[StoredTensor]


class _TensorInfo(NamedTuple):
    """Holds a tensor's entry in the header, unchecked."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # It counts from the start of the tensors' data.


def read_header(file: IO[bytes], path: Path, kinds: Collection[Kind] = MODEL_KINDS) -> Header:
    """Parses and checks a header. Every tensor that it returns has one of the `kinds`, and lies within the file."""
    reader = _Reader(file, path)
    _check_magic_and_version(reader)
    tensor_count = reader.count("tensors", _MIN_TENSOR_BYTES)
    key_count = reader.count("keys", _MIN_KEY_BYTES)
    values = {}
    for _ in range(key_count):
        key = reader.string()
        values[key] = reader.value()
    infos = [reader.tensor_info() for _ in range(tensor_count)]
    if len(values) < key_count:
        raise reader.damaged("a key appears twice")

    alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise reader.damaged(f"its general.alignment is {alignment!r}")
    padding_bytes = -reader.position % alignment
    data_start = reader.position + padding_bytes
    return Header(values=values, tensors=[_checked_tensor(reader, info, data_start, kinds) for info in infos])


def _check_magic_and_version(reader: "_Reader") -> None:
    magic = reader.take(min(4, reader.file_bytes))
    if magic == b"vers":  # Such a pointer is a text file that begins with "version".
        raise RapidMoEError(f"{reader.path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if magic != b"GGUF":
        raise RapidMoEError(f"{reader.path} is not a GGUF file.")
    version = reader.number("I")
    if version not in (2, 3):
        raise RapidMoEError(f"{reader.path} is GGUF version {version}. Supported: versions 2 and 3, little-endian.")


def _checked_tensor(reader: "_Reader", info: _TensorInfo, data_start: int, kinds: Collection[Kind]) -> StoredTensor:
    """Locates a tensor in the file, whose data begins at `data_start`. Raises if its type or its size is wrong."""
    if info.type_id not in kinds:
        raise RapidMoEError(
            f"{info.name} in {reader.path} has the type {describe_foreign_kind(info.type_id)}, which is not supported. "
            f"Supported: {', '.join(kind.name for kind in kinds)}."
        )
    kind = Kind(info.type_id)
    if info.shape[-1] % block_size(kind).weights:
        raise reader.damaged(f"the rows of {info.name} are not whole blocks of {kind.name}")
    tensor = StoredTensor(
        name=info.name, path=reader.path, offset=data_start + info.offset, kind=kind.name, shape=info.shape
    )
    end = tensor.offset + TensorSpec(kind, info.shape).size_bytes
    if end > reader.file_bytes:
        raise reader.damaged(f"it has {reader.file_bytes:,} bytes, and {info.name} ends at {end:,}")
    return tensor


class _Reader:
    """Reads a header's fields in order. It reads ahead in large chunks, since each read may be a network request."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.path = path
        self.file_bytes = file.seek(0, os.SEEK_END)
        self.position = file.seek(0)
        self._file = file
        self._limit = min(self.file_bytes, _MAX_HEADER_BYTES)
        self._buffer = bytearray()  # It holds all that has been read of the file.

    def take(self, size_bytes: int) -> bytearray:
        """Returns the next bytes and moves past them. Raises if they lie beyond the file or the largest header."""
        start = self.position
        self.position += size_bytes
        if len(self._buffer) < self.position <= self._limit:
            self._buffer += self._file.read(max(self.position - len(self._buffer), _READ_BYTES))
        if self.position > len(self._buffer):
            raise self.damaged("its header does not end")
        return self._buffer[start : self.position]

    def numbers(self, struct_code: str, count: int) -> list[Any]:
        """Reads `count` little-endian numbers, whose type is given as a format character of the `struct` module."""
        return list(struct.unpack(f"<{count}{struct_code}", self.take(count * struct.calcsize(struct_code))))

    def number(self, struct_code: str) -> Any:
        return self.numbers(struct_code, 1)[0]

    def count(self, what: str, min_item_bytes: int) -> int:
        """Reads how many items follow, and raises if that many could not fit in the header.

        `what` names the items in the error, and `min_item_bytes` is the least that one of them takes.
        """
        count = int.from_bytes(self.take(_LENGTH_BYTES), "little")
        if count * min_item_bytes > self._limit - self.position:
            raise self.damaged(f"its header claims {count:,} {what}, for which it has no room")
        return count

    def string(self) -> str:
        return self.take(self.count("bytes of text", 1)).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """Reads an array of strings. A vocabulary has very many, so one that is whole in the buffer costs no call."""
        buffer = self._buffer
        texts = []
        for _ in range(count):
            start = self.position + _LENGTH_BYTES
            end = start + int.from_bytes(buffer[self.position : start], "little")
            if end <= len(buffer):
                texts.append(buffer[start:end].decode(errors="replace"))
                self.position = end
            else:
                texts.append(self.string())
        return texts

    def value(self) -> Any:
        """Reads a value's type and then the value: a number, a string, or an array of either."""
        value_type = self.number("I")
        if value_type == GGUFValueType.STRING:
            return self.string()
        if value_type != GGUFValueType.ARRAY:
            return self.number(self._struct_code(value_type))
        item_type = self.number("I")
        if item_type == GGUFValueType.STRING:
            return self.strings(self.count("strings", _MIN_STRING_BYTES))
        return self.numbers(self._struct_code(item_type), self.count("numbers", 1))

    def tensor_info(self) -> _TensorInfo:
        name = self.string()
        axes = self.number("I")
        if not 1 <= axes <= _MAX_AXES:
            raise self.damaged(f"a tensor has {axes:,} axes")
        shape = tuple(reversed(self.numbers("Q", axes)))  # GGUF lists the axes in the reverse of torch's order.
        type_id = self.number("I")
        offset = self.number("Q")
        return _TensorInfo(name=name, shape=shape, type_id=type_id, offset=offset)

    def damaged(self, how: str) -> RapidMoEError:
        return RapidMoEError(f"{self.path} is truncated or damaged: {how}. Download it again.")

    def _struct_code(self, value_type: int) -> str:
        if value_type not in _STRUCT_CODES:
            raise self.damaged(f"a value has the type {value_type}")
        return _STRUCT_CODES[GGUFValueType(value_type)]
