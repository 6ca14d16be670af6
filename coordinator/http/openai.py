"""Writes the replies of OpenAI's chat completions and completions. `openai_request.py` reads their requests."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from rapidmoe.coordinator.chat.lossless_json import json_text
from rapidmoe.coordinator.http.adapter import Adapter, StatusError, answer_as_delta, extra_usage, server_sent_event
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.coordinator.http.openai_request import read_chat_request, read_completion_request, uses_legacy_functions
from rapidmoe.protocols.api import ToolCall
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.replies import (
    CallPiece,
    Candidate,
    Choice,
    Completion,
    Delta,
    Echo,
    PrefillProgress,
    PromptToken,
    SampledToken,
    Usage,
)

# This gives OpenAI's `type` and `code` for each of our error codes.
_ERROR_TYPE_AND_CODE = {
    "bad_request": ("invalid_request_error", "bad_request"),
    "too_long": ("invalid_request_error", "context_length_exceeded"),
    "unauthorized": ("invalid_request_error", "invalid_api_key"),
    "overloaded": ("rate_limit_error", "overloaded"),
}


class _StreamOptions(Struct):
    """Says whether a stream ends with the usage, and whether every piece of the answer has that too."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # This is vLLM's name.


def error_body(error: RequestError) -> Json:
    error_type, code = _ERROR_TYPE_AND_CODE.get(error.code, ("server_error", error.code))
    described: Json = {"message": error.message, "type": error_type, "param": None, "code": code}
    if isinstance(error, StatusError):
        described |= {"param": error.param, "code": error.api_code}
    return {"error": described}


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
    """Writes the parts of a reply that both routes share. A subclass writes what stands in each choice."""

    _ID_PREFIX: ClassVar[str]
    _RESPONSE_OBJECT: ClassVar[str]  # This is the `object` of a whole reply.
    _CHUNK_OBJECT: ClassVar[str]  # This is the `object` of a streamed chunk.

    def __init__(self, fields: RequestFields, model_name: str) -> None:
        self.user = fields.take_user("user", "safety_identifier")
        stream_options = fields.take("stream_options", _StreamOptions, default=_StreamOptions())
        self._streams_usage = stream_options.include_usage
        self._repeats_usage = stream_options.include_usage and stream_options.continuous_usage_stats
        self._usage_so_far: Json = {}
        self._common_fields: Json = {
            "id": f"{self._ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }

    def response_body(self, completion: Completion) -> Json:
        choices = [
            _choice(index, self._whole_output(answer_as_delta(choice, index)), self._finish_reason(choice))
            for index, choice in enumerate(completion.choices)
        ]
        usage = _usage(completion.usage)
        return self._common_fields | {"object": self._RESPONSE_OBJECT, "choices": choices, "usage": usage}

    def refresh_usage(self, usage_so_far: Callable[[], Usage | None]) -> None:
        if self._repeats_usage and (usage := usage_so_far()):
            self._usage_so_far = {"usage": _usage(usage)}

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        if delta.progress:
            nothing = _choice(delta.index, self._streamed_output(Delta(index=delta.index)))
            yield self._chunk(choices=[nothing], prompt_progress=_prompt_progress(delta.progress))
        if delta.echo or delta.text or delta.reasoning or delta.call_pieces or delta.logprobs:
            yield self._chunk(choices=[_choice(delta.index, self._streamed_output(delta))], **self._usage_so_far)

    def end_events(self, completion: Completion) -> Iterator[bytes]:
        for index, choice in enumerate(completion.choices):
            yield self._chunk(
                choices=[_choice(index, self._streamed_output(Delta(index=index)), self._finish_reason(choice))]
            )
        if self._streams_usage:
            yield self._chunk(choices=[], usage=_usage(completion.usage))
        yield b"data: [DONE]\n\n"

    def error_event(self, error: RequestError) -> bytes:
        return server_sent_event(error_body(error))

    def _chunk(self, **fields: object) -> bytes:
        """Returns one event of the stream, with these fields and those that every chunk repeats."""
        return server_sent_event(self._common_fields | {"object": self._CHUNK_OBJECT, **fields})

    def _finish_reason(self, choice: Choice) -> str:
        return choice.finish_reason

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
        self._is_legacy = uses_legacy_functions(fields)

    def start_events(self, prompt_tokens: int) -> Iterator[bytes]:
        opening: Json = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        for index in range(self.request.choice_count):
            yield self._chunk(choices=[_choice(index, opening)])

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        # A legacy stream could not take back a call that the model abandons, so its call comes whole, at the end.
        return super().delta_events(replace(delta, tool_calls=[], call_pieces=[]) if self._is_legacy else delta)

    def end_events(self, completion: Completion) -> Iterator[bytes]:
        for index, choice in enumerate(completion.choices):
            if self._is_legacy and choice.tool_calls:
                delta = {"function_call": _tool_call(choice.tool_calls[0])["function"]}
                yield self._chunk(choices=[_choice(index, {"delta": delta, "logprobs": None})])
        yield from super().end_events(completion)

    def _finish_reason(self, choice: Choice) -> str:
        return "function_call" if self._is_legacy and choice.finish_reason == "tool_calls" else choice.finish_reason

    def _whole_output(self, answer: Delta) -> Json:
        calls = [_tool_call(call) for call in answer.tool_calls]
        empty_message: Json = {"role": "assistant", "content": None if calls else ""}
        message = empty_message | _message_fields(answer, calls)
        if self._is_legacy and calls:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        return {"message": message, "logprobs": self._logprobs(answer)}

    def _streamed_output(self, delta: Delta) -> Json:
        calls = [_tool_call_piece(piece) for piece in delta.call_pieces]
        return {"delta": _message_fields(delta, calls), "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Delta) -> Json | None:
        """Returns a choice's `logprobs`, or None if the request did not ask for them."""
        if self.request.logprobs is None:
            return None
        return {"content": logprob_entries(delta.logprobs)}


class Completions(_OpenAIAdapter):
    """Adapts `/v1/completions`."""

    _ID_PREFIX = "cmpl"
    _RESPONSE_OBJECT = "text_completion"
    _CHUNK_OBJECT = "text_completion"

    def __init__(self, fields: RequestFields, model_name: str) -> None:
        super().__init__(fields, model_name)
        self.request = read_completion_request(fields)
        self._text_offsets = Counter[int]()  # For each choice, this is the character at which its next token begins.

    def start_events(self, prompt_tokens: int) -> Iterator[bytes]:
        return iter(())

    def _whole_output(self, answer: Delta) -> Json:
        return self._streamed_output(answer)

    def _streamed_output(self, delta: Delta) -> Json:
        """Returns a choice's text and logprobs. It advances the `text_offset`, so each delta may pass only once."""
        text = delta.echo.text + delta.text if delta.echo else delta.text
        if self.request.logprobs is None:
            return {"text": text, "logprobs": None}
        entries: list[PromptToken | SampledToken] = []
        text_offsets = []
        if delta.echo:
            entries += delta.echo.logprobs
            text_offsets += _echo_offsets(delta.echo)
            self._text_offsets[delta.index] = len(delta.echo.text)
        for sampled in delta.logprobs:
            entries.append(sampled)
            text_offsets.append(self._text_offsets[delta.index])
            self._text_offsets[delta.index] += _count_char_starts(sampled.piece)
        logprobs = {
            "tokens": [_token_text(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [_top_logprobs(entry) for entry in entries],
            "text_offset": text_offsets,
        }
        return {"text": text, "logprobs": logprobs}


def _choice(index: int, output: Json, finish_reason: str | None = None) -> Json:
    """Returns one of a reply's choices, around the fields in `output`. No `finish_reason` means that more follows."""
    return {"index": index, **output, "finish_reason": finish_reason}


def _message_fields(delta: Delta, calls: list[Json]) -> Json:
    """Returns those fields of an assistant's message that are not empty."""
    fields = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json_text(call.arguments)}}


def _prompt_progress(progress: PrefillProgress) -> Json:
    """Returns a prefill's progress under llama.cpp's names."""
    return {
        "total": progress.total_tokens,
        "cache": progress.cached_tokens,
        "processed": progress.done_tokens,
        "time_ms": round(1000 * progress.elapsed_s),
    }


def _tool_call_piece(piece: CallPiece) -> Json:
    """Returns an entry of a chunk's `tool_calls`. Clients join every string, so only the first names the call."""
    if not piece.name:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}


def _usage(usage: Usage) -> Json:
    return extra_usage(usage) | {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def logprob_entries(tokens: list[SampledToken]) -> list[Json]:
    """Returns logprobs in the form that chat completions and responses share."""
    return [
        _logprob_entry(sampled) | {"top_logprobs": [_logprob_entry(candidate) for candidate in sampled.top]}
        for sampled in tokens
    ]


def _logprob_entry(candidate: Candidate) -> Json:
    return {"token": _token_text(candidate), "bytes": list(candidate.piece), "logprob": candidate.logprob}


def _top_logprobs(entry: PromptToken | SampledToken) -> dict[str, float] | None:
    """Maps a token and the likeliest ones to their logprobs, by their texts. Of two alike, the likelier wins."""
    if entry.logprob is None:
        return None
    logprob_by_text: dict[str, float] = {}
    for candidate in entry.top:
        logprob_by_text.setdefault(_token_text(candidate), candidate.logprob)
    logprob_by_text.setdefault(_token_text(entry), entry.logprob)
    return logprob_by_text


def _echo_offsets(echo: Echo) -> list[int]:
    """Returns the character of the prompt's text at which each of its tokens begins.

    The tokenizer may have put BOS or a space before the text. Those take up none of it.
    """
    *starts, total_chars = accumulate((_count_char_starts(entry.piece) for entry in echo.logprobs), initial=0)
    added_chars = max(total_chars - len(echo.text), 0)
    return [max(start - added_chars, 0) for start in starts]


def _token_text(candidate: Candidate | PromptToken) -> str:
    """Returns a token's text, in which the bytes of an incomplete character are written as escapes."""
    return candidate.piece.decode(errors="backslashreplace")


def _count_char_starts(utf8: bytes) -> int:
    """Counts the characters that begin in some UTF-8. Every byte begins one, except those of the form 10xxxxxx."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
