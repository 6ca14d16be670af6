"""Translates the bodies of OpenAI's chat completions and completions into `Generate` records."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from rapidmoe.coordinator.http.body import check_value_count
from rapidmoe.coordinator.http.fields import Json, RequestFields, text_only_error
from rapidmoe.protocols.api import Generate, ReasoningEffort
from rapidmoe.protocols.errors import RequestError

_IGNORED_FIELDS = (
    "model",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)
# These fields are not supported, and are accepted only at their default values.
_DEFAULT_ONLY = {"n": 1, "logit_bias": {}}
_CHAT_DEFAULT_ONLY = _DEFAULT_ONLY | {"modalities": ["text"], "verbosity": "medium"}
_COMPLETION_DEFAULT_ONLY = _DEFAULT_ONLY | {"best_of": 1, "echo": False, "suffix": ""}

_DEFAULT_COMPLETION_TOKENS = 16  # This is OpenAI's default for `/v1/completions`.


class _ContentPart(Struct):
    """Holds one part of a message whose content is a list."""

    type: str
    text: str | None = None

    def __post_init__(self) -> None:
        if self.type != "text":
            raise text_only_error(self.type)
        if self.text is None:
            raise ValueError("a text part needs `text`")


class _FunctionCall(Struct):
    """Holds the name and the arguments of a tool call."""

    name: str
    arguments: str = ""  # This is a JSON object, written as a string.


class _ToolCall(Struct):
    """Holds a tool call that an earlier answer made."""

    function: _FunctionCall
    id: str = ""


class _Message(Struct):
    """Holds one message. Unknown fields are ignored, because clients add their own to replies that they send back."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    # Various providers' APIs use one of these two to ask that the message be continued.
    prefix: bool | None = None
    partial: bool | None = None
    # These two are not supported. They are listed so that a value is refused instead of ignored.
    audio: None = None
    function_call: None = None


class _FunctionTool(Struct):
    """Holds an entry of `tools`, or a `tool_choice` that names one tool."""

    type: Literal["function"]
    function: Json


