"""Decodes several tokens for one message of the coordinator, which vLLM calls multi-step scheduling."""

from collections.abc import Callable

from msgspec.structs import replace

from rapidmoe.gpu_worker.sampler import after_draft
from rapidmoe.protocols.steps import MAX_PRECEDING_TOKENS, Counts, Outcome, SampleRequest, Segment


def run_ahead(segments: list[Segment], run_pass: Callable[[list[Segment]], list[Outcome]]) -> list[Outcome]:
    """Feeds each segment's sampled token back to it, until it has no blank left or has sampled an end token."""
    outcomes = [Outcome(Counts())] * len(segments)
    running = {
        number: replace(segment, tokens=segment.tokens[:1], draft_count=0) for number, segment in enumerate(segments)
    }
    while running:
        latest = zip(list(running.items()), run_pass(list(running.values())), strict=True)
        for (number, segment), outcome in latest:
            outcomes[number] = _joined(outcomes[number], outcome)
            assert isinstance(segment.output, SampleRequest)
            is_over = not outcome.finite or outcome.tokens[0] in segment.output.sampling.end_tokens
            if is_over or segment.end == segments[number].end:
                del running[number]
                continue
            running[number] = replace(
                segment,
                tokens=outcome.tokens,
                start=segment.end,
                output=after_draft(segment.output, 0, outcome.tokens[0]),
                page_copy=None,
                preceding_tokens=(segment.preceding_tokens + segment.tokens)[-MAX_PRECEDING_TOKENS:],
            )
    return outcomes


def _joined(earlier: Outcome, later: Outcome) -> Outcome:
    return Outcome(
        counts=earlier.counts + later.counts,
        finite=later.finite,
        tokens=earlier.tokens + later.tokens,
        logprobs=earlier.logprobs + later.logprobs,
        likeliest=earlier.likeliest + later.likeliest,
    )
