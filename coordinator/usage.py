"""Adds up the work that requests cause, for their `usage` and for the server's status."""

from dataclasses import dataclass, field

from rapidmoe.coordinator.job import Progress
from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.protocols.replies import Usage
from rapidmoe.protocols.status import ExpertCounts
from rapidmoe.protocols.steps import Counts


@dataclass
class Work:
    """Sums the segments of one request, or of many. Rows that are computed again after a preemption count again."""

    rows: int = 0
    prefill_rows: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    counts: Counts = field(default_factory=Counts)

    def add_segment(self, progress: Progress) -> None:
        self.rows += len(progress.segment.tokens)
        if progress.segment.phase == "prefill":
            self.prefill_rows += len(progress.segment.tokens)
        self.counts += progress.outcome.counts
        if progress.segment.draft_count and not progress.segment.runs_ahead:
            self.draft_tokens += progress.segment.draft_count
            self.accepted_tokens += progress.outcome.accepted_drafts


class UsageMeter:
    """Turns a request's work into its `Usage`, and the engine's into its counts of experts."""

    def __init__(self, *, moe_layers: int, top_k: int, expert_width: int, has_residuals: bool) -> None:
        self._experts_per_row = moe_layers * top_k
        self._top_k = top_k
        self._expert_width = expert_width
        self._has_residuals = has_residuals

    def usage(
        self,
        work: Work,
        *,
        prompt_tokens: int,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
        reasoning_tokens: int = 0,
    ) -> Usage:
        """Returns the usage of a request that has caused this work."""
        routed_experts = max(work.rows * self._experts_per_row, 1)
        refined_fraction = 1.0  # Without residuals, every neuron has its full precision.
        if self._has_residuals:
            refined_fraction = work.counts.refined / (routed_experts * self._expert_width * NEURON_COST)
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            cached_tokens=cached_tokens,
            reasoning_tokens=reasoning_tokens,
            draft_tokens=work.draft_tokens,
            accepted_tokens=work.accepted_tokens,
            mean_refined=self._top_k * refined_fraction,
            expert_hit_rate=1 - work.counts.missed / routed_experts,
        )

    def expert_counts(self, work: Work) -> ExpertCounts:
        """Returns how many experts some work was routed to, and what became of the cache's misses."""
        counts = work.counts
        return ExpertCounts(
            routed=work.rows * self._experts_per_row,
            missed=counts.missed,
            copied=counts.copied,
            prefetched=counts.prefetched,
        )
