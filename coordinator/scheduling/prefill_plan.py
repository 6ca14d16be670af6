"""Decides where a prompt's recurrent state is kept as a snapshot, and how much of the prompt is streamed.

Recurrent state cannot be rewound, and it exists only at the end of a segment. So a later request can resume only from
a position at which a prefill chunk ended and the state was kept. A position is a count of the tokens before it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rapidmoe.protocols.plan import PAGE_TOKENS

MIN_SNAPSHOT_INTERVAL_TOKENS = 2048

_MIN_BRANCH_TOKENS = 128  # A snapshot at a branch takes a slot, so it has to save at least this many tokens.
_SLOTS_PER_INTERVAL_SNAPSHOT = 4


@dataclass(frozen=True, kw_only=True)
class PrefillPlan:
    """Describes how the part of a prompt that was not cached is computed.

    Attributes:
        snapshot_positions: A chunk ends at each of these, and the state there is kept. They are in ascending order.
        branch_position: This is the one of them at which the prompt leaves the pages of an earlier prompt, if any.
        stream_until: The tokens before this position are computed by streamed prefill.
    """

    snapshot_positions: tuple[int, ...] = ()
    branch_position: int | None = None
    stream_until: int = 0


def answer_snapshot_positions(prompt_tokens: int, follow_up_positions: Iterable[int]) -> set[int]:
    """Returns the positions from which the next turn, or the same request sent again, can resume.

    Each is at most `prompt_tokens - 1`, because a repeated request must compute the last token to get its logits.

    `follow_up_positions` are where the next turn's prompt is expected to differ from this one. The position before the
    last token is added only if it saves at least a page over the latest of them.
    """
    last = prompt_tokens - 1
    positions = {min(position, last) for position in follow_up_positions}
    if last - max(positions, default=0) >= PAGE_TOKENS:
        positions.add(last)
    return positions


def snapshot_interval(prompt_tokens: int, state_slots: int, min_interval_tokens: int) -> int:
    """Returns the number of tokens between a long prompt's snapshots.

    They are spaced to take at most a quarter of the state slots, or one slot if that is more.
    """
    snapshots = max(state_slots // _SLOTS_PER_INTERVAL_SNAPSHOT, 1)
    return max(prompt_tokens // (snapshots + 1), min_interval_tokens)


def plan_prefill(
    *, start: int, prompt_tokens: int, answer_positions: set[int], matched_until: int, stream_from: int | None
) -> PrefillPlan:
    """Plans the prefill of a prompt whose first `start` tokens come from the prefix cache.

    `matched_until` is the end of the cached pages that match the prompt. If it is past `start`, an earlier prompt had
    those tokens but left no snapshot there. They are likely to be a shared system prompt, so this prompt leaves one.

    `answer_positions` are where snapshots are wanted for the next turn. `stream_from` is the fewest tokens that get
    streamed prefill, or None if that is off.
    """
    positions = {position for position in answer_positions if position > start}

    min_branch_tokens = _MIN_BRANCH_TOKENS
    if stream_from is not None and prompt_tokens - start >= stream_from:
        # One more streamed chunk costs about as much as this many tokens that are not streamed.
        min_branch_tokens = max(min_branch_tokens, stream_from)
    branch_position = None
    if matched_until - start >= min_branch_tokens:
        branch_position = matched_until
        positions.add(branch_position)

    return PrefillPlan(
        snapshot_positions=tuple(sorted(positions)),
        branch_position=branch_position,
        stream_until=_stream_until(start, prompt_tokens, positions, stream_from),
    )


def _stream_until(start: int, prompt_tokens: int, snapshot_positions: set[int], stream_from: int | None) -> int:
    """Returns the position at which streamed prefill ends, or 0 if the prompt gets none.

    A snapshot ends a chunk, and each streamed chunk copies every expert's weights. So if fewer than `stream_from`
    tokens follow a snapshot, they get ordinary prefill.
    """
    if stream_from is None:
        return 0
    near_the_end = [position for position in snapshot_positions if prompt_tokens - position < stream_from]
    end = min(near_the_end, default=prompt_tokens)
    return end if end - start >= stream_from else 0
