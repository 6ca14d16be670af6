"""Translates the body of `/v1/responses` into a `Generate` record, with whatever it refers to in the store."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

import msgspec

from rapidmoe.coordinator.http.body import check_value_count
from rapidmoe.coordinator.http.dialects import Unsupported
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.coordinator.http.options import ResponseFormat, take_reasoning, take_schema
from rapidmoe.coordinator.http.responses_input import Conversation
from rapidmoe.coordinator.http.responses_output import Output
from rapidmoe.coordinator.http.responses_store import NotStoredError, ResponseStore, Turn
from rapidmoe.coordinator.http.responses_tools import DeclaredTool, Toolbox, ToolChoice, offered_tools
from rapidmoe.coordinator.http.stored_ids import new_id
from rapidmoe.protocols.api import MAX_DEPTH, MAX_FRAME_BYTES, Generate, nests_too_deeply
from rapidmoe.protocols.codec import check_record_count
from rapidmoe.protocols.errors import RequestError

_IGNORED = (
    "client_metadata",
    "max_tool_calls",  # It limits only the calls of hosted tools.
    "reasoning.context",  # Codex sends it whatever the model is.
    # These two matter only once a prompt is too long, and the client is then told so.
    "truncation",
    "context_management",
)
_UNSUPPORTED = {
    "background": Unsupported((False,), "stream the response"),
    "conversation": Unsupported(advice="use `previous_response_id`"),
    "prompt": Unsupported(advice="send the prompt's text in `instructions` and `input`"),
}
_SUMMARY_STYLES = ("auto", "concise", "detailed")


class ResponsesRequest(NamedTuple):
    """Holds a translated request, and what the reply and the store need besides."""

    request: Generate
    user: str | None
    settings: Json  # These are the fields that a response repeats from its request.
    output: Output
    previous: Turn | None
    input_items: list[Json]  # Each has an id, and none is a reference.


def read_responses_request(fields: RequestFields, store: ResponseStore, owner: Hashable) -> ResponsesRequest:
    """Translates the body of `/v1/responses` or of `/v1/responses/input_tokens`. It sees only `owner`'s responses."""
    previous_id: str | None = fields.take("previous_response_id", str) or None
    previous = _previous_turn(previous_id, store, owner)
    earlier_items = _decode_stored(previous.conversation() if previous else [])
    input_items = _with_references_resolved(_take_input(fields, is_required=previous is None), store, owner)
    check_record_count([*earlier_items, *input_items, *fields.take("tools", list[Json], default=[])])
    instructions: str | None = fields.take("instructions", str)
    conversation = Conversation(fields, instructions=instructions, earlier=earlier_items, new=input_items)

    tools = _take_tools(fields)
    toolbox = Toolbox([*tools, *conversation.tools])
    tool_choice = fields.take("tool_choice", Literal["auto", "none", "required"] | ToolChoice, default="auto")
    include: list[str] = fields.take("include", list[str], default=[])
    fields.unpack("text")
    translated = {
        "messages": conversation.messages(),
        "max_tokens": fields.take("max_tokens"),
        "stop": fields.take("stop"),
        "parallel_tool_calls": fields.take("parallel_tool_calls"),
        "logprobs": _take_logprobs(fields, include),
        "schema": take_schema(fields, "text.format"),
        **toolbox.request_fields(tool_choice),
        **take_reasoning(fields),
    }
    summary = fields.take("reasoning.summary", default=fields.take("reasoning.generate_summary"))
    is_stored: bool = fields.take("store", bool, default=True)
    metadata: Json = fields.take("metadata", Json, default={})
    user = fields.take_user("user", "safety_identifier")
    fields.note_source("messages", "input")
    fields.note_source("logprobs", "top_logprobs")
    request = fields.build_request(translated, ignored=_IGNORED, unsupported=_UNSUPPORTED)

    summarizes = summary in _SUMMARY_STYLES
    settings = {
        "instructions": instructions,
        "previous_response_id": previous_id,
        "store": is_stored,
        "background": False,
        "truncation": "disabled",
        "metadata": {name: value for name, value in metadata.items() if isinstance(value, str)},
        "tools": offered_tools(tools),
        "tool_choice": msgspec.to_builtins(tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "max_output_tokens": request.max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_logprobs": request.logprobs,
        "text": {"format": _text_format(fields, request)},
        "reasoning": {
            "effort": "none" if request.thinking is False else request.reasoning_effort,
            "summary": summary if summarizes else None,
        },
    }
    encodes_reasoning = "reasoning.encrypted_content" in include or not is_stored
    return ResponsesRequest(
        request=request,
        user=user,
        settings=settings,
        output=Output(toolbox, summarizes_reasoning=summarizes, encodes_reasoning=encodes_reasoning),
        previous=previous,
        input_items=[item | {"id": _id_of(item) or new_id("item")} for item in input_items],
    )


def _previous_turn(previous_id: str | None, store: ResponseStore, owner: Hashable) -> Turn | None:
    if previous_id is None:
        return None
    stored = store.get(owner, previous_id)
    if stored is None:
        raise NotStoredError(
            "Previous response",
            previous_id,
            status=400,
            param="previous_response_id",
            api_code="previous_response_not_found",
        )
    return stored.turn


def _take_input(fields: RequestFields, *, is_required: bool) -> list[Json]:
    """Returns `input` as a list of items."""
    given: str | list[Json] = (
        fields.require("input", str | list[Json]) if is_required else fields.take("input", str | list[Json], default=[])
    )
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    check_record_count(given)
    if nests_too_deeply(given):
        raise RequestError("bad_request", f"`input` may nest {MAX_DEPTH} levels deep at most")
    return given


def is_item_reference(item: Json) -> bool:
    """Tells whether an input item stands for a stored one. A reference need not give its type."""
    return item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)


