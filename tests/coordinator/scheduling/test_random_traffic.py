"""Runs random traffic through the scheduler and a simulated worker, which knows only the protocol of steps."""

import random
from collections import Counter, deque
from typing import NamedTuple

import pytest
from msgspec.structs import asdict

from rapidmoe.coordinator.scheduling.entry_names import NameIndex
from rapidmoe.coordinator.scheduling.scheduler import Scheduler
from rapidmoe.coordinator.scheduling.sequence import Drafts
from rapidmoe.coordinator.scheduling.tiers import Tiers
from rapidmoe.protocols.plan import PAGE_TOKENS, pages_for
from rapidmoe.protocols.steps import MAX_PRECEDING_TOKENS, NO_PAGE, NO_SLOT, SampleRequest, ScoreRequest

from support.scheduling import sequence

STEP_ROWS, CHUNK_ROWS, CONTEXT = 24, 60, 6 * PAGE_TOKENS
PRIVATE = "private"  # This is the scope of the sequences whose state must stay on the device.
PRIVATE_BIT = 16


class Memory(NamedTuple):
    """Stands for a row of a KV page or for a slot: the whole history that it was computed from."""

    rows: bytes = b""
    streamed: bool = False


def expected_rows(owner, tokens):
    """Returns a byte for each token, with a bit for each thing that decides its keys, values and state."""
    flags = 2 * (owner.refine == 2) + 4 * (owner.cache_scope is True) + PRIVATE_BIT * (owner.cache_scope == PRIVATE)
    decode_flags = flags + 8 * owner.phases_differ
    prompt, answer = tokens[: owner.decode_from], tokens[owner.decode_from :]
    return bytes([flags + token for token in prompt] + [decode_flags + token for token in answer])


