"""What requests mean, whichever transport brought them."""

import asyncio
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import astuple, replace

from rapidmoe.coordinator.engine import Engine, Job, Progress
from rapidmoe.coordinator.scheduler import Sequence
from rapidmoe.coordinator.text import TextStream
from rapidmoe.protocols.api import (
    MAX_LOGITS_BYTES,
    Completion,
    Delta,
    ExpertCounts,
    FinishReason,
    Generate,
    Sampling,
    Score,
    Scores,
    ServerStatus,
    Usage,
)
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.lifeline import CoordinatorStart
from rapidmoe.protocols.steps import Counts, Targets
from rapidmoe.weights.served import Served

MAX_OPEN_REQUESTS = 256
_SLICE_CHARACTERS = 1 << 16


@dataclass
class _Tally:
    rows: int = 0
    counts: Counts = field(default_factory=Counts)

    def add(self, progress: Progress) -> None:
        self.rows += len(progress.segment.tokens)
        self.counts += progress.outcome.counts


class Service:
    def __init__(self, start: CoordinatorStart, model: Served, engine: Engine) -> None:
        self.refusal: RequestError | None = RequestError("loading", "the model is still loading; try again shortly")
        self._start = start
        self._config, self._recipe = model.config, model.outline.recipe
        self.stream_from: int | None = None
        self.allocated_bytes: dict[int, int] = {}  # by pid
        self._tokenizer = model.tokenizer()
        self._engine = engine
        self._jobs: set[Job] = set()
        self._total = _Tally()  # of the requests that were answered

    def close(self, error: RequestError) -> None:
        """End every open request with `error`, and refuse new ones with it."""
        self.refusal = error
        for job in self._jobs:
            job.fail(error)

    def status(self) -> ServerStatus:
        scheduler, plan = self._engine.scheduler, self._start.plan
        return ServerStatus(
            ready=self.refusal is None,
            model=self._start.name,
            workers=[replace(each, allocated_bytes=self.allocated_bytes.get(each.pid)) for each in self._start.workers],
            pid=os.getpid(),
            context=plan.context,
            vocab_size=self._config.vocab_size,
            refine=self._start.refine,
            max_refine=self._config.top_k,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_pages=plan.kv_pages,
            free_kv_pages=len(scheduler.free_pages),
            recipe=self._recipe,
            stream_from=self.stream_from,
            experts=ExpertCounts(self._routed(self._total), *astuple(self._total.counts)[1:]),
        )

    async def generate(self, request: Generate, job: Job, emit: Callable[[Delta], None]) -> Completion:
        with self._admitted(job):
            refine = self._refine(request.refine)
            prompt = await asyncio.to_thread(self._encode, request)
            self._check_tokens(prompt, room_for=1)
            limit = min(request.max_tokens or self._start.plan.context, self._start.plan.context - len(prompt))
            stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
            text = TextStream(self._tokenizer, stops, prompt[-4:])
            sequence = Sequence(list(prompt), refine, len(prompt), _sampling_of(request), self._streams(len(prompt)))
            tally, answer = _Tally(), list[int]()
            reason: FinishReason = "cancelled"
            with self._engine.running(sequence, job):
                while progress := await job.next():
                    tally.add(progress)
                    if not progress.outcome.tokens:
                        continue
                    answer.append(token := progress.outcome.tokens[0])
                    ended = token in self._tokenizer.config.stop_tokens and not request.ignore_eos
                    emit(Delta("" if ended else text.push(token), [token]))
                    if ended or text.stopped or len(answer) == limit:
                        reason = "stop" if ended else "length"
                        break
                    self._engine.extend(sequence, token)
            if rest := text.flush():
                emit(Delta(rest, []))
            usage = self._usage(len(prompt), len(answer), tally)
            return Completion(text.text, answer, "stop" if text.stopped else reason, usage)

    async def score(self, request: Score, job: Job) -> Scores:
        with self._admitted(job):
            self._check_tokens(request.tokens, room_for=0)
            inputs, row_bytes = request.tokens[:-1], 4 * self._config.vocab_size
            if request.logits and len(inputs) > (most := MAX_LOGITS_BYTES // row_bytes):
                raise RequestError("too_long", f"`logits` allows {most + 1} tokens, not {len(request.tokens)}")
            decode_from = 0 if request.phase == "decode" else len(inputs)
            targets = Targets(request.tokens[1:], request.logits)
            tally, logprobs, tops, logits = _Tally(), list[float](), list[int](), bytearray()
            streamed = request.refine is None and self._streams(decode_from)  # a measurement gets what it names
            sequence = Sequence(inputs, self._refine(request.refine), decode_from, targets, streamed)
            with self._engine.running(sequence, job):
                while len(tops) < len(inputs) and (progress := await job.next()):
                    tally.add(progress)
                    start, outcome = progress.segment.start, progress.outcome  # back to 0 if it lost its pages
                    logprobs[start:], tops[start:] = outcome.logprobs, outcome.tokens
                    logits[start * row_bytes :] = outcome.logits
            reason: FinishReason = "stop" if len(tops) == len(inputs) else "cancelled"
            usage = self._usage(len(request.tokens), 0, tally)
            return Scores(logprobs, tops, reason, usage, bytes(logits) if request.logits else None)

    @contextmanager
    def _admitted(self, job: Job) -> Iterator[None]:
        if self.refusal:
            raise RequestError(self.refusal.code, self.refusal.message)
        if len(self._jobs) >= MAX_OPEN_REQUESTS:
            raise RequestError("overloaded", f"{MAX_OPEN_REQUESTS} requests are already open; try again shortly")
        self._jobs.add(job)
        try:
            yield
        finally:
            self._jobs.remove(job)

    def _encode(self, request: Generate) -> list[int]:
        self._refuse_huge([request.prompt or "", *(message.content for message in request.messages or ())])
        if request.messages is not None:
            return self._tokenizer.encode_chat(request.messages)
        return self._tokenizer.encode(request.prompt) if request.prompt is not None else request.tokens or []

    def _refuse_huge(self, texts: list[str]) -> None:
        """Tokenizing takes hundreds of bytes a token, so a long text is first counted in slices, until it is over."""
        context, text = self._start.plan.context, "".join(texts)
        starts = range(0, len(text) - _SLICE_CHARACTERS, _SLICE_CHARACTERS)
        counts = (len(self._tokenizer.encode(text[start : start + _SLICE_CHARACTERS])) for start in starts)
        if len(texts) > context or any(total > 2 * context for total in accumulate(counts)):
            raise RequestError("too_long", f"the prompt has far more tokens than the {context} that the context holds")

    def _check_tokens(self, tokens: list[int], room_for: int) -> None:
        context, vocab_size = self._start.plan.context, self._config.vocab_size
        if not tokens:
            raise RequestError("bad_request", "the prompt is empty")
        if len(tokens) + room_for > context:
            raise RequestError(
                "too_long",
                f"the prompt has {len(tokens)} tokens, and the context holds {context}"
                f"{' with the answer' if room_for else ''}; shorten it, or launch with a larger --context",
            )
        if max(tokens) >= vocab_size:
            raise RequestError("bad_request", f"token {max(tokens)} is outside the vocabulary of {vocab_size}")

    def _refine(self, asked: float | None) -> float:
        if asked is not None and asked > self._config.top_k:
            raise RequestError("bad_request", f"`refine` must be from 0 to {self._config.top_k}, not {asked:g}")
        return self._start.refine if asked is None else asked

    def _streams(self, prompt_tokens: int) -> bool:
        return self.stream_from is not None and prompt_tokens >= self.stream_from

    def _routed(self, tally: _Tally) -> int:
        return tally.rows * len(self._config.moe_layers) * self._config.top_k

    def _usage(self, prompt_tokens: int, completion_tokens: int, tally: _Tally) -> Usage:
        self._total = _Tally(self._total.rows + tally.rows, self._total.counts + tally.counts)
        routed, config = max(self._routed(tally), 1), self._config
        share = 1.0 if self._recipe == "exact" else tally.counts.refined / (routed * config.expert_width)
        # Nothing is reused between requests.
        return Usage(prompt_tokens, completion_tokens, 0, config.top_k * share, 1 - tally.counts.missed / routed)


def _sampling_of(request: Generate) -> Sampling:
    fields = {name: getattr(request, name) for name in Sampling.__struct_fields__}
    return Sampling(**fields | {"seed": secrets.randbits(63) if request.seed is None else request.seed})
