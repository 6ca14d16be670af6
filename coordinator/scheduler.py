"""Decides what each step holds, and accounts for KV pages. No tensors, sockets or clocks."""

from collections import deque
from dataclasses import dataclass, field

from rapidmoe.protocols.api import Sampling
from rapidmoe.protocols.plan import pages_for
from rapidmoe.protocols.steps import Draw, Segment, Targets


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the model's input so far; drawn tokens join it
    refine: float
    decode_from: int
    task: Sampling | Targets  # draw after the last token, or score every position
    streamed: bool = False  # up to `decode_from`
    pages: list[int] = field(default_factory=list)
    scheduled: int = 0  # tokens whose keys and values are in the pages, or on their way
    awaiting: bool = False  # its last token is in a step that has not come back

    @property
    def unscheduled(self) -> int:
        return 0 if self.awaiting else len(self.tokens) - self.scheduled

    @property
    def to_stream(self) -> int:
        return min(max(self.decode_from - self.scheduled, 0), self.unscheduled) if self.streamed else 0

    def extend(self, token: int) -> None:
        self.tokens.append(token)
        self.awaiting = False

    def take(self, count: int) -> Segment:
        start, end = self.scheduled, self.scheduled + count
        self.scheduled, self.awaiting = end, end == len(self.tokens)
        wants: Draw | Targets | None = None
        if isinstance(self.task, Targets):
            wants = Targets(self.task.tokens[start:end], self.task.logits)
        elif self.awaiting:
            wants = Draw(self.task, list(self.tokens) if self.task.penalises else [], self.decode_from)
        return Segment(
            self.tokens[start:end], start, self.pages[: pages_for(end)], self.refine, self.decode_from, wants
        )


class Scheduler:
    """First come, first served. No sequence may need more than `kv_pages`, so the oldest can always finish.

    A page may be reused at once, even with steps in flight: every worker runs the steps in order.
    """

    def __init__(self, kv_pages: int, step_rows: int, max_running: int, chunk_rows: int = 0) -> None:
        self.free_pages = list(reversed(range(kv_pages)))  # a stack, so that touched memory is used again
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.streaming = False  # the last step is a streamed one
        self._step_rows, self._chunk_rows = step_rows, chunk_rows
        self._max_running = max_running

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.free_pages += reversed(sequence.pages)
        sequence.pages, sequence.scheduled = [], 0

    def next_step(self) -> list[tuple[Sequence, Segment]]:
        """Every sequence that can decode, then prefill chunks in the rows that are left. Empty if there is no work.

        Or one streamed chunk, which has a step to itself. Such steps take turns with the others.
        """
        self._grow()
        self._admit()
        others = [sequence for sequence in self.running if sequence.unscheduled and not sequence.to_stream]
        streamed = next((sequence for sequence in self.running if sequence.to_stream), None)
        if streamed and not (self.streaming and others):
            self.streaming, chunks = True, -(-streamed.to_stream // self._chunk_rows)
            return [(streamed, streamed.take(-(-streamed.to_stream // chunks)))]  # even, as each costs a whole pass
        self.streaming &= not others
        step, room = [], self._step_rows
        for sequence in sorted(others, key=lambda sequence: sequence.unscheduled > 1):
            if count := min(sequence.unscheduled, room):
                step.append((sequence, sequence.take(count)))
                room -= count
        return step

    def _grow(self) -> None:
        """Find pages for new tokens. If there are none, the youngest sequence gives its own up and starts again."""
        for sequence in list(self.running):
            while sequence in self.running and not self._reserve(sequence):
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_running and self._reserve(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    def _reserve(self, sequence: Sequence) -> bool:
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if missing > len(self.free_pages):
            return False
        sequence.pages += [self.free_pages.pop() for _ in range(missing)]
        return True
