"""What requests mean, whichever transport brought them."""

import asyncio
import hmac
import logging
import os
import secrets
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import asdict, astuple, replace

from rapidmoe.coordinator.answer import Answer
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.chat.written_calls import WrittenCalls
from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.job import Abandoned, Job, Progress
from rapidmoe.coordinator.metrics import Metrics
from rapidmoe.coordinator.preparer import Grammar, Preparer
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.protocols.api import (
    MAX_LOGITS_BYTES,
    Completion,
    Delta,
    ExpertCounts,
    FinishReason,
    Generate,
    SamplingOptions,
    Score,
    Scores,
    ServerStatus,
    Tokens,
    Usage,
)
from rapidmoe.protocols.control import CoordinatorStart
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.steps import Counts, SamplingParams, ScoreRequest
from rapidmoe.store.model_store import ModelStore

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 256
MAX_OPEN_OF_A_CLIENT = 192  # so that one client's flood leaves room for the others

_LARGE_REPLY_BYTES = 1 << 20  # Larger logits are computed one request at a time, so that they cannot fill memory.
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp takes both for "random", and vLLM the first.


@dataclass
class _Tally:
    rows: int = 0
    counts: Counts = field(default_factory=Counts)

    def add(self, progress: Progress) -> None:
        self.rows += len(progress.segment.tokens)
        self.counts += progress.outcome.counts


