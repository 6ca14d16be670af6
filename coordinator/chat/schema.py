"""Resolves a tool's JSON schema to the values that each parameter allows, for the tool-call parser and the grammar."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

# A schema that names no type still means the one that its keywords apply to.
KEYWORDS_BY_TYPE = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "additionalProperties", "patternProperties", "required"},
}
_COMBINATORS = ("allOf", "anyOf", "oneOf")
# Integers count as numbers throughout, since the way they are written tells them apart.
_JSON_TYPE_BY_CLASS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_JSON_TYPES = {*_JSON_TYPE_BY_CLASS.values(), "null"}
# Hand-written schemas often use Python's names for types.
_JSON_TYPE_BY_SYNONYM = {
    "integer": "number",
    "int": "number",
    "float": "number",
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


class _Literal(NamedTuple):
    """Holds one JSON value in a hashable form, which is the same for equal values."""

    json_type: str
    json_text: str

    @staticmethod
    def of(value: object) -> "_Literal":
        # JSON Schema counts 1.0 and 1 as the same value.
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return _Literal(json_type=_json_type(value), json_text=json.dumps(value, sort_keys=True))


@dataclass(frozen=True)
class ValueSet:
    """Holds a set of JSON values: every value of its `types`, and its `literals`."""

    types: frozenset[str] = frozenset()
    literals: frozenset[_Literal] = frozenset()

    def __contains__(self, value: object) -> bool:
        return _json_type(value) in self.types or _Literal.of(value) in self.literals

    @staticmethod
    def union(sets: "Collection[ValueSet]") -> "ValueSet":
        return ValueSet(
            types=frozenset(json_type for values in sets for json_type in values.types),
            literals=frozenset(literal for values in sets for literal in values.literals),
        )

    def intersection(self, other: "ValueSet") -> "ValueSet":
        literals = self.literals & other.literals
        literals |= {literal for literal in self.literals if literal.json_type in other.types}
        literals |= {literal for literal in other.literals if literal.json_type in self.types}
        return ValueSet(types=self.types & other.types, literals=literals)

    @property
    def all_types(self) -> frozenset[str]:
        """Returns the types of which the set has at least one value."""
        return self.types | {literal.json_type for literal in self.literals}

    @property
    def unquoted_literals(self) -> list[str]:
        """Returns the literals as they stand between tags: strings without quotes, and the others as JSON."""
        return sorted(
            json.loads(literal.json_text) if literal.json_type == "string" else literal.json_text
            for literal in self.literals
        )


class Parameters:
    """Describes a tool's parameters, however their schema is composed from `$ref`, `allOf`, `anyOf` and `oneOf`.

    The schema is the client's, and may be invalid. Whatever cannot be understood in it is ignored.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._allowed_values: dict[str, ValueSet | None] = {}

    @cached_property
    def properties(self) -> dict[str, Any]:
        """Returns each parameter's schema. If several subschemas declare a parameter, the first applies."""
        properties: dict[str, Any] = {}
        for subschema in self.subschemas(self._root):
            for name, schema in _dict_at(subschema, "properties").items():
                properties.setdefault(name, schema)
        return properties

    def required(self) -> set[str]:
        """Returns the parameters that every call must have."""
        subschemas = self.subschemas(self._root, combinators=("allOf",))
        return {name for subschema in subschemas for name in _list_at(subschema, "required") if isinstance(name, str)}

    def allowed_values(self, name: str) -> ValueSet | None:
        """Returns the values that one parameter may have, or None if the schema does not say."""
        if name not in self._allowed_values:
            self._allowed_values[name] = self._resolve_parameter(name)
        return self._allowed_values[name]

    def subschemas(self, schema: object, combinators: tuple[str, ...] = _COMBINATORS) -> Iterator[Schema]:
        """Yields a schema and, once each, all those that it reaches through `$ref` and the `combinators`."""
        seen_ids: set[int] = set()
        pending = [schema]
        while pending:
            current = pending.pop()
            if not isinstance(current, dict) or id(current) in seen_ids:
                continue
            seen_ids.add(id(current))
            yield current
            children = [self._follow_ref(current)]
            for combinator in combinators:
                children += _list_at(current, combinator)
            pending += reversed(children)

    def _resolve_parameter(self, name: str) -> ValueSet | None:
        """Works out the values that a parameter may have, or returns None if the schema does not say.

        There are two levels. The outer one combines the subschemas of the whole object of arguments. For each of those,
        the inner one combines the subschemas of what it declares for this parameter.
        """
        value_cache: dict[int, ValueSet | None] = {}

        def allowed_by(object_schema: Schema) -> ValueSet | None:
            if name in _dict_at(object_schema, "properties"):
                return self._evaluate(object_schema["properties"][name], _values_by_own_keywords, value_cache)
            # A client's pattern could take for ever to match, so the name is taken to match any of them.
            candidates = list(_dict_at(object_schema, "patternProperties").values())
            candidates.append(object_schema.get("additionalProperties"))
            return _any_of([self._evaluate(schema, _values_by_own_keywords, value_cache) for schema in candidates])

        return self._evaluate(self._root, allowed_by, cache={})

    def _evaluate(
        self, schema: object, own_values: Callable[[Schema], ValueSet | None], cache: dict[int, ValueSet | None]
    ) -> ValueSet | None:
        """Applies `own_values` to a schema and its subschemas, and combines the results as the schema combines those.

        None means that nothing is known. The `cache`, by the `id` of a schema, makes shared subschemas cheap.
        """
        if not isinstance(schema, dict):
            return None
        if id(schema) in cache:
            return cache[id(schema)]
        cache[id(schema)] = None  # A cycle of references ends here.

        constraints = [own_values(schema)]
        for subschema in (self._follow_ref(schema), *_list_at(schema, "allOf")):
            constraints.append(self._evaluate(subschema, own_values, cache))
        choices = [_list_at(schema, "anyOf"), _list_at(schema, "oneOf"), [schema.get("then"), schema.get("else")]]
        for alternatives in choices:
            constraints.append(_any_of([self._evaluate(subschema, own_values, cache) for subschema in alternatives]))

        values = _all_of(constraints)
        if values is not None and schema.get("nullable") is True:  # This is OpenAPI's way to allow null.
            values = ValueSet(types=values.types | {"null"}, literals=values.literals)
        cache[id(schema)] = values
        return values

    def _follow_ref(self, schema: Schema) -> object:
        """Returns the target of a `$ref` within the root: a JSON pointer, or the `$anchor` or `$id` of a definition.

        It returns None if the schema has no `$ref`, or if the target does not exist.
        """
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        if reference != "#" and not reference.startswith("#/"):
            return self._definitions_by_anchor.get(reference)
        target: object = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if step.isdecimal() and int(step) < len(target) else None
            elif isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))  # These are JSON Pointer's escapes.
        return target

    @cached_property
    def _definitions_by_anchor(self) -> dict[str, Schema]:
        """Returns the root's definitions by the `$ref` that would name each: its `$id`, or `#` and its `$anchor`."""
        by_anchor = {}
        for definition in (_dict_at(self._root, "$defs") | _dict_at(self._root, "definitions")).values():
            if isinstance(definition, dict):
                by_anchor[str(definition.get("$id"))] = definition
                by_anchor[f"#{definition.get('$anchor')}"] = definition
        return by_anchor