def _with_references_resolved(items: list[Json], store: ResponseStore, owner: Hashable) -> list[Json]:
    """Replaces each `item_reference` by the item."""
    stored_by_index = {}
    for index, item in enumerate(items):
        if is_item_reference(item):
            stored = store.get_item(owner, _id_of(item))
            if stored is None:
                raise NotStoredError("Item", _id_of(item), status=404, param="input")
            stored_by_index[index] = stored
    resolved = dict(zip(stored_by_index, _decode_stored(list(stored_by_index.values())), strict=True))
    return [resolved.get(index, item) for index, item in enumerate(items)]


def _decode_stored(encoded_items: list[bytes]) -> list[Json]:
    """Decodes items from the store, within the limits that they would have to keep in a request's body."""
    if sum(map(len, encoded_items)) > MAX_FRAME_BYTES:
        raise RequestError(
            "too_long",
            f"prompt is too long: its stored items have over {MAX_FRAME_BYTES} bytes; start a new conversation",
        )
    text = f"[{b','.join(encoded_items).decode()}]"
    check_value_count(text)
    return msgspec.json.decode(text, type=list[Json])


def _take_tools(fields: RequestFields) -> list[DeclaredTool]:
    """Returns the request's tools. Clients offer hosted tools by default, so those are only logged."""
    tools: list[DeclaredTool] = fields.take("tools", list[DeclaredTool], default=[])
    for tool in tools:
        if tool.type != "namespace" and not tool.is_callable:
            fields.note_ignored(f"tools[].type={tool.type}")
    return tools


def _take_logprobs(fields: RequestFields, include: list[str]) -> int | None:
    """Returns how many of the likeliest tokens to report at each position, or None if logprobs are not wanted."""
    top_logprobs: int = fields.take("top_logprobs", int, default=0)
    return top_logprobs if top_logprobs or "message.output_text.logprobs" in include else None


def _text_format(fields: RequestFields, request: Generate) -> Json:
    """Returns the format that the answer is held to, as a response reports it."""
    if request.schema is None:
        return {"type": "text"}
    given: ResponseFormat = fields.take("text.format", ResponseFormat, default=ResponseFormat())
    if given.type == "json_object":
        return {"type": "json_object"}
    name = given.name if isinstance(given.name, str) else "response"
    return {"type": "json_schema", "name": name, "schema": request.schema, "strict": True}


def _id_of(item: Json) -> str:
    item_id = item.get("id")
    return item_id if isinstance(item_id, str) else ""
