"""OpenAI's chat completions and completions."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rapidmoe.coordinator.http.body import check_size
from rapidmoe.coordinator.http.dialect import THINKING_BUDGETS, Dialect, Fields, Json, event, own_usage
from rapidmoe.protocols.api import Candidate, Completion, Delta, Usage
from rapidmoe.protocols.errors import RequestError

_HARMLESS = (
    *("model", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_NEUTRAL = {"n": 1, "logit_bias": {}}
_ERRORS = {
    "bad_request": ("invalid_request_error", "bad_request"),
    "too_long": ("invalid_request_error", "context_length_exceeded"),
    "unauthorized": ("invalid_request_error", "invalid_api_key"),
    "overloaded": ("rate_limit_error", "overloaded"),
}
_COMPLETION_TOKENS = 16  # that API's default


class _Text(Struct):
    type: Literal["text"]
    text: str


class _Called(Struct):
    name: str
    arguments: str = ""


class _Call(Struct):
    function: _Called
    id: str = ""


class _Message(Struct):
    """Clients send our own replies back with fields of theirs, so unknown ones are let by."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    prefix: bool | None = None  # In DeepSeek's and Mistral's APIs, this asks for the message to be continued.
    partial: bool | None = None  # This is Qwen's and Moonshot's name for the same.
    audio: None = None
    function_call: None = None


class _Function(Struct):
    type: Literal["function"]
    function: Json


class _Schema(Struct, forbid_unknown_fields=True):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Format(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("`json_schema` goes with the type json_schema")


class _Switch(Struct, forbid_unknown_fields=True):
    enable_thinking: bool | None = None
    thinking: bool | None = None


class _Thinking(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "disabled"]


class _StreamOptions(Struct):
    include_usage: bool | None = None


def error_body(error: RequestError) -> Json:
    kind, code = _ERRORS.get(error.code, ("server_error", error.code))
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


def model_card(name: str, context: int, created: int) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "rapidmoe", "max_model_len": context}


class _OpenAI(Dialect):
    _objects: tuple[str, str]  # what a whole reply is called, and a chunk

    def _read(self, fields: Fields, model: str, prefix: str, taken: Json, neutral: Json) -> None:
        self.user = fields.take_user("user", "safety_identifier")
        self._with_usage = fields.take("stream_options", _StreamOptions, _StreamOptions()).include_usage
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        format = fields.take("response_format", _Format, _Format("text"))
        schema = format.json_schema.schema if format.json_schema else {"type": "object"}
        taken |= {"stop": fields.take("stop"), "schema": None if format.type == "text" else schema}
        self.request = fields.finish(taken, _HARMLESS, _NEUTRAL | neutral)

    def whole(self, completion: Completion) -> Json:
        said = Delta(completion.text, [], completion.reasoning, completion.tool_calls, completion.logprobs)
        choice = {"index": 0, **self._choice(said, whole=True), "finish_reason": completion.finish_reason}
        return self._head | {"object": self._objects[0], "choices": [choice], "usage": _usage(completion.usage)}

    def opening(self, prompt_tokens: int) -> Iterator[bytes]:
        return iter(())

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.text or delta.reasoning or delta.tool_calls or delta.logprobs:
            yield self._chunk(self._choice(delta, whole=False))

    def closing(self, completion: Completion) -> Iterator[bytes]:
        yield self._chunk(self._choice(Delta(), whole=False), completion.finish_reason)
        if self._with_usage:
            yield event(self._head | {"object": self._objects[1], "choices": [], "usage": _usage(completion.usage)})
        yield b"data: [DONE]\n\n"

    def failure(self, error: RequestError) -> bytes:
        return event(error_body(error))

    def _chunk(self, choice: Json, reason: str | None = None) -> bytes:
        choices = [{"index": 0, **choice, "finish_reason": reason}]
        return event(self._head | {"object": self._objects[1], "choices": choices})

    @abstractmethod
    def _choice(self, delta: Delta, whole: bool) -> Json: ...