def _values_by_own_keywords(schema: Schema) -> ValueSet | None:
    """Returns the values that a schema's `type`, `const` and `enum` allow, or None if they say nothing.

    Without those, the type is guessed from keywords such as `properties`, unless there are subschemas to tell it.
    """
    # `type` holds one name or a list, and hand-written schemas may use capitals.
    type_names = [str(name).lower() for name in _list_at(schema, "type") or [schema.get("type")]]
    types = {_JSON_TYPE_BY_SYNONYM.get(name, name) for name in type_names} & _JSON_TYPES

    options = [schema["const"]] if "const" in schema else _list_at(schema, "enum")
    if options:
        possible = [option for option in options if not types or _json_type(option) in types]
        return ValueSet(literals=frozenset(map(_Literal.of, possible)))
    has_subschemas = bool(schema.keys() & {"$ref", *_COMBINATORS})
    if not types and not has_subschemas:
        types = {json_type for json_type, keywords in KEYWORDS_BY_TYPE.items() if keywords & schema.keys()}
    return ValueSet(types=frozenset(types)) if types else None


def _any_of(sets: list[ValueSet | None]) -> ValueSet | None:
    """Returns the union of the sets that are known, or None if none is."""
    known = {values for values in sets if values is not None}
    return ValueSet.union(known) if known else None


def _all_of(sets: list[ValueSet | None]) -> ValueSet | None:
    """Returns the intersection of the sets that are known, or None if none is."""
    known = {values for values in sets if values is not None}
    return reduce(ValueSet.intersection, known) if known else None


def _json_type(value: object) -> str:
    return _JSON_TYPE_BY_CLASS.get(type(value), "null")


def _dict_at(schema: Schema, keyword: str) -> dict[str, Any]:
    """Returns a keyword's object, or an empty one if the keyword is missing or has another type."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _list_at(schema: Schema, keyword: str) -> list[Any]:
    """Returns a keyword's list, or an empty one if the keyword is missing or has another type."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
