"""Decides what each step holds. No tensors, sockets or clocks."""

import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from rapidmoe.coordinator.scheduling.history import History
from rapidmoe.coordinator.scheduling.pools import Filled, PagePool
from rapidmoe.protocols.plan import PAGE_TOKENS, pages_for
from rapidmoe.protocols.steps import SampleRequest, SamplingParams, ScoreRequest, Segment


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the model's input so far; drawn tokens join it
    refine: float
    decode_from: int
    task: SamplingParams | ScoreRequest  # draw after the last token, or score every position
    client: Hashable = None
    stream_from: int | None = None  # its prompt is streamed if so many of its tokens have to be computed
    shares: bool = False  # it takes pages that others have filled, and leaves its own to them
    cache_scope: Hashable = None  # It shares pages only with sequences that have the same.
    phased: bool = True  # at its `refine`, the two phases have different thresholds
    logprobs: int | None = None  # see `SampleRequest`
    allowed: bytes | None = None

    pages: list[int] = field(default_factory=list)
    prefix: int | None = None  # of its last full page, if it `shares`
    scheduled: int = 0  # tokens whose keys and values are in the pages, or on their way
    streamed: bool = False
    awaiting: bool = False  # its last token is in a step that has not come back
    started: bool = False
    reused: int = 0  # tokens that it had been given by then
    arrival: int = 0  # This is its place in the order in which sequences were added.
    out_of_turn: bool = False  # It was last admitted while another, whose turn it was, waited for pages.

    def __post_init__(self) -> None:
        penalises = isinstance(self.task, SamplingParams) and self.task.has_penalties
        self._history = History(self.tokens) if penalises else None

    @property
    def unscheduled(self) -> int:
        return 0 if self.awaiting else len(self.tokens) - self.scheduled

    @property
    def to_stream(self) -> int:
        return min(max(self.decode_from - self.scheduled, 0), self.unscheduled) if self.streamed else 0

    def streams(self, tokens: int) -> bool:
        return self.stream_from is not None and tokens >= self.stream_from

    def extend(self, token: int, allowed: bytes | None = None) -> None:
        self.tokens.append(token)
        if self._history:
            self._history.add(token)
        self.allowed = allowed
        self.awaiting = False

    def contents(self, place: int, before: int | None, streamed: bool) -> Hashable:
        """All that decides the keys and values in one of its pages, after the prefix `before`."""
        start = place * PAGE_TOKENS
        prompt_rows = min(max(self.decode_from - start, 0), PAGE_TOKENS)
        how = self.refine, prompt_rows if streamed else 0, prompt_rows if self.phased else PAGE_TOKENS
        return self.cache_scope, before, how, tuple(self.tokens[start : start + PAGE_TOKENS])

    def take(self, count: int) -> Segment:
        start, end = self.scheduled, self.scheduled + count
        if not self.started:
            self.reused = start
            self.started = True
        self.scheduled, self.awaiting = end, end == len(self.tokens)
        output: SampleRequest | ScoreRequest | None = None
        if isinstance(self.task, ScoreRequest):
            output = ScoreRequest(self.task.tokens[start:end], self.task.logits)
        elif self.awaiting:
            seen = self._history.seen() if self._history else None
            output = SampleRequest(self.task, seen, self.allowed, self.logprobs)
        decodes = isinstance(output, SampleRequest) and count == 1 and start >= self.decode_from
        return Segment(
            self.tokens[start:end],
            start,
            self.pages[: pages_for(end)],
            self.refine,
            self.decode_from,
            output,
            phase="decode" if decodes else "prefill",
        )


