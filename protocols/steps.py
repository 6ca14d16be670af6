"""Defines the steps that the coordinator sends to every GPU worker, and the results that they send back."""

from operator import add

from msgspec import Struct
from msgspec.structs import astuple, replace

from rapidmoe.protocols.api import Phase
from rapidmoe.protocols.status import StepTimes

NO_SLOT = -1  # A segment has this as its `read_slot` or `write_slot` if it has no such slot of recurrent state.
NO_PAGE = -1
MAX_GRAPH_ROWS = 32  # No larger decode step is replayed from a graph, so drafts do not grow a step beyond this.
MAX_PRECEDING_TOKENS = 7  # A segment repeats this many of the tokens before it, for tables that n-grams look up.


class LogitBias(Struct, frozen=True):
    """Lists distinct tokens as int32, and as float32 what is added to their logits. Minus infinity bans a token."""

    tokens: bytes
    biases: bytes


class SamplingParams(Struct, frozen=True, kw_only=True):
    """Says how to sample. The defaults apply where neither a request nor the model's files set a parameter."""

    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int = 0  # With 0, no token is cut off.
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    logit_bias: LogitBias | None = None
    end_tokens: list[int] = []  # A segment that runs ahead stops at one of these.
    first_end_position: int = 0  # The `end_tokens` are banned at the positions before this.

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class TokenCounts(Struct, frozen=True):
    """Lists the distinct tokens of a sequence, for the penalties. Both fields are int32 arrays of the same length."""

    tokens: bytes
    answer_counts: bytes  # They tell how often each token is in the answer.


class SampleRequest(Struct, frozen=True, tag=True):
    """Asks for a token to be sampled before the segment's drafts, and for one more after each draft that it matches."""

    sampling: SamplingParams
    token_counts: TokenCounts | None = None  # They are given if a penalty needs them.
    token_mask: bytes | None = None  # It has a bit for each token, lowest first, which is set if the token is allowed.
    logprobs: int | None = None  # If it is given, the logprobs of the token and of so many top tokens are reported.
    draft_masks: list[bytes] = []  # If there is a `token_mask`, one of these takes its place after each draft.
    mtp_drafts: int = 0  # The MTP head is to guess this many tokens after the last that is sampled.


class ScoreRequest(Struct, frozen=True, tag=True):
    """Asks for the logprobs of these tokens, one after each row, and optionally for all logits."""

    tokens: list[int]
    logits: bool
    top: int = 0  # So many of the likeliest tokens after each row are reported too.


class PageCopy(Struct, frozen=True):
    """Asks for a copy of a KV page in every layer, so that a sequence can go on from the middle of a shared page."""

    source: int
    target: int


class FrameId(Struct, frozen=True, array_like=True):
    """Names the host memory of one entry of the prefix cache. Pages' and snapshots' frames are counted apart."""

    is_snapshot: bool
    index: int


class HostCopy(Struct, frozen=True, array_like=True):
    """Asks for a copy, in every layer, between a frame of host memory and a KV page, a state slot or both."""

    to_host: bool
    frame: FrameId
    page: int  # It may be `NO_PAGE`.
    slot: int  # It is `NO_SLOT` unless the frame is a snapshot's.


class Segment(Struct, frozen=True):
    """Holds consecutive tokens of one sequence: a chunk of its prompt, or its newest tokens."""

    tokens: list[int]
    start: int  # This is the position of the first token.
    pages: list[int]  # This is the sequence's page table, up to the last token.
    refine: float  # This is R, the amount of refinement for these tokens.
    decode_from: int  # This is the first position that takes the decode phase's thresholds.
    output: SampleRequest | ScoreRequest | None  # It is None if no logits are needed, as in the middle of a prompt.
    read_slot: int = NO_SLOT  # It holds the recurrent state before these tokens. Without one, that state is zeros.
    write_slot: int = NO_SLOT  # It receives the recurrent state after them. Without one, that state is dropped.
    page_copy: PageCopy | None = None  # It is made before the step runs.
    phase: Phase = "prefill"  # It is "decode" if the first token has just been sampled.
    preceding_tokens: list[int] = []  # These are the last `MAX_PRECEDING_TOKENS` before `start`, or all if fewer.
    prompt_scores: ScoreRequest | None = None  # It scores the first rows: those that a token of the prompt follows.
    draft_count: int = 0  # This many of the last tokens are drafts.
    runs_ahead: bool = False  # Its drafts are blanks. The worker fills each with the token that a pass samples.
    next_token: int | None = None  # It follows a chunk that samples nothing. The MTP head takes each row's next token.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def filled(self, outcome: "Outcome") -> "Segment":
        """Returns a segment that ran ahead, with the tokens that it ran in place of its blanks."""
        return replace(self, tokens=self.tokens[:1] + outcome.tokens[:-1], draft_count=outcome.accepted_drafts)

    def kept_tokens(self, outcome: "Outcome") -> int:
        """Returns its length without the drafts that were rejected."""
        rejected = self.draft_count - outcome.accepted_drafts if self.draft_count else 0
        return len(self.tokens) - rejected


class Step(Struct, frozen=True):
    """Describes one forward pass, or a few if it runs ahead. Every worker runs the steps in the order of their ids."""

    id: int  # The ids count from 0, without gaps.
    segments: list[Segment]  # Without these or copies, each worker in turn measures what its expert cache needs.
    streamed: bool = False  # A step of streamed prefill has one segment.
    warm_up: bool = False  # Its tokens are made up, so the expert caches must learn nothing from it.
    copies: tuple[HostCopy, ...] = ()  # They are made in this order, before anything else.

    @property
    def phase(self) -> Phase:
        """Returns "prefill" if any segment is prefill."""
        return "decode" if all(segment.phase == "decode" for segment in self.segments) else "prefill"


class Counts(Struct, frozen=True):
    """Counts the work on routed experts, summed over all layers."""

    refined: int = 0  # These neurons were refined.
    missed: int = 0  # These routed experts were not in the expert cache.
    copied: int = 0  # Of the missed experts, these were copied to the device when their layer came.
    prefetched: int = 0  # Of the missed experts, these were copied earlier.

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, astuple(self), astuple(other)))


COUNTS = len(Counts.__struct_fields__)  # An array of counts has this many columns, in the order of the fields.


class Outcome(Struct, frozen=True):
    """Holds the result of one segment."""

    counts: Counts  # They are summed over its rows.
    finite: bool = True  # It is false if a logit was NaN or infinite.
    tokens: list[int] = []  # These are the sampled tokens, or the top token after each scored row.
    logprobs: list[float] = []  # Each is that of a sampled token, or of a token that was to be scored.
    logits: bytes = b""  # If a `ScoreRequest` asked for them, they are float32 values of shape [rows, vocabulary].
    # For each of the `logprobs`, these are the top tokens at its position, with their own logprobs.
    likeliest: list[list[tuple[int, float]]] = []
    prompt_scores: "Outcome | None" = None  # This answers the segment's `prompt_scores`.
    drafts: list[int] = []  # These are the MTP head's guesses at the tokens that follow.

    @property
    def accepted_drafts(self) -> int:
        """Returns how many of a segment's drafts were right, if it asked for sampling."""
        return max(len(self.tokens) - 1, 0)


class StepResult(Struct, frozen=True):
    """Holds one worker's report on a step."""

    phase: Phase
    times: StepTimes  # They cover only this worker's part of the step.
    outcomes: list[Outcome] | None  # Only the last worker has them.
