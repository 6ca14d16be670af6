"""What OpenAI's and Anthropic's APIs have in common: each is a translation to and from the wire's records."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import msgspec

from rapidmoe.protocols import codec
from rapidmoe.protocols.api import Completion, Delta, Generate, SamplingOptions, Usage
from rapidmoe.protocols.errors import RequestError

Json: TypeAlias = dict[str, Any]

# Taken on every route, under the wire's own names.
_AS_THEY_ARE = (*SamplingOptions.__struct_fields__, "seed", "stream", "refine", "ignore_eos", "reuse", "cache_salt")
_OFF = [("max_tokens", -1), ("stop", "")]  # how several clients leave these out
THINKING_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096, "high": None, "xhigh": None, "max": None}


class Fields:
    """A request's body. Whatever has not been taken from it by the end is refused."""

    def __init__(self, body: Json) -> None:
        self._left = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        try:
            return msgspec.convert(self._left.pop(name), kind) if name in self._left else default
        except msgspec.ValidationError as error:
            raise RequestError("bad_request", f"`{name}`: {str(error)[:500].replace('`$', f'`{name}')}") from None

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise RequestError("bad_request", f"`{name}` is required")
        return self.take(name, kind)

    def take_user(self, *names: str, given: str | None = None) -> str | None:
        """Returns one name for the end user, from all the fields that may tell users apart."""
        parts = [given, *(self.take(name, str) for name in names)]
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest() if any(parts) else None

    def finish(self, taken: Json, harmless: Collection[str], neutral: Mapping[str, object]) -> Generate:
        """`harmless` fields cannot change the answer, and `neutral` ones do not at the value given."""
        taken |= {name: self.take(name) for name in _AS_THEY_ARE}
        if taken["top_k"] == -1:  # vLLM's "no cut-off" must also override the model's default.
            taken["top_k"] = 0
        if self.take("cache_prompt", bool) is False:  # This is llama.cpp's name.
            taken["reuse"] = False
        for name, value in self._left.items():
            if name not in harmless and (name not in neutral or value != neutral[name]):
                only = f", except as {msgspec.json.encode(neutral[name]).decode()}" if name in neutral else ""
                raise RequestError("bad_request", f"`{name[:100]}` is not supported{only}")
        given = {name: value for name, value in taken.items() if value is not None and (name, value) not in _OFF}
        request: Generate = codec.convert(given, Generate)
        return request


class Dialect(ABC):
    """One request, and the shape of its replies."""

    request: Generate
    user: str | None  # the end user, if the client names one

    @abstractmethod
    def __init__(self, fields: Fields, model: str) -> None: ...

    @abstractmethod
    def whole(self, completion: Completion) -> Json: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> Iterator[bytes]: ...

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[bytes]: ...

    @abstractmethod
    def closing(self, completion: Completion) -> Iterator[bytes]: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """The event that ends a stream early."""


def event(data: Json, named: bool = False) -> bytes:
    return (f"event: {data['type']}\n".encode() if named else b"") + b"data: " + msgspec.json.encode(data) + b"\n\n"


def own_usage(usage: Usage) -> Json:
    return {"mean_refined": usage.mean_refined, "expert_hit_rate": usage.expert_hit_rate}