class Scheduler:
    """No sequence may need more than `kv_pages`, so the oldest can always finish.

    Every worker runs the steps in order. So even with steps in flight, a page may be overwritten as soon as it is
    released, and read by any step after the one that fills it.
    """

    def __init__(self, kv_pages: int, step_rows: int, max_running: int, chunk_rows: int = 0) -> None:
        self.pool = PagePool(kv_pages)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.streaming = False  # the last step is a streamed one
        self.preemptions = 0
        self._step_rows, self._chunk_rows = step_rows, chunk_rows
        self._max_running = max_running
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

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
            return [self._take(streamed, -(-streamed.to_stream // chunks))]  # even, as each costs a whole pass
        self.streaming &= not others
        step, room = [], self._step_rows
        for sequence in self._in_turn(others):
            if count := min(sequence.unscheduled, room):
                step.append(self._take(sequence, count))
                room -= count
        return step

    def _in_turn(self, sequences: list[Sequence]) -> list[Sequence]:
        """The shortest go first, as many as end within half a step. The rest go by age, so that none starves."""
        first, room = [], self._step_rows // 2
        for sequence in sorted(sequences, key=lambda sequence: sequence.unscheduled):
            room -= sequence.unscheduled
            if room >= 0 or sequence.unscheduled == 1:
                first.append(sequence)
        return first + [sequence for sequence in sequences if sequence not in first]

    def _take(self, sequence: Sequence, count: int) -> tuple[Sequence, Segment]:
        segment = sequence.take(count)
        for place in range(segment.start // PAGE_TOKENS, segment.end // PAGE_TOKENS) if sequence.shares else ():
            contents = sequence.contents(place, sequence.prefix, sequence.streamed)
            sequence.prefix = self.pool.fill(sequence.pages[place], contents)
        return sequence, segment

    def _grow(self) -> None:
        """Find pages for new tokens. If there are none, the youngest sequence gives its own up and waits again."""
        for sequence in list(self.running):
            if sequence in self.running and not sequence.started:
                self._reuse(sequence)  # one that came just before it may have filled more by now
            while sequence in self.running and not self._reserve(sequence):
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.append(sequence)
        self.preemptions += 1

    def _admit(self) -> None:
        """Admits sequences in turn. While the next one waits for pages, smaller ones may use those that are free."""
        while len(self.running) < self._max_running and (first := self._next_of(self.waiting)):
            if self._try_admit(first):
                first.out_of_turn = False
                continue
            while len(self.running) < self._max_running:
                fitting = [each for each in self.waiting if pages_for(len(each.tokens)) <= self.pool.free]
                if not (overtaker := self._next_of(fitting)) or not self._try_admit(overtaker):
                    break
                overtaker.out_of_turn = True
            return

    def _next_of(self, sequences: list[Sequence]) -> Sequence | None:
        """Returns one that was preempted in its turn, or else the oldest of the client that has the fewest running."""
        running = Counter(sequence.client for sequence in self.running)

        def rank(sequence: Sequence) -> tuple[bool, int, int]:
            return sequence.out_of_turn or not sequence.started, running[sequence.client], sequence.arrival

        return min(sequences, key=rank, default=None)

    def _try_admit(self, sequence: Sequence) -> bool:
        """Younger sequences that were admitted out of turn give up their pages, once nothing else is in its way."""
        self._reuse(sequence)
        overtakers = [each for each in self.running if each.out_of_turn and each.arrival > sequence.arrival]
        freeable = self.pool.freed_by([page for each in overtakers for page in each.pages])
        if pages_for(len(sequence.tokens)) - len(sequence.pages) > self.pool.free + freeable:
            self._release(sequence)
            return False
        while not self._reserve(sequence):
            self._preempt(overtakers.pop())
        self.waiting.remove(sequence)
        self.running.insert(self.running.index(overtakers[0]) if overtakers else len(self.running), sequence)
        return True

    def _reuse(self, sequence: Sequence) -> None:
        for place, filled in enumerate(self._longest_match(sequence), sequence.scheduled // PAGE_TOKENS):
            self.pool.share(filled.page)
            self.pool.release(sequence.pages[place : place + 1])
            sequence.pages[place : place + 1], sequence.prefix = [filled.page], filled.prefix
            sequence.scheduled += PAGE_TOKENS
        sequence.streamed = sequence.streams(sequence.decode_from - sequence.scheduled)

    def _longest_match(self, sequence: Sequence) -> list[Filled]:
        """Its last token is always computed, for the logits. A prompt that could be streamed takes either kind."""
        kinds = (True, False) if sequence.streams(sequence.decode_from) else (False,)
        ends, steps = [sequence.prefix], dict[int | None, tuple[Filled, int | None]]()
        for place in range(
            sequence.scheduled // PAGE_TOKENS, (len(sequence.tokens) - 1) // PAGE_TOKENS * sequence.shares
        ):
            tried = ((self.pool.find(sequence.contents(place, end, kind)), end) for end in ends for kind in kinds)
            if not (found := {filled.prefix: (filled, end) for filled, end in tried if filled}):
                break
            ends = list(found)
            steps.update(found.items())
        match, end = [], ends[0]
        while end in steps:
            filled, end = steps[end]
            match.append(filled)
        return match[::-1]

    def _reserve(self, sequence: Sequence) -> bool:
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if missing > self.pool.free:
            return False
        sequence.pages += [self.pool.take() for _ in range(missing)]
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.prefix, sequence.scheduled = [], None, 0
