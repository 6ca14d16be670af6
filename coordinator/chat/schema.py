"""Resolves a JSON schema to the values that it allows. Both the tool-call parser and the grammar ask here."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# A schema that names no type still means the one that its keywords apply to.
KEYWORDS_BY_TYPE = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "additionalProperties", "patternProperties", "required"},
}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# Hand-written schemas often use Python's names, or capitals.
_SYNONYMS = {"integer": "number", "int": "number", "float": "number", "str": "string", "bool": "boolean"}
_SYNONYMS |= {"list": "array", "dict": "object"}


def type_of(value: object) -> str:
    """Returns the JSON type of a value. Integers count as numbers, since their spelling tells them apart."""
    return _TYPE_NAMES.get(type(value), "null")


@dataclass(frozen=True)
class Values:
    """A set of JSON values: all those of some types, and some literals."""

    types: frozenset[str] = frozenset()
    literals: frozenset[tuple[str, str]] = frozenset()  # Each is its type and its JSON.

    def __contains__(self, value: object) -> bool:
        return type_of(value) in self.types or _literal(value) in self.literals

    @staticmethod
    def union(parts: "Collection[Values]") -> "Values":
        types = frozenset(name for part in parts for name in part.types)
        return Values(types, frozenset(literal for part in parts for literal in part.literals))

    def __and__(self, other: "Values") -> "Values":
        ours = {literal for literal in self.literals if literal[0] in other.types or literal in other.literals}
        theirs = {literal for literal in other.literals if literal[0] in self.types}
        return Values(self.types & other.types, frozenset(ours | theirs))

    @property
    def all_types(self) -> frozenset[str]:
        """Returns the types of which it has any value."""
        return self.types | {kind for kind, _ in self.literals}

    @property
    def bare_literals(self) -> list[str]:
        """Returns the literals as they stand in a tag: strings without quotes, and the others as JSON."""
        return sorted(json.loads(text) if kind == "string" else text for kind, text in self.literals)


class Parameters:
    """A tool's parameters, however their schema is put together from `$ref`, `allOf`, `anyOf` and `oneOf`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._values: dict[str, Values | None] = {}

    @cached_property
    def properties(self) -> dict[str, Any]:
        """Returns each parameter's schema. One that several parts declare gets the first of them."""
        found: dict[str, Any] = {}
        for part in self.parts(self._root):
            found |= {name: schema for name, schema in _mapping(part, "properties").items() if name not in found}
        return found

    def required(self) -> set[str]:
        """Returns the parameters that every call must have."""
        parts = self.parts(self._root, ("allOf",))
        return {name for part in parts for name in _sequence(part, "required") if isinstance(name, str)}

    def values(self, name: str) -> Values | None:
        """Returns what one parameter may be, or None if the schema does not say."""
        if name not in self._values:
            resolved: dict[int, Values | None] = {}

            def declared(part: Schema) -> Values | None:
                if name in _mapping(part, "properties"):
                    return self._combine(part["properties"][name], _own_values, resolved)
                # A client's pattern could take for ever to match, so the name may be under any of them.
                others = [*_mapping(part, "patternProperties").values(), part.get("additionalProperties")]
                return _any_of([self._combine(other, _own_values, resolved) for other in others])

            self._values[name] = self._combine(self._root, declared, {})
        return self._values[name]

    def parts(self, schema: object, through: tuple[str, ...] = ("allOf", "anyOf", "oneOf")) -> Iterator[Schema]:
        """Yields a schema and, once each, all those that it is put together from."""
        seen: set[int] = set()
        pending = [schema]
        while pending:
            part = pending.pop()
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                inner = [self._referent(part), *(each for key in through for each in _sequence(part, key))]
                pending += reversed(inner)

    def _combine(
        self, schema: object, own: Callable[[Schema], Values | None], resolved: dict[int, Values | None]
    ) -> Values | None:
        """Joins what `own` says of each part of a schema. `resolved` makes shared parts cheap and ends cycles."""
        if not isinstance(schema, dict):
            return None
        if id(schema) not in resolved:
            resolved[id(schema)] = None
            conditions = [own(schema)]
            for part in (self._referent(schema), *_sequence(schema, "allOf")):
                conditions.append(self._combine(part, own, resolved))
            for key in ("anyOf", "oneOf"):
                conditions.append(_any_of([self._combine(part, own, resolved) for part in _sequence(schema, key)]))
            if "then" in schema or "else" in schema:
                branches = [self._combine(schema.get(key), own, resolved) for key in ("then", "else")]
                conditions.append(_any_of(branches))
            values = _all_of(conditions)
            if values and schema.get("nullable") is True:  # This is OpenAPI's way to allow null.
                values = Values(values.types | {"null"}, values.literals)
            resolved[id(schema)] = values
        return resolved[id(schema)]

    @cached_property
    def _anchors(self) -> dict[str, Schema]:
        definitions = (_mapping(self._root, "$defs") | _mapping(self._root, "definitions")).values()
        schemas = [each for each in definitions if isinstance(each, dict)]
        return {str(name): each for each in schemas for name in (each.get("$id"), f"#{each.get('$anchor')}")}

    def _referent(self, schema: Schema) -> object:
        """Follows a `$ref` within the root: a JSON pointer, or the `$anchor` or `$id` of a definition."""
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        if reference != "#" and not reference.startswith("#/"):
            return self._anchors.get(reference)
        found: object = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(found, list):
                found = found[int(step)] if step.isdecimal() and int(step) < len(found) else None
            elif isinstance(found, dict):
                found = found.get(step.replace("~1", "/").replace("~0", "~"))
        return found


def _own_values(schema: Schema) -> Values | None:
    """Returns what a schema's own keywords allow, without the schemas that it refers to."""
    names = [str(name).lower() for name in _sequence(schema, "type") or [schema.get("type")]]
    types = {_SYNONYMS.get(name, name) for name in names} & {*_TYPE_NAMES.values(), "null"}
    if options := [schema["const"]] if "const" in schema else _sequence(schema, "enum"):
        return Values(literals=frozenset(_literal(each) for each in options if not types or type_of(each) in types))
    if not types and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        types = {name for name, keywords in KEYWORDS_BY_TYPE.items() if keywords & schema.keys()}
    return Values(frozenset(types)) if types else None


def _any_of(parts: list[Values | None]) -> Values | None:
    known = {part for part in parts if part is not None}
    return Values.union(known) if known else None


def _all_of(parts: list[Values | None]) -> Values | None:
    known = {part for part in parts if part is not None}
    return reduce(and_, known) if known else None


def _literal(value: object) -> tuple[str, str]:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return type_of(value), json.dumps(value, sort_keys=True)


def _mapping(schema: Schema, key: str) -> dict[str, Any]:
    return found if isinstance(found := schema.get(key), dict) else {}


def _sequence(schema: Schema, key: str) -> list[Any]:
    return found if isinstance(found := schema.get(key), list) else []
