"""Anthropic's messages."""

import secrets
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rapidmoe.coordinator.http.dialect import THINKING_BUDGETS, Dialect, Fields, Json, event, own_usage
from rapidmoe.protocols.api import Completion, Delta, Usage
from rapidmoe.protocols.errors import RequestError

_HARMLESS = ("model", "service_tier", "speed", "cache_control", "inference_geo", "diagnostics")
_NEUTRAL = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
_BILLING = "x-anthropic-billing-header:"  # a block that is not for the model, and that differs in every request
_ERRORS = {
    "bad_request": "invalid_request_error",
    "too_long": "invalid_request_error",
    "unauthorized": "authentication_error",
    "overloaded": "rate_limit_error",
}
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


class _Text(Struct, tag="text"):
    text: str


class _Thought(Struct, tag="thinking"):
    thinking: str


class _Use(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _Result(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] | None = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Text | _Thought | _Use | _Result]


class _Tool(Struct, forbid_unknown_fields=True):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    type: Literal["custom"] | None = None
    input_examples: list[Json] | None = None
    defer_loading: Literal[False] | None = None
    cache_control: Any = None
    eager_input_streaming: Any = None


class _Choice(Struct, forbid_unknown_fields=True):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class _Format(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct, forbid_unknown_fields=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: str | None = None


def error_body(error: RequestError) -> Json:
    return {"type": "error", "error": {"type": _ERRORS.get(error.code, "api_error"), "message": error.message}}


class Messages(Dialect):
    def __init__(self, fields: Fields, model: str) -> None:
        system = fields.take("system", str | list[_Text], [])
        if isinstance(system, list):
            system = _plain([block for block in system if not block.text.startswith(_BILLING)])
        turns = [turn for message in fields.require("messages", list[_Message]) for turn in _turns(message)]
        begun = turns.pop() if turns and turns[-1]["role"] == "assistant" else {}
        if begun.get("tool_calls"):
            raise RequestError("bad_request", "a `tool_use` must be followed by its `tool_result`")
        choice = fields.take("tool_choice", _Choice, _Choice("auto"))
        thinking = fields.take("thinking", _Thinking, _Thinking("adaptive"))
        output = fields.take("output_config", _Output, _Output())
        taken = {
            "messages": [{"role": "system", "content": system}] * bool(system) + turns,
            "answer_prefix": begun.get("content"),
            "max_tokens": fields.take("max_tokens"),
            "stop": fields.take("stop_sequences"),
            "tools": [_tool(tool) for tool in fields.take("tools", list[_Tool], [])],
            "tool_choice": _CHOICES.get(choice.type, {"name": choice.name}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking": {"enabled": True, "disabled": False}.get(thinking.type),
            "thinking_budget": THINKING_BUDGETS.get(output.effort)
            if thinking.budget_tokens is None
            else thinking.budget_tokens,
            "schema": output.format.schema if output.format else None,
        }
        metadata = fields.take("metadata", _Metadata, _Metadata())
        self.user = fields.take_user("user_profile_id", "workspace_id", given=metadata.user_id)
        self.request = fields.finish(taken, _HARMLESS, _NEUTRAL)
        self._shows_thinking = thinking.display != "omitted"
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._blocks = 0
        self._open: str | None = None  # the type of the last block, until that is stopped

    def whole(self, completion: Completion) -> Json:
        content = self._content(Delta(completion.text, [], completion.reasoning, completion.tool_calls))
        return self._head | {"content": content, **_ending(completion), "usage": _usage(completion.usage)}

    def opening(self, prompt_tokens: int) -> Iterator[bytes]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=message)

    def events(self, delta: Delta) -> Iterator[bytes]:
        for block in self._content(delta):
            if (kind := block["type"]) == "tool_use":
                empty: Json = {"input": {}}
                more = {"type": "input_json_delta", "partial_json": msgspec.json.encode(block["input"]).decode()}
            else:
                empty, more = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
            if kind != self._open or kind == "tool_use":
                yield from self._stop_block()
                yield _event("content_block_start", index=self._blocks, content_block=block | empty)
                self._open = kind
            yield _event("content_block_delta", index=self._blocks, delta=more)

    def closing(self, completion: Completion) -> Iterator[bytes]:
        yield from self._stop_block()
        yield _event("message_delta", delta=_ending(completion), usage=_usage(completion.usage))
        yield _event("message_stop")

    def failure(self, error: RequestError) -> bytes:
        return event(error_body(error), named=True)

    def _content(self, delta: Delta) -> list[Json]:
        thought: Json = {"type": "thinking", "thinking": delta.reasoning * self._shows_thinking, "signature": ""}
        blocks = [thought] * bool(delta.reasoning) + [{"type": "text", "text": delta.text}] * bool(delta.text)
        return blocks + [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in delta.tool_calls
        ]

    def _stop_block(self) -> Iterator[bytes]:
        if self._open:
            yield _event("content_block_stop", index=self._blocks)
            self._blocks, self._open = self._blocks + 1, None


def _turns(message: _Message) -> Iterator[Json]:
    """Each tool result is a turn of its own."""
    blocks = [_Text(message.content)] if isinstance(message.content, str) else message.content
    results = [block for block in blocks if isinstance(block, _Result)]
    for result in results:
        content = "Error: " * bool(result.is_error) + _plain(result.content)
        yield {"role": "tool", "content": content, "tool_call_id": result.tool_use_id}
    if not results or len(results) < len(blocks):
        yield {
            "role": message.role,
            "content": _plain([block for block in blocks if isinstance(block, _Text)]),
            "reasoning": "\n".join(block.thinking for block in blocks if isinstance(block, _Thought)),
            "tool_calls": [{"name": b.name, "arguments": b.input, "id": b.id} for b in blocks if isinstance(b, _Use)],
        }


def _plain(content: str | list[_Text] | None) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content or ())


def _tool(tool: _Tool) -> Json:
    parameters = tool.input_schema | ({"examples": tool.input_examples} if tool.input_examples else {})
    return {"name": tool.name, "description": tool.description, "parameters": parameters, "strict": tool.strict}


def _ending(completion: Completion) -> Json:
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(completion.finish_reason, "end_turn")
    return {"stop_reason": reason if completion.stop is None else "stop_sequence", "stop_sequence": completion.stop}


def _usage(usage: Usage) -> Json:
    return own_usage(usage) | {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, named=True)
