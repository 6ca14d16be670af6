"""What the coordinator sends every GPU worker for each step, and what the last one sends back."""

from msgspec import Struct

from rapidmoe.protocols.api import Sampling


class Draw(Struct, frozen=True, tag=True):
    """Sample a token after the segment's last row."""

    sampling: Sampling
    history: list[int]  # the whole sequence if a penalty needs it, else empty
    prompt_length: int


class Targets(Struct, frozen=True, tag=True):
    """Score these tokens, one after each row."""

    tokens: list[int]
    logits: bool


class Segment(Struct, frozen=True):
    """Consecutive tokens of one sequence: a chunk of its prompt, or its newest token."""

    tokens: list[int]
    start: int
    pages: list[int]
    refine: float
    decode_from: int  # the first position that takes the decode phase's thresholds
    wants: Draw | Targets | None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(Struct, frozen=True):
    id: int  # counts from 0, without gaps
    segments: list[Segment]


class Outcome(Struct, frozen=True):
    """Of one segment."""

    refined: int  # neurons, over all its rows and all layers
    finite: bool = True
    tokens: list[int] = []  # the drawn token, or the likeliest after each scored row
    logprobs: list[float] = []
    logits: bytes = b""


class StepResult(Struct, frozen=True):
    id: int
    outcomes: list[Outcome]
