"""Holds one request's tokens, and how far the scheduler has come with them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from rapidmoe.coordinator.scheduling.history import History
from rapidmoe.coordinator.scheduling.prefill_plan import PrefillPlan
from rapidmoe.protocols.api import Phase
from rapidmoe.protocols.steps import SampleRequest, SamplingParams, ScoreRequest


class Drafts(NamedTuple):
    """Holds guesses at the tokens that follow a sequence, for speculative decoding."""

    tokens: tuple[int, ...] = ()
    masks: tuple[bytes, ...] = ()  # Under a grammar, each says what may follow one of the tokens.
    next_from_mtp: int = 0  # The step that checks them is to bring this many new ones from the MTP head.
    room: int = 0  # Without drafts, a worker may sample this many further tokens before the coordinator sees any.


NO_DRAFTS = Drafts()


@dataclass(eq=False, kw_only=True)
class Sequence:
    """Represents a request, as the scheduler sees it.

    Attributes:
        tokens: The model's input so far. Sampled tokens are appended to it.
        refine: The request's R.
        decode_from: The first position that takes the decode phase's thresholds. It is the prompt's length, or 0 for a
            score in the decode phase.
        task: Either a token is sampled after the last one, or every position is scored.
        client: Admission is fair among clients.
        stream_from: It gets streamed prefill if at least so many tokens have to be computed. None means never.
        prefix_caching: It uses what others have left in the prefix cache, and leaves its own pages and snapshots there.
        cache_scope: It shares a prefix only with sequences of the same scope. It must be serializable as JSON.
        cache_is_private: Its scope ends with its request, so what it caches is of use only to that request's choices.
        repeats_prompt: An earlier choice of its request has the same prompt, and has computed it.
        phases_differ: At its `refine`, prefill and decode have different thresholds, and so different results.
        follow_up_positions: The conversation's next prompt is expected to agree with this one up to one of these.
        logprobs: See `SampleRequest`.
        prompt_logprobs: Unless it is None, the prompt's tokens are scored, with so many top tokens at each position.
        token_mask: See `SampleRequest`. It applies to the next token.
        drafts: They may join its next decode segment. The commit says how many were right.
    """

    tokens: list[int]
    refine: float
    decode_from: int
    task: SamplingParams | ScoreRequest
    client: Hashable = None
    stream_from: int | None = None
    prefix_caching: bool = False
    cache_scope: Hashable = None
    cache_is_private: bool = False
    repeats_prompt: bool = False
    phases_differ: bool = True
    follow_up_positions: tuple[int, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    token_mask: bytes | None = None
    drafts: Drafts = NO_DRAFTS

    # These tokens were cached, or are in a step that has been sent.
    scheduled_tokens: int = field(default=0, init=False)
    # These tokens came from the prefix cache before its first step. A preemption does not change the count.
    cached_tokens: int = field(default=0, init=False)
    prefill_plan: PrefillPlan = field(default=PrefillPlan(), init=False)
    phase: Phase = field(default="prefill", init=False)  # This is the phase of its next segment.
    awaits_token: bool = field(default=False, init=False)  # Its last token is scheduled, and the next is not known.
    last_step: int = field(default=0, init=False)  # The scheduler last put it into the step of this number.
    started: bool = field(default=False, init=False)  # It has been in a step.
    started_since_admission: bool = field(default=False, init=False)

    # No segment has gone further than this, even before a preemption.
    _furthest_scheduled: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        has_penalties = isinstance(self.task, SamplingParams) and self.task.has_penalties
        self._history = History(self.tokens) if has_penalties else None

    @property
    def unscheduled_tokens(self) -> int:
        """Returns how many tokens could be scheduled now."""
        return 0 if self.awaits_token else len(self.tokens) - self.scheduled_tokens

    @property
    def decodes_one_token(self) -> bool:
        return self.phase == "decode" and self.unscheduled_tokens == 1

    @property
    def blanks_allowed(self) -> int:
        """Returns by how many tokens its next segment may run ahead."""
        is_plain = self.decodes_one_token and self.token_mask is None and not self.drafts.tokens
        return self.drafts.room if is_plain else 0

    @property
    def max_cached_tokens(self) -> int:
        """Returns the most tokens that it may take from the prefix cache, which keeps no logits.

        Those of the last token are always needed, and so are those of any row that has yet to be scored.
        """
        return self._furthest_scheduled if self._has_rows_to_score else len(self.tokens) - 1

    @property
    def _has_rows_to_score(self) -> bool:
        return self.prompt_logprobs is not None and self._furthest_scheduled < self.decode_from - 1

    @property
    def tokens_to_stream(self) -> int:
        """Returns how many of the unscheduled tokens are to be computed by streamed prefill."""
        return min(max(self.prefill_plan.stream_until - self.scheduled_tokens, 0), self.unscheduled_tokens)

    @property
    def tokens_to_next_cut(self) -> int:
        """Returns the most tokens that its next segment may have, since a segment has to end at a snapshot."""
        for position in self.prefill_plan.snapshot_positions:
            if position > self.scheduled_tokens:
                return position - self.scheduled_tokens
        return self.unscheduled_tokens

    @property
    def long_enough_to_stream(self) -> bool:
        """Tells whether its prompt would be streamed if none of it were cached."""
        return self.stream_from is not None and self.decode_from >= self.stream_from

    def append(self, token: int, token_mask: bytes | None = None, drafts: Drafts = NO_DRAFTS) -> None:
        """Adds a sampled token, so that the sequence can be scheduled again.

        `token_mask` limits the token that is sampled next, and None allows any.
        """
        self._add_to_answer(token)
        self.token_mask = token_mask
        self.drafts = drafts
        self.awaits_token = False

    def accept_drafts(self, tokens: list[int]) -> None:
        """Adds the draft tokens that proved to be right to the answer."""
        for token in tokens:
            self._add_to_answer(token)

    def resume_at(self, position: int, plan: PrefillPlan) -> None:
        """Skips the tokens before `position`, which the prefix cache has supplied, and adopts the plan for the rest."""
        self.scheduled_tokens = position
        self.prefill_plan = plan

    def prompt_scores(self, count: int) -> ScoreRequest | None:
        """Returns the `prompt_scores` for a segment of the next `count` tokens. It must be called before `advance`."""
        if not self._has_rows_to_score:
            return None
        first = self.scheduled_tokens + 1
        return ScoreRequest(tokens=self.tokens[first : first + count], logits=False, top=self.prompt_logprobs or 0)

    def advance(self, count: int) -> SampleRequest | ScoreRequest | None:
        """Marks the next `count` tokens as scheduled, and returns the output that their segment has to ask for.

        It returns None for a chunk that does not reach the last token, since nothing is sampled after that chunk.
        """
        start = self.scheduled_tokens
        end = start + count
        if not self.started:
            self.cached_tokens = start
        self.started = True
        self.started_since_admission = True
        self.scheduled_tokens = end
        self._furthest_scheduled = max(self._furthest_scheduled, end)
        self.awaits_token = end == len(self.tokens)

        if isinstance(self.task, ScoreRequest):
            return ScoreRequest(tokens=self.task.tokens[start:end], logits=self.task.logits)
        if not self.awaits_token:
            return None
        self.phase = "decode"
        return SampleRequest(
            sampling=self.task,
            token_counts=self._history.token_counts() if self._history else None,
            token_mask=self.token_mask,
            logprobs=self.logprobs,
            draft_masks=list(self.drafts.masks),
            mtp_drafts=self.drafts.next_from_mtp,
        )

    def continue_from(self, position: int) -> None:
        """Sets where the next segment starts, after a restore or once it is known how many draft tokens were kept."""
        self.scheduled_tokens = position

    def restart(self) -> None:
        """Forgets its progress, because it has lost its pages."""
        self.scheduled_tokens = 0
        self.prefill_plan = PrefillPlan()
        self.phase = "prefill"
        self.started_since_admission = False

    def _add_to_answer(self, token: int) -> None:
        self.tokens.append(token)
        if self._history:
            self._history.add(token)
