"""What clients send and receive (docs/protocol.md)."""

from collections.abc import Sequence
from operator import add, sub
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json
from msgspec.structs import astuple

from rapidmoe.protocols.errors import ErrorCode

WIRE_VERSION = 1
MAX_FRAME_BYTES = 8 << 20
MAX_LOGITS_BYTES = 256 << 20
MAX_CONTAINERS = 200_000  # These are a request's lists and maps, each of which takes far more memory than bytes.
MAX_VALUES = 1_100_000  # This is enough for the tokens of a context of a million.
MAX_RECORDS = 20_000  # These are a request's messages, content parts, tool calls and tools together.
MAX_SCHEMA_BYTES = 1 << 20
MAX_DEPTH = 100
HEARTBEAT_MS = 1000

Phase = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]

_Token = Annotated[int, Meta(ge=0)]
_Refine = Annotated[float, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]


def nests_too_deeply(value: object) -> bool:
    """Tells whether a JSON value has more than MAX_DEPTH levels of lists and objects."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        groups = [each.values() if isinstance(each, dict) else each for each in level]
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


class Tool(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None


class NamedTool(Struct, frozen=True, forbid_unknown_fields=True):
    name: str


class ToolCall(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any]
    id: str = ""

    def __post_init__(self) -> None:
        if nests_too_deeply(self.arguments):
            raise ValueError(f"a call's `arguments` may nest {MAX_DEPTH} levels deep at most")


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""
    parts: list[str] = []  # These may replace `content`. They are joined as the model's chat template joins them.

    def __post_init__(self) -> None:
        if self.content and self.parts:
            raise ValueError("a message has either `content` or `parts`")
        if (self.reasoning or self.tool_calls) and self.role != "assistant":
            raise ValueError("only the assistant's messages have `reasoning` or `tool_calls`")


class SamplingOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sampling parameters that a request or a model's files set. None means that one is not set."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None


class Generate(SamplingOptions, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="op", tag="generate"):
    prompt: str | None = None
    tokens: list[_Token] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    ignore_eos: bool = False
    refine: _Refine | None = None
    stream: bool = False
    reuse: bool = True
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    schema: dict[str, Any] | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    thinking_budget: Annotated[int, Meta(ge=0)] | None = None
    answer_prefix: str = ""

    def __post_init__(self) -> None:
        if [self.prompt, self.tokens, self.messages].count(None) != 2:
            raise ValueError("give exactly one of `prompt`, `tokens` and `messages`")
        if not -(2**63) <= (self.seed or 0) < 2**64 or (self.top_k or 0) >= 2**64:  # JSON has no such limit.
            raise ValueError("`seed` and `top_k` must fit in 64 bits")
        thinks = self.thinking is not None or self.thinking_budget is not None
        if self.messages is None and (self.tools or thinks or self.answer_prefix):
            raise ValueError("`tools`, `thinking`, `thinking_budget` and `answer_prefix` go with `messages`")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two of the `tools` have one name")
        if self.must_call and not self.callable_tools:
            raise ValueError("`tool_choice` asks for a tool that is not in `tools`")
        if self.answer_prefix and (self.constrained or self.thinking):
            raise ValueError("an answer that is already begun cannot take `thinking`, a schema or a forced tool")
        if self.ignore_eos and self.constrained:
            raise ValueError("`ignore_eos` cannot go with a schema or a forced tool")
        if any(nests_too_deeply(schema) for schema in (self.schema, *(tool.parameters for tool in self.tools))):
            raise ValueError(f"a schema may nest {MAX_DEPTH} levels deep at most")
        if len(json.encode([self.schema, self.tools])) > MAX_SCHEMA_BYTES:
            raise ValueError(f"`tools` and `schema` together may have {MAX_SCHEMA_BYTES} bytes of JSON at most")

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools if tool.name == self.tool_choice.name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)

    @property
    def constrained(self) -> bool:
        return self.schema is not None or self.must_call or any(tool.strict for tool in self.callable_tools)


class Tokenize(Generate, frozen=True, kw_only=True, tag="tokenize"):
    """Asks only for the tokens of the prompt."""


class Score(Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag="score"):
    tokens: Annotated[list[_Token], Meta(min_length=2)]
    refine: _Refine | None = None
    phase: Phase = "prefill"
    logits: bool = False


class Cancel(Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag="cancel"):
    pass


class Status(Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag="status"):
    pass


Request = Generate | Tokenize | Score | Cancel | Status


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    mean_refined: float
    expert_hit_rate: float


class Candidate(Struct, frozen=True):
    token: int
    piece: bytes  # its text in UTF-8, which may be part of a character
    logprob: float


class Drawn(Candidate, frozen=True):
    top: list[Candidate]


class Delta(Struct, frozen=True, tag="delta"):
    text: str = ""
    tokens: list[int] = []
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    logprobs: list[Drawn] = []

    @staticmethod
    def joined(deltas: "Sequence[Delta]") -> "Delta":
        return Delta(
            "".join(delta.text for delta in deltas),
            [token for delta in deltas for token in delta.tokens],
            "".join(delta.reasoning for delta in deltas),
            [call for delta in deltas for call in delta.tool_calls],
            [drawn for delta in deltas for drawn in delta.logprobs],
        )


class Completion(Struct, frozen=True, tag="done"):
    text: str
    tokens: list[int]
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[Drawn]
    finish_reason: FinishReason
    stop: str | None  # the stop string that ended it
    usage: Usage


class Tokens(Struct, frozen=True, tag="done"):
    tokens: list[int]


class Scores(Struct, frozen=True, omit_defaults=True, tag="done"):
    logprobs: list[float]
    top_tokens: list[int]
    finish_reason: FinishReason
    usage: Usage
    logits: bytes | None = None  # little-endian float32, [len(logprobs), vocabulary]


class Worker(Struct, frozen=True):
    role: Literal["gpu", "cpu"]
    pid: int
    layers: list[int]
    device: str | None
    node: int | None
    cpus: list[int]
    threads: int
    weight_bytes: int
    allocated_bytes: int | None = None


class ExpertCounts(Struct, frozen=True):
    routed: int
    missed: int
    copied: int
    prefetched: int


class Times(Struct, frozen=True):
    """Of some steps. Workers that are busy at once all count, so the parts may add up to more than `total_s`."""

    steps: int = 0
    rows: int = 0
    total_s: float = 0
    layers_s: float = 0
    refining_s: float = 0  # the CPU workers' time, which lies within `layers_s`
    head_s: float = 0
    sampling_s: float = 0

    def __add__(self, other: "Times") -> "Times":
        return Times(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Times") -> "Times":
        return Times(*map(sub, astuple(self), astuple(other)))

    @property
    def parts_s(self) -> dict[str, float]:
        return {
            "layers": max(self.layers_s - self.refining_s, 0),
            "refining": self.refining_s,
            "head": self.head_s,
            "sampling": self.sampling_s,
            "coordination": max(self.total_s - self.layers_s - self.head_s - self.sampling_s, 0),
        }


class ServerStatus(Struct, frozen=True, tag="done"):
    ready: bool
    trouble: str | None
    model: str
    workers: list[Worker]
    pid: int
    context: int
    vocab_size: int
    refine: float
    max_refine: int
    running: int
    waiting: int
    kv_pages: int
    free_kv_pages: int
    reusable_kv_pages: int
    preemptions: int
    recipe: str
    stream_from: int | None
    experts: ExpertCounts
    times: dict[Phase, Times]


class Error(Struct, frozen=True, tag="error"):
    code: ErrorCode
    message: str


Reply = Delta | Completion | Tokens | Scores | ServerStatus | Error
