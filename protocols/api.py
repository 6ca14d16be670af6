"""What clients send and receive (docs/protocol.md)."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rapidmoe.protocols.errors import ErrorCode

WIRE_VERSION = 1
MAX_FRAME_BYTES = 8 << 20
MAX_LOGITS_BYTES = 256 << 20
HEARTBEAT_MS = 1000

Phase = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length", "cancelled"]

_Token = Annotated[int, Meta(ge=0)]
_Refine = Annotated[float, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str


class Sampling(Struct, frozen=True, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.7
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    seed: int | None = None

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class Generate(Sampling, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="op", tag="generate"):
    prompt: str | None = None
    tokens: list[_Token] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    ignore_eos: bool = False
    refine: _Refine | None = None
    stream: bool = False

    def __post_init__(self) -> None:
        if [self.prompt, self.tokens, self.messages].count(None) != 2:
            raise ValueError("give exactly one of `prompt`, `tokens` and `messages`")


class Score(Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag="score"):
    tokens: Annotated[list[_Token], Meta(min_length=2)]
    refine: _Refine | None = None
    phase: Phase = "prefill"
    logits: bool = False


class Cancel(Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag="cancel"):
    pass


class Status(Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag="status"):
    pass


Request = Generate | Score | Cancel | Status


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    mean_refined: float
    expert_hit_rate: float


class Delta(Struct, frozen=True, tag="delta"):
    text: str
    tokens: list[int]


class Completion(Struct, frozen=True, tag="done"):
    text: str
    tokens: list[int]
    finish_reason: FinishReason
    usage: Usage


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


class ServerStatus(Struct, frozen=True, tag="done"):
    ready: bool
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
    recipe: str
    stream_from: int | None
    experts: ExpertCounts


class Error(Struct, frozen=True, tag="error"):
    code: ErrorCode
    message: str


Reply = Delta | Completion | Scores | ServerStatus | Error
