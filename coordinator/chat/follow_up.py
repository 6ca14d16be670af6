"""Predicts how much of a prompt the conversation's next prompt will repeat.

A recurrent model can resume only from a snapshot, so the snapshot has to lie where the two prompts still agree. That
is not always the prompt's end: many templates open the reasoning there, and leave it out once the answer is past.
The way to find out is to render the next prompt, with a made-up answer.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from rapidmoe.protocols.api import Generate, Message, ToolCall

# Text is tokenized from this far before two prompts part, since what follows a token can change where it ends.
_MARGIN_CHARS = 256
# A second snapshot is not worth its slot if it saves fewer tokens than this.
_MIN_DISTANCE_TOKENS = 8
_CALL_ID = "followup0"


def likely_follow_ups(request: Generate) -> list[list[Message]]:
    """Returns the ways in which a conversation may go on: with the user's next message, or with a tool's result.

    The answers have no reasoning, because a client need not send it back.
    """
    answer = f"{request.answer_prefix}Yes."
    follow_ups = [[Message(role="assistant", content=answer), Message(role="user", content="Why?")]]
    if request.callable_tools:
        call = ToolCall(name=request.tools[0].name, arguments={}, id=_CALL_ID)
        calling = Message(role="assistant", content=request.answer_prefix, tool_calls=[call])
        result = Message(role="tool", content="Done.", tool_call_id=_CALL_ID, name=call.name)
        follow_ups.append([calling, result])
    return follow_ups


def count_agreeing_tokens(text: str, token_count: int, next_text: str, encode: Callable[[str], list[int]]) -> int:
    """Returns how many tokens two texts have in common at their start. The first text has `token_count` tokens.

    Only the first text's end is tokenized again, so a long conversation costs little more than a short one.
    """
    agreeing_chars = _common_prefix_length(text, next_text)
    start = max(agreeing_chars - _MARGIN_CHARS, 0)
    last_tokens = encode(text[start:])
    next_tokens = encode(next_text[start : agreeing_chars + _MARGIN_CHARS])
    differing_tokens = len(last_tokens) - _common_prefix_length(last_tokens, next_tokens)
    return max(token_count - differing_tokens, 0)


def distinct_positions(positions: list[int]) -> tuple[int, ...]:
    """Sorts the token positions for snapshots. It drops position 0, and any that is too close to the last one kept."""
    kept: list[int] = []
    for position in sorted(positions):
        if position > 0 and (not kept or position - kept[-1] >= _MIN_DISTANCE_TOKENS):
            kept.append(position)
    return tuple(kept)


def _common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns how many leading items are equal. It bisects, because comparing slices is far faster than a loop."""
    indices = range(min(len(first), len(second)))
    return bisect_left(indices, True, key=lambda index: first[: index + 1] != second[: index + 1])