class _JsonSchema(Struct, forbid_unknown_fields=True):
    """Holds the JSON schema that the answer must match."""

    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _ResponseFormat(Struct, forbid_unknown_fields=True):
    """Says whether the answer is free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("`json_schema` goes with the type json_schema")


class _ChatTemplateKwargs(Struct, forbid_unknown_fields=True):
    """Holds the two names under which chat templates take their switch for reasoning."""

    enable_thinking: bool | None = None
    thinking: bool | None = None


class _Thinking(Struct, forbid_unknown_fields=True):
    """Says whether the model reasons before it answers."""

    type: Literal["enabled", "disabled"]


def read_chat_request(fields: RequestFields) -> Generate:
    """Translates the body of `/v1/chat/completions`."""
    tool_choice = fields.take("tool_choice", Literal["auto", "none", "required"] | _FunctionTool)
    logprobs = _take_chat_logprobs(fields)
    messages, answer_prefix = _take_conversation(fields)
    legacy_max_tokens = fields.take("max_tokens")
    effort = fields.take("reasoning_effort", Literal["none", ReasoningEffort])
    translated = {
        "messages": messages,
        "answer_prefix": answer_prefix,
        "max_tokens": fields.take("max_completion_tokens", default=legacy_max_tokens),
        "tools": [_without_nulls(tool.function) for tool in fields.take("tools", list[_FunctionTool], default=[])],
        "tool_choice": tool_choice.function if isinstance(tool_choice, _FunctionTool) else tool_choice,
        "parallel_tool_calls": fields.take("parallel_tool_calls"),
        "logprobs": logprobs,
        "thinking": _take_thinking_switch(fields, effort),
        "thinking_budget": fields.take("thinking_budget"),
        "reasoning_effort": None if effort == "none" else effort,
        "schema": _take_schema(fields),
        "stop": fields.take("stop"),
    }
    return fields.build_request(translated, ignored=_IGNORED_FIELDS, default_only=_CHAT_DEFAULT_ONLY)


def read_completion_request(fields: RequestFields) -> Generate:
    """Translates the body of `/v1/completions`."""
    prompt = fields.require("prompt", str | list[Any])
    is_batch = isinstance(prompt, list) and len(prompt) > 0 and isinstance(prompt[0], str | list)
    if is_batch:
        if len(prompt) > 1:
            raise RequestError("bad_request", "several prompts are not supported; send a request for each")
        prompt = prompt[0]
    prompt_field = "prompt" if isinstance(prompt, str) else "tokens"
    translated = {
        prompt_field: prompt,
        "max_tokens": fields.take("max_tokens", default=_DEFAULT_COMPLETION_TOKENS),
        "logprobs": fields.take("logprobs"),
        "schema": _take_schema(fields),
        "stop": fields.take("stop"),
    }
    return fields.build_request(translated, ignored=_IGNORED_FIELDS, default_only=_COMPLETION_DEFAULT_ONLY)


def _take_chat_logprobs(fields: RequestFields) -> int | None:
    """Returns how many of the likeliest tokens to report at each position, or None if logprobs are not wanted."""
    top_logprobs: int = fields.take("top_logprobs", int, default=0)
    if fields.take("logprobs", bool):
        return top_logprobs
    if top_logprobs:
        raise RequestError("bad_request", "`top_logprobs` needs `logprobs`")
    return None


def _take_schema(fields: RequestFields) -> Json | None:
    """Returns the JSON schema that `response_format` asks for, or None if the answer is free text."""
    response_format: _ResponseFormat | None = fields.take("response_format", _ResponseFormat)
    if response_format is None or response_format.type == "text":
        return None
    return response_format.json_schema.schema if response_format.json_schema else {"type": "object"}


def _take_thinking_switch(fields: RequestFields, effort: str | None) -> bool | None:
    """Returns whether the model is to reason, or None to leave that to its template.

    Clients say so by OpenAI's `reasoning_effort`, by the `chat_template_kwargs` of vLLM and llama.cpp, or by the
    `thinking` of other providers. All those that are given must agree.
    """
    template_kwargs = fields.take("chat_template_kwargs", _ChatTemplateKwargs, default=_ChatTemplateKwargs())
    thinking = fields.take("thinking", bool | _Thinking)
    if isinstance(thinking, _Thinking):
        thinking = thinking.type == "enabled"
    switches: set[bool | None] = {thinking, template_kwargs.enable_thinking, template_kwargs.thinking}
    if effort is not None:
        switches.add(effort != "none")
    switches.discard(None)
    if len(switches) > 1:
        raise RequestError("bad_request", "the request switches thinking both on and off")
    return switches.pop() if switches else None


def _take_conversation(fields: RequestFields) -> tuple[list[Json], str]:
    """Returns the messages and the answer's prefix, which is the text of a last message that is to be continued."""
    messages: list[_Message] = fields.require("messages", list[_Message])
    # Arguments are JSON within strings, so the check of the body has not counted their values.
    check_value_count("".join(call.function.arguments for message in messages for call in message.tool_calls or ()))
    translated = [_translate_message(message) for message in messages]

    continues = fields.take("continue_final_message", bool, default=False)
    if messages and (messages[-1].prefix or messages[-1].partial):
        continues = True
    if fields.take("add_generation_prompt", bool) is False and not continues:
        raise RequestError("bad_request", "`add_generation_prompt` can be false only with `continue_final_message`")
    if not continues or not messages:
        return translated, ""
    last = translated.pop()
    if last["role"] != "assistant" or last["tool_calls"] or last["reasoning"]:
        raise RequestError("bad_request", "only the assistant's text can be continued, without calls or reasoning")
    return translated, last["content"] or "\n".join(last["parts"])


def _translate_message(message: _Message) -> Json:
    """Returns a message in the wire's form. Its parts stay apart, since the chat template decides how they join."""
    content = message.content or ""
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "",
        "parts": [part.text for part in content] if isinstance(content, list) else [],
        "reasoning": message.reasoning_content or message.reasoning or "",
        "tool_calls": [_translate_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id or "",
        "name": message.name or "",
    }


def _translate_call(call: _ToolCall) -> Json:
    """Returns an earlier answer's tool call, with its arguments parsed from their JSON string."""
    try:
        arguments = msgspec.json.decode(call.function.arguments or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError("bad_request", f"a tool call's `arguments` must hold a JSON object: {error}") from None
    return {"name": call.function.name, "arguments": arguments, "id": call.id}


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
