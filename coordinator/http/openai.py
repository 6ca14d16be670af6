"""Writes the replies of OpenAI's chat completions and completions. `openai_request.py` reads their requests."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from rapidmoe.coordinator.http.adapter import Adapter, answer_as_delta, extra_usage, json_text, server_sent_event
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.coordinator.http.openai_request import read_chat_request, read_completion_request
from rapidmoe.protocols.api import Candidate, Completion, Delta, ToolCall, Usage
from rapidmoe.protocols.errors import RequestError

# This gives OpenAI's `type` and `code` for each of our error codes.
_ERROR_TYPE_AND_CODE = {
    "bad_request": ("invalid_request_error", "bad_request"),
    "too_long": ("invalid_request_error", "context_length_exceeded"),
    "unauthorized": ("invalid_request_error", "invalid_api_key"),
    "overloaded": ("rate_limit_error", "overloaded"),
}


class _StreamOptions(Struct):
    """Says whether a stream ends with a chunk that holds the usage."""

    include_usage: bool | None = None


def error_body(error: RequestError) -> Json:
    error_type, code = _ERROR_TYPE_AND_CODE.get(error.code, ("server_error", error.code))
    return {"error": {"message": error.message, "type": error_type, "param": None, "code": code}}


def model_card(name: str, context_tokens: int, created_unix_s: int) -> Json:
    """Returns an entry of `/v1/models`. As in vLLM, it gives the context as `max_model_len`."""
    return {
        "id": name,
        "object": "model",
        "created": created_unix_s,
        "owned_by": "rapidmoe",
        "max_model_len": context_tokens,
    }


class _OpenAIAdapter(Adapter):
    """Writes the parts of a reply that both routes share. A subclass writes what stands in the reply's one choice."""

    _ID_PREFIX: ClassVar[str]
    _RESPONSE_OBJECT: ClassVar[str]  # This is the `object` of a whole reply.
    _CHUNK_OBJECT: ClassVar[str]  # This is the `object` of a streamed chunk.

    def __init__(self, fields: RequestFields, model_name: str) -> None:
        self.user = fields.take_user("user", "safety_identifier")
        stream_options = fields.take("stream_options", _StreamOptions, default=_StreamOptions())
        self._streams_usage = stream_options.include_usage
        self._common_fields: Json = {
            "id": f"{self._ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }

    def response_body(self, completion: Completion) -> Json:
        choice = _choice(self._whole_output(answer_as_delta(completion)), completion.finish_reason)
        usage = _usage(completion.usage)
        return self._common_fields | {"object": self._RESPONSE_OBJECT, "choices": [choice], "usage": usage}

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        if delta.text or delta.reasoning or delta.tool_calls or delta.logprobs:
            yield self._chunk(choices=[_choice(self._streamed_output(delta))])

    def end_events(self, completion: Completion) -> Iterator[bytes]:
        yield self._chunk(choices=[_choice(self._streamed_output(Delta()), completion.finish_reason)])
        if self._streams_usage:
            yield self._chunk(choices=[], usage=_usage(completion.usage))
        yield b"data: [DONE]\n\n"

    def error_event(self, error: RequestError) -> bytes:
        return server_sent_event(error_body(error))

    def _chunk(self, **fields: object) -> bytes:
        """Returns one event of the stream, with these fields and those that every chunk repeats."""
        return server_sent_event(self._common_fields | {"object": self._CHUNK_OBJECT, **fields})

    @abstractmethod
    def _whole_output(self, answer: Delta) -> Json:
        """Returns the fields of a choice that hold a whole answer."""

    @abstractmethod
    def _streamed_output(self, delta: Delta) -> Json:
        """Returns the fields of a choice that hold the next piece of an answer."""


class ChatCompletions(_OpenAIAdapter):
    """Adapts `/v1/chat/completions`."""

    _ID_PREFIX = "chatcmpl"
    _RESPONSE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, fields: RequestFields, model_name: str) -> None:
        super().__init__(fields, model_name)
        self.request = read_chat_request(fields)

    def start_events(self, prompt_tokens: int) -> Iterator[bytes]:
        yield self._chunk(choices=[_choice({"delta": {"role": "assistant", "content": ""}, "logprobs": None})])

    def _whole_output(self, answer: Delta) -> Json:
        calls = [_tool_call(call) for call in answer.tool_calls]
        empty_message: Json = {"role": "assistant", "content": None if calls else ""}
        return {"message": empty_message | _message_fields(answer, calls), "logprobs": self._logprobs(answer)}

    def _streamed_output(self, delta: Delta) -> Json:
        # All calls come in one delta, so a call's index in that is also its index in the answer.
        calls = [_tool_call(call) | {"index": index} for index, call in enumerate(delta.tool_calls)]
        return {"delta": _message_fields(delta, calls), "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Delta) -> Json | None:
        """Returns a choice's `logprobs`, or None if the request did not ask for them."""
        if self.request.logprobs is None:
            return None
        entries = [
            _logprob_entry(sampled) | {"top_logprobs": [_logprob_entry(candidate) for candidate in sampled.top]}
            for sampled in delta.logprobs
        ]
        return {"content": entries}


class Completions(_OpenAIAdapter):
    """Adapts `/v1/completions`."""

    _ID_PREFIX = "cmpl"
    _RESPONSE_OBJECT = "text_completion"
    _CHUNK_OBJECT = "text_completion"

    def __init__(self, fields: RequestFields, model_name: str) -> None:
        super().__init__(fields, model_name)
        self.request = read_completion_request(fields)
        self._text_offset_chars = 0  # This is where the next token begins in the answer's text.

    def start_events(self, prompt_tokens: int) -> Iterator[bytes]:
        return iter(())

    def _whole_output(self, answer: Delta) -> Json:
        return self._streamed_output(answer)

    def _streamed_output(self, delta: Delta) -> Json:
        """Returns a choice's text and logprobs. It advances the `text_offset`, so each delta may pass only once."""
        if self.request.logprobs is None:
            return {"text": delta.text, "logprobs": None}
        text_offsets = []
        top_logprobs = []
        for sampled in delta.logprobs:
            text_offsets.append(self._text_offset_chars)
            self._text_offset_chars += _count_char_starts(sampled.piece)
            top_logprobs.append({_token_text(candidate): candidate.logprob for candidate in (*sampled.top, sampled)})
        logprobs = {
            "tokens": [_token_text(sampled) for sampled in delta.logprobs],
            "token_logprobs": [sampled.logprob for sampled in delta.logprobs],
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }
        return {"text": delta.text, "logprobs": logprobs}


def _choice(output: Json, finish_reason: str | None = None) -> Json:
    """Returns a reply's only choice, around the fields in `output`. No `finish_reason` means that more follows."""
    return {"index": 0, **output, "finish_reason": finish_reason}


def _message_fields(delta: Delta, calls: list[Json]) -> Json:
    """Returns those fields of an assistant's message that are not empty."""
    fields = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json_text(call.arguments)}}


def _usage(usage: Usage) -> Json:
    return extra_usage(usage) | {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _logprob_entry(candidate: Candidate) -> Json:
    return {"token": _token_text(candidate), "bytes": list(candidate.piece), "logprob": candidate.logprob}


def _token_text(candidate: Candidate) -> str:
    """Returns a token's text, in which the bytes of an incomplete character are written as escapes."""
    return candidate.piece.decode(errors="backslashreplace")


def _count_char_starts(utf8: bytes) -> int:
    """Counts the characters that begin in some UTF-8. Every byte begins one, except those of the form 10xxxxxx."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