class Service:
    def __init__(self, start: CoordinatorStart, model: ModelStore, engine: Engine) -> None:
        self.refusal: RequestError | None = RequestError("loading", "the model is still loading; try again shortly")
        self.suspicion: str | None = None  # the watchdog's
        self.stream_from: int | None = None
        self.allocated_bytes: dict[int, int] = {}  # by pid
        self.metrics = Metrics(self.status)
        self.name = start.name
        self._start = start
        self._config, self._recipe = model.config, model.spec.recipe
        self._phased = model.profile().decode_factor != 1
        self._vocabulary = Vocabulary(model.tokenizer(), model.config.vocab_size)
        takes_snapshots = start.reuse and start.plan.state_slots > 0
        self._preparer = Preparer(self._vocabulary, start.plan.context, predicts_follow_ups=takes_snapshots)
        self._written_calls = WrittenCalls()
        self._row_bytes = 4 * model.config.vocab_size  # of logits
        self._large_reply = asyncio.Lock()
        self._engine = engine
        self._jobs: set[Job] = set()
        self._total = _Tally()  # of the requests that were answered

    def check_key(self, given: list[bytes], where: str) -> None:
        if (key := self._start.api_key) and not any(hmac.compare_digest(each.strip(), key.encode()) for each in given):
            self.metrics.count("unauthorized")
            raise RequestError("unauthorized", f"this server needs its API key in {where}")

    def close(self, error: RequestError) -> None:
        """End every open request with `error`, and refuse new ones with it."""
        self.refusal = error
        for job in self._jobs:
            job.fail(error)

    def status(self) -> ServerStatus:
        scheduler, plan = self._engine.scheduler, self._start.plan
        return ServerStatus(
            ready=self.refusal is None,
            trouble=self.suspicion or (self.refusal.message if self.refusal else None),
            model=self.name,
            workers=[replace(each, allocated_bytes=self.allocated_bytes.get(each.pid)) for each in self._start.workers],
            pid=os.getpid(),
            context=plan.context,
            vocab_size=self._config.vocab_size,
            refine=self._start.refine,
            max_refine=self._config.top_k,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_pages=plan.kv_pages,
            free_kv_pages=scheduler.blocks.pages.free,
            reusable_kv_pages=scheduler.blocks.cache.page_count,
            preemptions=scheduler.preemptions,
            recipe=self._recipe.name,
            stream_from=self.stream_from,
            experts=ExpertCounts(self._routed(self._total), *astuple(self._total.counts)[1:]),
            times=dict(self._engine.times),
        )

    async def tokenize(self, request: Generate, job: Job) -> Tokens:
        with self._admitted(job):
            try:
                return Tokens((await self._prompt(request, job)).tokens)
            except Abandoned:
                raise RequestError("bad_request", "the request was cancelled") from None

    async def generate(self, request: Generate, job: Job, emit: Callable[[Delta], None]) -> Completion:
        with self._admitted(job):
            try:
                completion = await self._generate(request, job, emit)
            except Abandoned:
                completion = Completion(
                    **asdict(Delta()), finish_reason="cancelled", stop=None, usage=self._usage(0, 0, 0, _Tally())
                )
            self.metrics.count(completion.finish_reason, completion.usage)
            return completion

    async def score(self, request: Score, job: Job) -> Scores:
        with self._admitted(job):
            self._check_tokens(request.tokens, room_for=0)
            rows = len(request.tokens) - 1
            if request.logits and rows > (most := MAX_LOGITS_BYTES // self._row_bytes):
                raise RequestError("too_long", f"`logits` allows {most + 1} tokens, not {len(request.tokens)}")
            refine = self._refine(request.refine)
            try:
                async with AsyncExitStack() as stack:
                    if request.logits and rows * self._row_bytes > _LARGE_REPLY_BYTES:
                        await job.unless_ended(stack.enter_async_context(job.room_for_reply()))
                        await job.unless_ended(stack.enter_async_context(self._large_reply))
                    scores = await self._score(request, refine, job)
            except Abandoned:
                usage = self._usage(len(request.tokens), 0, 0, _Tally())
                scores = Scores([], [], "cancelled", usage, logits=b"")
            self.metrics.count(scores.finish_reason, scores.usage)
            return scores

    async def _prompt(self, request: Generate, job: Job) -> Prompt:
        scope = _cache_scope(request, job)
        written_calls = [self._written_calls.recall(scope, message.tool_calls) for message in request.messages or ()]
        return await job.unless_ended(self._preparer.prompt(request, written_calls, job))

    async def _generate(self, request: Generate, job: Job, emit: Callable[[Delta], None]) -> Completion:
        last = time.perf_counter()
        refine = self._refine(request.refine)
        prompt = await self._prompt(request, job)
        self._check_tokens(prompt.tokens, room_for=1)
        room = self._start.plan.context - len(prompt.tokens)
        answer = Answer(self._vocabulary, request, prompt, min(request.max_tokens or room, room))
        tally = _Tally()
        async with AsyncExitStack() as stack:
            grammar = None
            if request.constrained:
                compiling = stack.enter_async_context(self._preparer.grammar(request, prompt, job))
                grammar = await job.unless_ended(compiling)
            sequence = self._sequence(request, job, prompt, refine, _mask(answer, grammar))
            job.accepted.set_result(len(prompt.tokens))
            stack.enter_context(self._engine.running(sequence, job))
            async for progress in job:
                tally.add(progress)
                if not progress.outcome.tokens:
                    continue
                (self.metrics.tpot if answer.length else self.metrics.ttft).observe(time.perf_counter() - last)
                last = time.perf_counter()
                emit(answer.push(progress.outcome))
                if answer.reason:
                    break
                (token,) = progress.outcome.tokens
                if grammar:
                    with self._engine.holding_next_step():
                        await grammar.advance(token)
                self._engine.append_token(sequence, token, _mask(answer, grammar))
        if (rest := answer.flush()) != Delta():
            emit(rest)
        if prompt.format and prompt.format.inline and answer.written_calls:
            self._written_calls.remember(sequence.cache_scope, rest.tool_calls, answer.written_calls)
        return answer.completion(self._usage(len(prompt.tokens), answer.length, sequence.cached_tokens, tally))

    async def _score(self, request: Score, refine: float, job: Job) -> Scores:
        inputs = request.tokens[:-1]
        decode_from = 0 if request.phase == "decode" else len(inputs)
        task = ScoreRequest(request.tokens[1:], request.logits)
        sequence = Sequence(tokens=inputs, refine=refine, decode_from=decode_from, task=task, client=job.client)
        sequence.stream_from = self.stream_from if request.refine is None else None  # a measurement is as named
        tally = _Tally()
        logprobs: list[float] = []
        tops: list[int] = []
        logits = bytearray()
        with self._engine.running(sequence, job):
            while len(tops) < len(inputs) and (progress := await anext(job, None)):
                tally.add(progress)
                start = progress.segment.start  # It goes back to 0 if the sequence lost its pages.
                logprobs[start:] = progress.outcome.logprobs
                tops[start:] = progress.outcome.tokens
                logits[start * self._row_bytes :] = progress.outcome.logits
        reason: FinishReason = "stop" if len(tops) == len(inputs) else "cancelled"
        usage = self._usage(len(request.tokens), 0, 0, tally)
        return Scores(logprobs, tops, reason, usage, bytes(logits) if request.logits else None)

    @contextmanager
    def _admitted(self, job: Job) -> Iterator[None]:
        """Nothing but a RequestError gets out."""
        try:
            self._check_room(job)
            self._jobs.add(job)
            yield
        except RequestError as error:
            self.metrics.count(error.code)
            raise
        except Exception as error:
            log.exception("a request failed")
            self.metrics.count("internal")
            raise RequestError("internal", repr(error)) from None
        finally:
            self._jobs.discard(job)

    def _check_room(self, job: Job) -> None:
        if self.refusal:
            raise RequestError(self.refusal.code, self.refusal.message)
        if len(self._jobs) >= MAX_OPEN_REQUESTS:
            raise RequestError("overloaded", f"{MAX_OPEN_REQUESTS} requests are already open; try again shortly")
        if sum(other.client == job.client for other in self._jobs) >= MAX_OPEN_OF_A_CLIENT:
            raise RequestError("overloaded", f"this client has {MAX_OPEN_OF_A_CLIENT} requests open; try again shortly")

    def _sequence(self, request: Generate, job: Job, prompt: Prompt, refine: float, allowed: bytes | None) -> Sequence:
        return Sequence(
            tokens=list(prompt.tokens),
            refine=refine,
            decode_from=len(prompt.tokens),
            task=_sampling_of(request, self._vocabulary.tokenizer.config.sampling),
            client=job.client,
            stream_from=self.stream_from,
            prefix_caching=request.reuse and self._start.reuse,
            cache_scope=_cache_scope(request, job),
            phases_differ=self._phased and 0 < refine < self._config.top_k,
            follow_up_positions=prompt.follow_up_positions,
            logprobs=request.logprobs,
            token_mask=allowed,
        )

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

    def _routed(self, tally: _Tally) -> int:
        return tally.rows * len(self._config.moe_layers) * self._config.top_k

    def _usage(self, prompt_tokens: int, completion_tokens: int, cached_tokens: int, tally: _Tally) -> Usage:
        self._total = _Tally(self._total.rows + tally.rows, self._total.counts + tally.counts)
        routed, config = max(self._routed(tally), 1), self._config
        share = tally.counts.refined / (routed * config.expert_width) if self._recipe.has_residuals else 1.0
        hit_rate = 1 - tally.counts.missed / routed
        return Usage(prompt_tokens, completion_tokens, cached_tokens, config.top_k * share, hit_rate)


def _mask(answer: Answer, grammar: Grammar | None) -> bytes | None:
    return answer.forced() or (grammar.allowed if grammar else None)


def _cache_scope(request: Generate, job: Job) -> Hashable:
    """Returns whom a request shares prefixes with. A hit shows that one of them has sent the same tokens.

    A server has one key, so that needs no part in it. A salt lets several users of a host share.
    """
    return job.origin.host, request.cache_salt, None if request.cache_salt else job.origin.user


def _sampling_of(request: Generate, model_defaults: SamplingOptions) -> SamplingParams:
    given = {
        name: value
        for options in (model_defaults, request)
        for name in SamplingOptions.__struct_fields__
        if (value := getattr(options, name)) is not None
    }
    seed = secrets.randbits(63) if request.seed is None or request.seed in _RANDOM_SEEDS else request.seed
    return SamplingParams(**given, seed=seed)
