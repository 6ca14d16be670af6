"""Reads the fields of a request's body, and builds from them the `Generate` record that the service takes."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import msgspec

from rapidmoe.protocols import codec
from rapidmoe.protocols.api import Generate, SamplingOptions
from rapidmoe.protocols.errors import RequestError

Json: TypeAlias = dict[str, Any]

# Every route accepts these fields, under the names that they have in `Generate`.
_COMMON_FIELDS = (*SamplingOptions.__struct_fields__, "seed", "stream", "refine", "ignore_eos", "reuse", "cache_salt")
# Several clients send these values to mean that a field is not set.
_UNSET_VALUES = {"max_tokens": -1, "stop": ""}
_MAX_ERROR_CHARS = 500
_MAX_NAME_CHARS = 100


def text_only_error(content_type: str) -> ValueError:
    """Returns the error for an image or other media, to be raised while a field is converted."""
    return ValueError(f"this server takes only text, so content of type `{content_type[:_MAX_NAME_CHARS]}` is refused")


class RequestFields:
    """Holds the fields of a body that have not been taken yet, so that unknown ones can be refused at the end.

    A null is the same as a missing field.
    """

    def __init__(self, body: Json) -> None:
        self._remaining = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, expected_type: Any = Any, default: Any = None) -> Any:
        """Removes a field, and returns its value as the expected type. Returns `default` if the field is missing."""
        if name not in self._remaining:
            return default
        try:
            return msgspec.convert(self._remaining.pop(name), expected_type)
        except msgspec.ValidationError as error:
            # msgspec's message gives a path within the value, which it calls `$`.
            cause = str(error)[:_MAX_ERROR_CHARS].replace("`$", f"`{name}")
            raise RequestError("bad_request", f"`{name}`: {cause}") from None

    def require(self, name: str, expected_type: Any) -> Any:
        """Takes a field that must be present."""
        if name not in self._remaining:
            raise RequestError("bad_request", f"`{name}` is required")
        return self.take(name, expected_type)

    def take_user(self, *names: str, nested_id: str | None = None) -> str | None:
        """Returns one hash of all the fields that may tell end users apart, or None if the client sent none.

        `nested_id` is a further id, which the caller has found inside another field.
        """
        ids = [nested_id, *(self.take(name, str) for name in names)]
        return hashlib.sha256(msgspec.json.encode(ids)).hexdigest() if any(ids) else None

    def build_request(self, translated: Json, ignored: Collection[str], default_only: Mapping[str, object]) -> Generate:
        """Returns the request, from the fields that an adapter has `translated` and those common to all routes.

        Any field that then remains is refused, with two exceptions. The `ignored` fields cannot change the answer.
        The `default_only` fields are not supported, but each is accepted at the value given there.
        """
        values = translated | self._take_common_fields()
        self._refuse_remaining(ignored, default_only)
        given = {name: value for name, value in values.items() if value not in (None, _UNSET_VALUES.get(name))}
        request: Generate = codec.convert(given, Generate)
        return request

    def _take_common_fields(self) -> Json:
        """Takes the fields that every route accepts, under their names in `Generate`. A missing one is None."""
        values = {name: self.take(name) for name in _COMMON_FIELDS}
        if values["top_k"] == -1:  # This is vLLM's "no cut-off", which must also override the model's default.
            values["top_k"] = 0
        if self.take("cache_prompt", bool) is False:  # This is llama.cpp's name for `reuse`.
            values["reuse"] = False
        return values

    def _refuse_remaining(self, ignored: Collection[str], default_only: Mapping[str, object]) -> None:
        """Refuses any field that was not taken, unless it is `ignored` or has the value that `default_only` gives."""
        for name, value in self._remaining.items():
            if name in ignored:
                continue
            if name not in default_only:
                raise RequestError("bad_request", f"`{name[:_MAX_NAME_CHARS]}` is not supported")
            if value != default_only[name]:
                default = msgspec.json.encode(default_only[name]).decode()
                raise RequestError("bad_request", f"`{name}` is not supported, except as {default}")