class Worker:
    def __init__(self, kv_pages, state_slots):
        self.pages = [[None] * PAGE_TOKENS for _ in range(kv_pages)]
        self.slots = [None] * state_slots
        self.frames = {}

    def run(self, step, inputs):
        """`inputs` has each segment's whole sequence, as the client knew it when the step was sent."""
        segments = [scheduled.segment for scheduled in step.segments]
        self.check_no_conflicts(segments)
        for copy in step.copies:
            self.copy(copy)
        for copy in (segment.page_copy for segment in segments if segment.page_copy):
            self.pages[copy.target] = list(self.pages[copy.source])
        for scheduled, tokens in zip(step.segments, inputs, strict=True):
            self.run_segment(scheduled.sequence, scheduled.segment, tokens, step.streamed)

    def copy(self, copy):
        assert copy.frame.is_snapshot == (copy.slot != NO_SLOT)
        if copy.to_host:
            page = list(self.pages[copy.page])
            assert not page[0].rows[0] & PRIVATE_BIT
            self.frames[copy.frame] = page, self.slots[copy.slot] if copy.frame.is_snapshot else None
            return
        page, state = self.frames[copy.frame]
        if copy.page != NO_PAGE:
            self.pages[copy.page] = list(page)
        if copy.slot != NO_SLOT:
            self.slots[copy.slot] = state

    def check_no_conflicts(self, segments):
        copies = [segment.page_copy for segment in segments if segment.page_copy]
        assert not {copy.source for copy in copies} & {copy.target for copy in copies}
        for segment in segments:
            others = [other for other in segments if other is not segment]
            if self.slots:
                assert segment.write_slot not in {slot for o in others for slot in (o.read_slot, o.write_slot)}
            else:
                assert (segment.read_slot, segment.write_slot, segment.page_copy) == (NO_SLOT, NO_SLOT, None)
            used_by_others = {page for other in others for page in other.pages}
            assert not used_by_others & set(segment.pages[segment.start // PAGE_TOKENS :])
            assert len(set(segment.pages)) == len(segment.pages) == pages_for(segment.end)

    def run_segment(self, owner, segment, tokens, streamed):
        rows = expected_rows(owner, tokens[: segment.start] + segment.tokens)
        assert segment.tokens[: len(tokens) - segment.start] == tokens[segment.start : segment.end]
        read = [self.pages[segment.pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in range(segment.start)]
        assert [memory.rows for memory in read] == [rows[: at + 1] for at in range(segment.start)]
        if self.slots:
            read.append(Memory() if segment.read_slot == NO_SLOT else self.slots[segment.read_slot])
            assert read[-1].rows == rows[: segment.start]
        streamed = streamed or any(memory.streamed for memory in read)
        assert not streamed or owner.decode_from >= owner.stream_from
        for at in range(segment.start, segment.end):
            self.pages[segment.pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = Memory(rows[: at + 1], streamed)
        if self.slots:
            assert segment.write_slot != NO_SLOT
            self.slots[segment.write_slot] = Memory(rows, streamed)


class Disk:
    """Answers late and in any order, and loses some entries. It uses a frame both when it begins and when it ends."""

    def __init__(self, rng, tiers, frames, files, failure_rate):
        self.rng = rng
        self.tiers = tiers
        self.frames = frames
        self.files = files
        self.failure_rate = failure_rate
        self.jobs = []
        tiers.replace_disk_index(NameIndex(files))

    def start_work(self):
        work = self.tiers.take_disk_work()
        for frame in work.reads:
            self.frames[frame.id] = "being read"
            self.jobs.append((self.read, frame, "being read"))
        self.jobs += [(self.write, frame, self.frames[frame.id]) for frame in work.writes]

    def finish_some(self):
        while self.jobs and self.rng.random() < 0.6:
            finish, frame, contents = self.jobs.pop(self.rng.randrange(len(self.jobs)))
            assert self.frames[frame.id] is contents
            finish(frame, fails=self.rng.random() < self.failure_rate)

    def read(self, frame, fails):
        if fails:
            self.files.pop(frame.name, None)
        self.frames[frame.id] = self.files.get(frame.name, "garbage")
        self.tiers.end_read(frame, succeeded=frame.name in self.files)

    def write(self, frame, fails):
        if not fails:
            self.files[frame.name] = self.frames[frame.id]
        self.tiers.end_write(frame, succeeded=not fails)


class Traffic:
    """Plays the clients and the engine. Its prompts repeat, continue and branch from each other."""

    def __init__(self, seed, state_slots, tiers=None, files=None):
        self.rng = random.Random(seed)
        self.kv_pages = 6 + seed % 9
        self.max_in_flight = 1 + seed % 4
        self.scheduler = Scheduler(
            kv_pages=self.kv_pages,
            state_slots=state_slots,
            step_rows=STEP_ROWS,
            max_running=4,
            streamed_chunk_rows=CHUNK_ROWS,
            min_snapshot_interval_tokens=40,
            tiers=tiers,
        )
        self.worker = Worker(self.kv_pages, state_slots)
        self.disk = Disk(self.rng, self.scheduler.tiers, self.worker.frames, files or {}, 0.15 * (seed % 2))
        self.in_flight = deque()
        self.final_lengths = {}
        self.tokens = {}  # This is each sequence as its client knows it.
        self.undelivered = []  # These sequences' sampled tokens have not been appended yet.
        self.first_starts = {}
        self.scored = {}  # For each sequence that scores its prompt, these are the tokens that it has scored.
        self.seen = Counter()

    def arrive(self):
        rng = self.rng
        earlier = rng.choice(list(self.tokens)[-6:]) if self.tokens and rng.random() < 0.8 else None
        tokens = []
        if earlier:
            cuts = [earlier.decode_from, CONTEXT, rng.randrange(CONTEXT), *earlier.follow_up_positions]
            tokens = self.tokens[earlier][: rng.choice(cuts)]
        added = rng.choice([0, 3, 20, 70, 150]) or int(not tokens)
        tokens = (tokens + [int(rng.random() < 0.1) for _ in range(added)])[: CONTEXT - 1]
        options = {
            "refine": 1 if rng.random() < 0.85 else 2,
            "client": rng.randrange(3),
            "cache_scope": rng.random() < 0.1,
            "prefix_caching": rng.random() < 0.9,
            "stream_from": rng.choice([None, 40, 40, 100]),
            "follow_up_positions": tuple(max(len(tokens) - rng.choice([0, 2, 50]), 0) for _ in range(rng.randrange(3))),
        }
        if rng.random() < 0.05:
            options |= {"task": ScoreRequest(tokens, logits=False), "prefix_caching": False}
        elif len(self.tokens) % 6 == 5:
            options["prompt_logprobs"] = 0
        if self.scheduler.tiers.enabled and (rng.random() < 0.05 or not options["prefix_caching"]):
            options |= {"cache_scope": PRIVATE, "cache_is_private": options["prefix_caching"]}
        owner = sequence(tokens, phases_differ=options["refine"] == 2, **options)
        self.tokens[owner] = list(tokens)
        self.final_lengths[owner] = min(len(tokens) + rng.choice([1, 5, 30, 70]), CONTEXT)
        self.scheduler.add(owner)

    def end(self, owner):
        self.scheduler.remove(owner)
        del self.final_lengths[owner]

    def send_steps(self):
        while len(self.in_flight) < self.max_in_flight and (step := self.scheduler.schedule()):
            segments = [scheduled.segment for scheduled in step.segments]
            assert segments or step.copies
            assert sum(len(each.tokens) for each in segments) <= (CHUNK_ROWS if step.streamed else STEP_ROWS)
            for scheduled in step.segments:
                before = self.tokens[scheduled.sequence][: scheduled.segment.start]
                assert scheduled.segment.preceding_tokens == before[-MAX_PRECEDING_TOKENS:]
            assert not step.streamed or [each.end <= each.decode_from for each in segments] == [True]
            for scheduled in step.segments:
                assert step.streamed == (scheduled.segment.start < scheduled.sequence.prefill_plan.stream_until)
                self.first_starts.setdefault(scheduled.sequence, scheduled.segment.start)
                self.seen["page copies"] += bool(scheduled.segment.page_copy)
            self.seen["streamed"] += step.streamed
            self.in_flight.append((step, [list(self.tokens[scheduled.sequence]) for scheduled in step.segments]))
        blocks = self.scheduler.blocks
        assert blocks.pages.free + blocks.pages_freed_by(self.scheduler.running) == self.kv_pages
        self.disk.start_work()
        if not (self.in_flight or self.undelivered or self.disk.jobs):
            assert not self.final_lengths, "Nothing runs, though requests are open."
            assert self.scheduler.tiers.is_flushed, "Nothing runs, though entries are unwritten."

    def collect_result(self):
        step, inputs = self.in_flight.popleft()
        self.worker.run(step, inputs)
        self.scheduler.tiers.end_copies(step.copies)
        for scheduled, tokens in zip(step.segments, inputs, strict=True):
            owner, segment = scheduled.sequence, scheduled.segment
            drafts = segment.tokens[len(tokens) - segment.start :]
            accepted = drafts[: self.rng.randint(0, len(drafts))]
            self.seen["rejections"] += accepted != drafts
            self.scheduler.commit(scheduled, len(segment.tokens) - len(drafts) + len(accepted))
            self.tokens[owner] += accepted
            assert isinstance(owner.task, ScoreRequest) or bool(segment.output) == (segment.end >= len(tokens))
            if segment.prompt_scores:
                scored = self.scored.setdefault(owner, [])
                assert segment.start <= len(scored)
                scored[segment.start : segment.end] = segment.prompt_scores.tokens
            if owner.prompt_logprobs is not None and segment.output:
                assert self.scored.get(owner, []) == tokens[1 : owner.decode_from]
            if owner not in self.final_lengths or segment.end < len(tokens):
                continue
            if isinstance(segment.output, SampleRequest) and len(self.tokens[owner]) + 1 < self.final_lengths[owner]:
                self.undelivered.append(owner)
            else:
                self.end(owner)

    def deliver_tokens(self):
        """Some tokens come late, as when a grammar's mask is slow."""
        for owner in [owner for owner in self.undelivered if self.rng.random() < 0.8]:
            self.undelivered.remove(owner)
            self.tokens[owner].append(int(self.rng.random() < 0.1))
            room = self.final_lengths.get(owner, 0) - len(self.tokens[owner]) - 1
            drafts = [int(self.rng.random() < 0.1) for _ in range(min(self.rng.choice([0, 0, 1, 4]), room))]
            owner.append(self.tokens[owner][-1], drafts=Drafts(tuple(drafts)))
            assert owner.tokens == self.tokens[owner]

    def run(self, requests):
        arrival_rate = self.rng.choice([0.03, 0.1, 0.4])
        for _ in range(20_000):
            if len(self.tokens) < requests and self.rng.random() < arrival_rate:
                self.arrive()
            if self.final_lengths and self.rng.random() < 0.01:
                self.end(self.rng.choice(list(self.final_lengths)))
            self.send_steps()
            if len(self.tokens) == requests and not (self.final_lengths or self.in_flight or self.disk.jobs):
                return
            if self.in_flight and self.rng.random() < 0.8:
                self.collect_result()
            self.deliver_tokens()
            self.disk.finish_some()
        pytest.fail("Some requests never ended.")


@pytest.mark.parametrize("state_slots", [0, 3, 4, 9])
def test_under_pressure_every_segment_reads_its_own_history_and_all_memory_comes_back(state_slots):
    seen = Counter()
    for seed in range(12):
        traffic = Traffic(seed, state_slots)
        traffic.run(requests=30)
        blocks = traffic.scheduler.blocks
        assert {owner: owner.cached_tokens for owner in traffic.first_starts} == traffic.first_starts
        assert blocks.slots.free == state_slots
        assert sorted(blocks.pages.allocate() for _ in range(blocks.pages.free)) == list(range(traffic.kv_pages))
        seen += traffic.seen
        seen += Counter(preemptions=traffic.scheduler.preemptions, hits=sum(map(bool, traffic.first_starts.values())))
    assert min(seen[event] for event in ("preemptions", "hits", "streamed", "rejections")) >= 10, seen
    assert not state_slots or seen["page copies"] >= 10


@pytest.mark.parametrize("has_store", [False, True])
@pytest.mark.parametrize("state_slots", [0, 3, 5])
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 50), marks=pytest.mark.sweep)], ids=["few", "many"])
def test_what_is_restored_is_a_segments_own_history_and_every_frame_comes_back(seeds, state_slots, has_store):
    """With a store, each seed is a restart that finds the files of those before it."""
    seen = Counter()
    files = {}
    for seed in seeds:
        tiers = Tiers(
            host_pages=[40, 2, 7][seed % 3],
            host_snapshots=[20, 1, 3][seed % 3] if state_slots else 0,
            store_tokens=CONTEXT if has_store else 0,
        )
        traffic = Traffic(seed, state_slots, tiers, files)
        traffic.run(requests=30)
        files = traffic.disk.files
        assert {owner: owner.cached_tokens for owner in traffic.first_starts} == traffic.first_starts
        blocks = traffic.scheduler.blocks
        assert (blocks.pages.free, blocks.slots.free) == (traffic.kv_pages, state_slots)
        assert tiers._page_pool.free + tiers._snapshot_pool.free == tiers.status().host_frames
        seen += Counter(asdict(tiers.status()))
    assert seen["restored_tokens"] >= 200, seen
    if has_store:
        assert min(seen[event] for event in ("disk_reads", "disk_writes", "failed_reads", "failed_writes")) >= 2, seen
