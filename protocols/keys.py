"""Reads a model's small files, and checks their keys against a table. Every error names the file and the key."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import read_text

# Each key maps to the type of its value, or to an `Only`.
KeyTable = Mapping[str, Any]

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
SizeOrZero = Annotated[int, Meta(ge=0, le=1 << 24)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
LayerCount = Annotated[int, Meta(ge=1, le=256)]
RopeTheta = Annotated[float, Meta(gt=1, le=1e30)]


class Only:
    """Marks a key that is not implemented. It is accepted if it is empty, or has one of these harmless values."""

    def __init__(self, *harmless: object) -> None:
        self.harmless = harmless


def read_keys(
    values: Mapping[str, Any], table: KeyTable, where: object, prefix: str = "", strict: bool = False
) -> dict[str, Any]:
    """Returns the values of the table's keys, which are looked up under `prefix`, as the table's types.

    Unless `strict`, a number or a boolean may be written as a string. As in transformers, null is false for a `bool`,
    and otherwise counts as no value.
    """
    found: dict[str, Any] = {}
    for name, kind in table.items():
        key = prefix + name
        if key not in values:
            continue
        value = values[key]
        if isinstance(kind, Only):
            _require_harmless(key, value, kind, where)
        elif value is not None:
            found[name] = _converted(key, value, kind, where, strict)
        elif kind is bool:
            found[name] = False
    return found


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """Returns a file's JSON object, which is empty if an `optional` file is missing."""
    if optional and not path.exists():
        return {}
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise RapidMoEError(f"{path} is not a JSON object: {error}") from None
    if not isinstance(values, dict):
        raise RapidMoEError(f"{path} is not a JSON object: it holds {values!r:.80}")
    return values


def _converted(key: str, value: object, kind: Any, where: object, strict: bool) -> Any:
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise RapidMoEError(f"{where} has an impossible value for {key}, {value!r:.80}. {error}.") from None


def _require_harmless(key: str, value: object, only: Only, where: object) -> None:
    if value in (None, "", [], {}, *only.harmless):
        return
    remedy = f"Supported: {', '.join(map(repr, only.harmless))}" if only.harmless else "The key must be left out"
    raise RapidMoEError(f"In {where}, {key} {value!r:.80} is not supported. {remedy}.")
