"""What the coordinator sends every GPU worker for each step, and what they send back."""

from operator import add

from msgspec import Struct
from msgspec.structs import astuple

from rapidmoe.protocols.api import Phase, Times

NO_SLOT = -1


class SamplingParams(Struct, frozen=True, kw_only=True):
    """The defaults apply where neither a request nor the model's files set a parameter."""

    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class TokenCounts(Struct, frozen=True):
    """The distinct tokens of a sequence. Both fields are arrays of int32, of the same length."""

    tokens: bytes
    answer_counts: bytes  # They tell how often each token is in the answer.


class SampleRequest(Struct, frozen=True, tag=True):
    """Sample a token after the segment's last row."""

    sampling: SamplingParams
    seen: TokenCounts | None = None  # It is given if a penalty needs it.
    allowed: bytes | None = None  # a bit for each token, lowest first
    logprobs: int | None = None  # report the token's, and those of so many of the likeliest


class ScoreRequest(Struct, frozen=True, tag=True):
    """Score these tokens, one after each row."""

    tokens: list[int]
    logits: bool


class PageCopy(Struct, frozen=True):
    """Asks for a copy of a KV page in every layer, so that a sequence can go on from the middle of a shared page."""

    source: int
    target: int


class Segment(Struct, frozen=True):
    """Consecutive tokens of one sequence: a chunk of its prompt, or its newest token."""

    tokens: list[int]
    start: int
    pages: list[int]
    refine: float
    decode_from: int  # the first position that takes the decode phase's thresholds
    output: SampleRequest | ScoreRequest | None
    read_slot: int = NO_SLOT  # It holds the recurrent state before these tokens. Without one, that state is zeros.
    write_slot: int = NO_SLOT  # It receives the recurrent state after them. Without one, that state is dropped.
    page_copy: PageCopy | None = None  # It is made before the step runs.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(Struct, frozen=True):
    id: int  # counts from 0, without gaps
    segments: list[Segment]  # with none, each worker in turn measures what its cache needs to know
    streamed: bool = False  # then it has one
    warm_up: bool = False  # its tokens are made up, so the caches must learn nothing from it

    @property
    def phase(self) -> Phase:
        """A step with any row of a prompt counts as prefill."""
        return "decode" if all(len(s.tokens) == 1 and s.start >= s.decode_from for s in self.segments) else "prefill"


class Counts(Struct, frozen=True):
    """Over all layers."""

    refined: int = 0  # neurons
    missed: int = 0  # routed experts that were not cached
    copied: int = 0  # of those, the ones that were brought to the device when their layer came
    prefetched: int = 0  # and the ones that were brought before

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, astuple(self), astuple(other)))


COUNTS = len(Counts.__struct_fields__)


class Outcome(Struct, frozen=True):
    """Of one segment."""

    counts: Counts  # of all its rows
    finite: bool = True
    tokens: list[int] = []  # the drawn token, or the likeliest after each scored row
    logprobs: list[float] = []
    logits: bytes = b""
    likeliest: list[tuple[int, float]] = []  # of a draw: tokens and their logprobs


class StepResult(Struct, frozen=True):
    phase: Phase
    times: Times  # this worker's share
    outcomes: list[Outcome] | None  # only the last worker has them
