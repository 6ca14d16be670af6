"""Translates the body of Anthropic's `/v1/messages` into a `Generate` record."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from rapidmoe.coordinator.http.fields import Json, RequestFields, text_only_error
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.errors import RequestError

_IGNORED_FIELDS = ("model", "service_tier", "speed", "cache_control", "inference_geo", "diagnostics")
# Context management is not supported. The one edit that keeps everything is accepted.
_DEFAULT_ONLY = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
# A system block that begins with this is not meant for the model. It differs in every request, so keeping it would
# defeat the prefix cache.
_BILLING_BLOCK_PREFIX = "x-anthropic-billing-header:"
_THINKING_SWITCH_BY_TYPE = {"enabled": True, "disabled": False, "adaptive": None}


class _TextBlock(Struct, tag="text"):
    """Holds a piece of a message's text."""

    text: str


class _ImageBlock(Struct, tag="image"):
    """Exists only to refuse an image with a clear reason."""

    def __post_init__(self) -> None:
        raise text_only_error("image")


class _ThinkingBlock(Struct, tag="thinking"):
    """Holds the reasoning of an earlier answer, which the client sends back."""

    thinking: str


class _ToolUseBlock(Struct, tag="tool_use"):
    """Holds a tool call that an earlier answer made."""

    id: str
    name: str
    input: Json


class _ToolResultBlock(Struct, tag="tool_result"):
    """Holds what a tool returned for the call `tool_use_id`."""

    tool_use_id: str
    content: str | list[_TextBlock | _ImageBlock] | None = None
    is_error: bool | None = None


class _Message(Struct):
    """Holds one entry of `messages`."""

    role: Literal["system", "user", "assistant"]
    content: str | list[_TextBlock | _ImageBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock]


class _Tool(Struct, forbid_unknown_fields=True):
    """Declares a tool that the model may call."""

    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    type: Literal["custom"] | None = None
    input_examples: list[Json] | None = None
    defer_loading: Literal[False] | None = None
    cache_control: Any = None
    eager_input_streaming: Any = None


class _ToolChoice(Struct, forbid_unknown_fields=True):
    """Says whether the model must call a tool. `name` goes with the type "tool"."""

    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct, forbid_unknown_fields=True):
    """Says whether the model reasons before it answers."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class _OutputFormat(Struct, forbid_unknown_fields=True):
    """Holds the JSON schema that the answer must match."""

    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct, forbid_unknown_fields=True):
    """Holds the request's `output_config`."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None


class _Metadata(Struct):
    """Holds the request's `metadata`."""

    user_id: str | None = None


class MessagesRequest(NamedTuple):
    """Holds a translated request, and those of its settings that `Generate` has no field for."""

    request: Generate
    user: str | None
    shows_thinking: bool


def read_messages_request(fields: RequestFields) -> MessagesRequest:
    """Translates the body of `/v1/messages` or of `/v1/messages/count_tokens`."""
    messages, answer_prefix = _take_conversation(fields)
    tool_choice = fields.take("tool_choice", _ToolChoice, default=_ToolChoice(type="auto"))
    thinking = fields.take("thinking", _Thinking, default=_Thinking(type="adaptive"))
    output_config = fields.take("output_config", _OutputConfig, default=_OutputConfig())
    translated = {
        "messages": messages,
        "answer_prefix": answer_prefix,
        "max_tokens": fields.take("max_tokens"),
        "stop": fields.take("stop_sequences"),
        "tools": [_translate_tool(tool) for tool in fields.take("tools", list[_Tool], default=[])],
        "tool_choice": _translate_tool_choice(tool_choice),
        "parallel_tool_calls": not tool_choice.disable_parallel_tool_use,
        "thinking": _THINKING_SWITCH_BY_TYPE[thinking.type],
        "thinking_budget": thinking.budget_tokens,
        "reasoning_effort": output_config.effort,
        "schema": output_config.format.schema if output_config.format else None,
    }
    metadata = fields.take("metadata", _Metadata, default=_Metadata())
    user = fields.take_user("user_profile_id", "workspace_id", nested_id=metadata.user_id)
    request = fields.build_request(translated, ignored=_IGNORED_FIELDS, default_only=_DEFAULT_ONLY)
    return MessagesRequest(request=request, user=user, shows_thinking=thinking.display != "omitted")


def _take_conversation(fields: RequestFields) -> tuple[list[Json], str]:
    """Returns the messages and the answer's prefix. In this API, a last message from the assistant is continued."""
    messages: list[Json] = []
    system_prompt = _take_system_prompt(fields)
    if system_prompt:
        messages.append({"role": "system", "content": system_prompt})
    for message in fields.require("messages", list[_Message]):
        messages += _translate_message(message)

    if not messages or messages[-1]["role"] != "assistant":
        return messages, ""
    last = messages.pop()
    if last["tool_calls"]:
        raise RequestError("bad_request", "a `tool_use` must be followed by its `tool_result`")
    return messages, last["content"]


def _take_system_prompt(fields: RequestFields) -> str:
    system: str | list[_TextBlock] = fields.take("system", str | list[_TextBlock], default="")
    if isinstance(system, list):
        system = [block for block in system if not block.text.startswith(_BILLING_BLOCK_PREFIX)]
    return _joined_text(system)


def _translate_message(message: _Message) -> list[Json]:
    """Returns one message for each tool result, and then one for all other blocks together."""
    blocks = [_TextBlock(message.content)] if isinstance(message.content, str) else message.content
    results = [_translate_tool_result(block) for block in blocks if isinstance(block, _ToolResultBlock)]
    if results and len(results) == len(blocks):
        return results
    tool_uses = [block for block in blocks if isinstance(block, _ToolUseBlock)]
    other_blocks = {
        "role": message.role,
        "content": _joined_text(blocks),
        "reasoning": "\n".join(block.thinking for block in blocks if isinstance(block, _ThinkingBlock)),
        "tool_calls": [{"name": block.name, "arguments": block.input, "id": block.id} for block in tool_uses],
    }
    return [*results, other_blocks]


def _translate_tool_result(result: _ToolResultBlock) -> Json:
    content = _joined_text(result.content or "")
    if result.is_error:
        content = f"Error: {content}"
    return {"role": "tool", "content": content, "tool_call_id": result.tool_use_id}


def _joined_text(content: str | Sequence[Struct]) -> str:
    """Returns a string as it is, or the text blocks of a list with line breaks between them."""
    if isinstance(content, str):
        return content
    return "\n".join(block.text for block in content if isinstance(block, _TextBlock))


def _translate_tool(tool: _Tool) -> Json:
    parameters = tool.input_schema
    if tool.input_examples:
        parameters = parameters | {"examples": tool.input_examples}
    return {"name": tool.name, "description": tool.description, "parameters": parameters, "strict": tool.strict}


def _translate_tool_choice(choice: _ToolChoice) -> str | Json:
    """Returns the choice as `Generate` takes it, in which Anthropic's "any" is called "required"."""
    if choice.type == "tool":
        return {"name": choice.name}
    return "required" if choice.type == "any" else choice.type
