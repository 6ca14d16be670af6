"""Reads a model's settings, and checks their keys against a table. Every error names the file and the key."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import read_text

# A key table maps each key to the type of its value, or to an `Only`.
KeyTable = Mapping[str, Any]

# These types bound the values in a key table, so that a damaged file is refused before anything is allocated for it.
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
    """Looks up each of the table's keys under `prefix`, and returns the values found, converted to the table's types.

    Unless `strict` is set, a number or a boolean may be written as a string. As in transformers, null is false for a
    `bool`, and otherwise counts as no value. `where` is what an error calls the file that the values come from.
    """
    found: dict[str, Any] = {}
    for name, expected in table.items():
        key = prefix + name
        if key not in values:
            continue
        value = values[key]
        if isinstance(expected, Only):
            _require_harmless(key, value, expected, where)
        elif value is not None:
            found[name] = _converted(key, value, expected, where=where, strict=strict)
        elif expected is bool:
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


def _converted(key: str, value: object, value_type: Any, *, where: object, strict: bool) -> Any:
    try:
        return msgspec.convert(value, value_type, strict=strict)
    except msgspec.ValidationError as error:
        raise RapidMoEError(f"{where} has an impossible value for {key}, {value!r:.80}. {error}.") from None


def _require_harmless(key: str, value: object, only: Only, where: object) -> None:
    """Raises unless the value of an unimplemented key is empty or one that `only` allows. `where` names the file."""
    if value in (None, "", [], {}) or value in only.harmless:
        return
    supported = ", ".join(repr(harmless) for harmless in only.harmless)
    remedy = f"Supported: {supported}" if supported else "The key must be left out"
    raise RapidMoEError(f"In {where}, {key} {value!r:.80} is not supported. {remedy}.")