class Chat(_OpenAI):
    _objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Fields, model: str) -> None:
        choice = fields.take("tool_choice", Literal["auto", "none", "required"] | _Function)
        top, wanted = fields.take("top_logprobs", int, 0), fields.take("logprobs", bool)
        if top and not wanted:
            raise RequestError("bad_request", "`top_logprobs` needs `logprobs`")
        messages, answer_prefix = _conversation(fields)
        taken = {
            "messages": messages,
            "answer_prefix": answer_prefix,
            "max_tokens": fields.take("max_completion_tokens", default=fields.take("max_tokens")),
            "tools": [_without_nulls(tool.function) for tool in fields.take("tools", list[_Function], [])],
            "tool_choice": choice.function if isinstance(choice, _Function) else choice,
            "parallel_tool_calls": fields.take("parallel_tool_calls"),
            "logprobs": top if wanted else None,
        }
        self._read(
            fields, model, "chatcmpl", taken | _thinking(fields), {"modalities": ["text"], "verbosity": "medium"}
        )

    def opening(self, prompt_tokens: int) -> Iterator[bytes]:
        yield self._chunk({"delta": {"role": "assistant", "content": ""}, "logprobs": None})

    def _choice(self, delta: Delta, whole: bool) -> Json:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _dumped(call.arguments)}}
            | ({} if whole else {"index": index})  # they all come in one delta
            for index, call in enumerate(delta.tool_calls)
        ]
        parts = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}
        message = {name: part for name, part in parts.items() if part}
        drawn = [_entry(each) | {"top_logprobs": list(map(_entry, each.top))} for each in delta.logprobs]
        logprobs = None if self.request.logprobs is None else {"content": drawn}
        if whole:
            return {"message": {"role": "assistant", "content": None if calls else ""} | message, "logprobs": logprobs}
        return {"delta": message, "logprobs": logprobs}


class Text(_OpenAI):
    _objects = "text_completion", "text_completion"

    def __init__(self, fields: Fields, model: str) -> None:
        prompt = fields.require("prompt", str | list[Any])
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise RequestError("bad_request", "several prompts are not supported; send a request for each")
            (prompt,) = prompt
        taken = {
            "prompt" if isinstance(prompt, str) else "tokens": prompt,
            "max_tokens": fields.take("max_tokens", default=_COMPLETION_TOKENS),
            "logprobs": fields.take("logprobs"),
        }
        self._offset = 0
        self._read(fields, model, "cmpl", taken, {"best_of": 1, "echo": False, "suffix": ""})

    def _choice(self, delta: Delta, whole: bool) -> Json:
        if self.request.logprobs is None:
            return {"text": delta.text, "logprobs": None}
        offsets = []
        for drawn in delta.logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in drawn.piece)  # the characters that it begins
        logprobs = {
            "tokens": list(map(_shown, delta.logprobs)),
            "token_logprobs": [drawn.logprob for drawn in delta.logprobs],
            "top_logprobs": [{_shown(each): each.logprob for each in (*drawn.top, drawn)} for drawn in delta.logprobs],
            "text_offset": offsets,
        }
        return {"text": delta.text, "logprobs": logprobs}


def _conversation(fields: Fields) -> tuple[list[Json], str]:
    """Returns the messages, and apart from them the text of a last one that is to be continued."""
    given: list[_Message] = fields.require("messages", list[_Message])
    check_size("".join(call.function.arguments for message in given for call in message.tool_calls or ()))
    messages = [_message(message) for message in given]
    continues = fields.take("continue_final_message", bool) or (given and (given[-1].prefix or given[-1].partial))
    if fields.take("add_generation_prompt", bool) is False and not continues:
        raise RequestError("bad_request", "`add_generation_prompt` can be false only with `continue_final_message`")
    if not continues or not messages:
        return messages, ""
    *earlier, begun = messages
    if begun["role"] != "assistant" or begun["tool_calls"] or begun["reasoning"]:
        raise RequestError("bad_request", "only the assistant's text can be continued, without calls or reasoning")
    return earlier, begun["content"]


def _message(message: _Message) -> Json:
    content = message.content or ""
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        "reasoning": message.reasoning_content or message.reasoning or "",
        "tool_calls": [_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id or "",
        "name": message.name or "",
    }


def _call(call: _Call) -> Json:
    try:
        arguments = msgspec.json.decode(call.function.arguments or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError("bad_request", f"a tool call's `arguments` must hold a JSON object: {error}") from None
    return {"name": call.function.name, "arguments": arguments, "id": call.id}


def _thinking(fields: Fields) -> Json:
    """Clients switch it in OpenAI's way, DeepSeek's, or that of vLLM and llama.cpp."""
    effort = fields.take("reasoning_effort", Literal[("none", *THINKING_BUDGETS)])
    switch = fields.take("chat_template_kwargs", _Switch, _Switch())
    named = fields.take("thinking", bool | _Thinking)
    wishes = {effort and effort != "none", switch.enable_thinking, switch.thinking}
    wishes = (wishes | {named.type == "enabled" if isinstance(named, _Thinking) else named}) - {None}
    if len(wishes) > 1:
        raise RequestError("bad_request", "the request switches thinking both on and off")
    budget = fields.take("thinking_budget", default=THINKING_BUDGETS.get(effort))
    return {"thinking": next(iter(wishes), None), "thinking_budget": budget}


def _usage(usage: Usage) -> Json:
    return own_usage(usage) | {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _entry(candidate: Candidate) -> Json:
    return {"token": _shown(candidate), "bytes": list(candidate.piece), "logprob": candidate.logprob}


def _shown(candidate: Candidate) -> str:
    return candidate.piece.decode(errors="backslashreplace")


def _dumped(arguments: Json) -> str:
    return msgspec.json.encode(arguments).decode()


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
