"""Defines the replies that clients receive: the deltas of a stream, whole answers, scores and errors.

The names of the fields are the names on the wire. docs/protocol.md explains each of them.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from rapidmoe.protocols.api import ToolCall
from rapidmoe.protocols.errors import ErrorCode
from rapidmoe.protocols.status import ServerStatus

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class Usage(Struct, frozen=True, omit_defaults=True):
    """Reports what one request took."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # This many of the prompt's tokens came from the prefix cache.
    mean_refined: float  # This many experts' worth were refined, on average, for each token and layer.
    expert_hit_rate: float  # This fraction of the routed experts had their bases on the device.
    reasoning_tokens: int = 0  # This many of the completion's tokens were reasoning, with its markers.
    draft_tokens: int = 0  # This many guesses were checked by speculative decoding.
    accepted_tokens: int = 0  # This many of those were right.


class Candidate(Struct, frozen=True):
    """Gives the log-probability of one token at one position."""

    token: int
    piece: bytes  # This is the token's text in UTF-8, which may be only a part of a character.
    logprob: float


class SampledToken(Candidate, frozen=True):
    """Gives the log-probability of a sampled token, and in `top` those of the likeliest tokens at its position."""

    top: list[Candidate]


class PromptToken(Struct, frozen=True):
    """Gives for a token of the prompt what `SampledToken` gives for one of the answer."""

    token: int
    piece: bytes
    logprob: float | None  # Nothing predicts the first token, so there this is None and `top` is empty.
    top: list[Candidate]


class Echo(Struct, frozen=True):
    """Repeats a choice's prompt."""

    text: str
    logprobs: list[PromptToken]  # If logprobs were asked for, there is one for each token.


class CallPiece(Struct, frozen=True):
    """Holds what one tool call has gained while the model writes it.

    A call's first piece has its `id` and `name`, and its last has an `end`. One piece may be both. A call ends before
    the next begins, and no text or reasoning comes while it is open.

    A "complete" call is also in the answer's `tool_calls`, and its `arguments`, joined, are exactly what
    `msgspec.json.encode` makes of that call's. An "abandoned" call was cut short or turned out to be malformed. It is
    not in `tool_calls`, its `arguments` never become valid JSON, and what the model wrote follows as `text`. In the
    rare case that later text changes how a call has to be read, it is abandoned and then sent again as a new call.
    """

    index: int  # This counts the calls that began before this one, including any that were abandoned.
    arguments: str = ""  # This is the next fragment of JSON text.
    id: str = ""
    name: str = ""
    end: Literal["complete", "abandoned"] | None = None

    @staticmethod
    def joined(pieces: "Iterable[CallPiece]") -> "list[CallPiece]":
        """Merges consecutive pieces into one for each call."""
        calls = [list(group) for _, group in groupby(pieces, key=attrgetter("index"))]
        return [
            replace(call[0], arguments="".join(piece.arguments for piece in call), end=call[-1].end) for call in calls
        ]


class PrefillProgress(Struct, frozen=True):
    """Says how much of a prompt has been processed."""

    total_tokens: int
    cached_tokens: int
    done_tokens: int  # This includes the cached tokens.
    elapsed_s: float  # Computing the others of those took this long.

    @property
    def tokens_per_s(self) -> float | None:
        """Returns the rate so far, or None before the first chunk has ended."""
        return (self.done_tokens - self.cached_tokens) / self.elapsed_s if self.elapsed_s else None


class Delta(Struct, frozen=True, tag="delta"):
    """Holds what a streamed answer has gained since its previous delta. Any field may be empty."""

    text: str = ""
    tokens: list[int] = []
    reasoning: str = ""
    tool_calls: list[ToolCall] = []  # These come whole, all in the last delta.
    logprobs: list[SampledToken] = []
    call_pieces: list[CallPiece] = []  # These are the same calls as they are written, with one piece for each at most.
    index: int = 0  # This says which of the request's choices has gained it.
    progress: PrefillProgress | None = None  # Only a request that asks for it gets it.
    echo: Echo | None = None  # If it was asked for, one delta has it, before any of the answer.

    @property
    def text_follows_calls(self) -> bool:
        """Tells whether `call_pieces` go before `reasoning` and `text`, for an API that has them all in one order."""
        return bool(self.call_pieces) and not (self.call_pieces[0].index == 0 and self.call_pieces[0].name)

    @staticmethod
    def joined(deltas: "Sequence[Delta]") -> "Delta":
        """Merges consecutive deltas of one choice into one."""
        return Delta(
            index=deltas[0].index if deltas else 0,
            progress=next((delta.progress for delta in reversed(deltas) if delta.progress), None),
            echo=next((delta.echo for delta in deltas if delta.echo), None),
            text="".join(delta.text for delta in deltas),
            tokens=[token for delta in deltas for token in delta.tokens],
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
            logprobs=[entry for delta in deltas for entry in delta.logprobs],
            call_pieces=CallPiece.joined(piece for delta in deltas for piece in delta.call_pieces),
        )

    @staticmethod
    def joined_by_choice(deltas: "Sequence[Delta]") -> "list[Delta]":
        """Merges consecutive deltas into one for each choice that has any."""
        deltas_by_index: dict[int, list[Delta]] = {}
        for delta in deltas:
            deltas_by_index.setdefault(delta.index, []).append(delta)
        return [Delta.joined(group) for group in deltas_by_index.values()]


class Choice(Struct, frozen=True, kw_only=True):
    """Holds a whole answer. The fields that it shares with `Delta` equal all of its deltas joined."""

    text: str
    tokens: list[int]
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[SampledToken]
    finish_reason: FinishReason
    stop: str | None  # This is the stop string that ended the answer, if one did.
    echo: Echo | None = None

    @staticmethod
    def of(whole: Delta, *, finish_reason: FinishReason, stop: str | None) -> "Choice":
        """Returns the answer whose deltas, joined, are `whole`."""
        return Choice(
            text=whole.text,
            tokens=whole.tokens,
            reasoning=whole.reasoning,
            tool_calls=whole.tool_calls,
            logprobs=whole.logprobs,
            finish_reason=finish_reason,
            stop=stop,
            echo=whole.echo,
        )


class Completion(Choice, frozen=True, kw_only=True, tag="done"):
    """Answers a `Generate` request. Its own fields hold the first choice, which is usually the only one."""

    usage: Usage  # It covers all the choices.
    other_choices: list[Choice] = []

    @staticmethod
    def from_choices(choices: list[Choice], usage: Usage) -> "Completion":
        first, *others = choices
        return Completion(**asdict(first), usage=usage, other_choices=others)

    @property
    def choices(self) -> list[Choice]:
        """Returns all the choices, in the order of their indices."""
        return [self, *self.other_choices]


class Tokens(Struct, frozen=True, tag="done"):
    """Answers a `Tokenize` request."""

    tokens: list[int]


class Scores(Struct, frozen=True, omit_defaults=True, tag="done"):
    """Answers a `Score` request, with an entry for each token after the first."""

    logprobs: list[float]
    top_tokens: list[int]  # Each is the likeliest token at its position.
    finish_reason: FinishReason
    usage: Usage
    logits: bytes | None = None  # These are little-endian float32 values of shape [len(logprobs), vocabulary].


class Error(Struct, frozen=True, tag="error"):
    """Ends a request that has failed."""

    code: ErrorCode
    message: str


Reply = Delta | Completion | Tokens | Scores | ServerStatus | Error
