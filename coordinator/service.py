"""Serves requests, whichever transport brought them: it checks each one, runs it on the engine and builds its reply."""

import asyncio
import hmac
import logging
import os
import secrets
from collections.abc import Callable, Hashable, Iterator
from contextlib import AsyncExitStack, contextmanager

from msgspec.structs import asdict, replace

from rapidmoe.coordinator.answer import Answer
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.chat.written_calls import WrittenCalls
from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.job import Abandoned, Job
from rapidmoe.coordinator.metrics import Metrics
from rapidmoe.coordinator.preparer import Grammar, Preparer
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.coordinator.usage import UsageMeter, Work
from rapidmoe.protocols.api import (
    MAX_LOGITS_BYTES,
    Completion,
    Delta,
    Generate,
    SamplingOptions,
    Score,
    Scores,
    ServerStatus,
    Tokens,
)
from rapidmoe.protocols.control import CoordinatorStart
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.steps import SamplingParams, ScoreRequest
from rapidmoe.store.model_store import ModelStore

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 256
MAX_OPEN_PER_CLIENT = 192  # One client's flood leaves room for the others.

_FLOAT32_BYTES = 4
_LARGE_REPLY_BYTES = 1 << 20  # Larger logits are computed one request at a time, so that they cannot fill memory.
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp takes both for "random", and vLLM the first.


class Service:
    """Offers the server's operations to the transports. Each of them raises nothing but `RequestError`."""

    def __init__(self, start: CoordinatorStart, model: ModelStore, engine: Engine) -> None:
        self.name = start.name
        self.metrics = Metrics(self.status)
        self._start = start
        self._engine = engine
        self._config = model.config
        self._recipe = model.spec.recipe
        self._decode_has_own_thresholds = model.profile().decode_factor != 1
        self._logit_row_bytes = _FLOAT32_BYTES * model.config.vocab_size
        self._vocabulary = Vocabulary(model.tokenizer(), model.config.vocab_size)
        takes_snapshots = start.reuse and start.plan.state_slots > 0
        self._preparer = Preparer(self._vocabulary, start.plan.context, predicts_follow_ups=takes_snapshots)
        self._written_calls = WrittenCalls()
        self._usage = UsageMeter(
            moe_layers=len(model.config.moe_layers),
            top_k=model.config.top_k,
            expert_width=model.config.expert_width,
            has_residuals=self._recipe.has_residuals,
        )
        self._large_reply_lock = asyncio.Lock()
        self._open_jobs: set[Job] = set()
        self._refusal: RequestError | None = RequestError("loading", "the model is still loading; try again shortly")
        self._trouble: str | None = None
        self._stream_from: int | None = None
        self._allocated_bytes_by_pid: dict[int, int] = {}

    def open(self, *, stream_from: int | None) -> None:
        """Begins to take requests. Prompts of at least `stream_from` tokens get streamed prefill, unless it is None."""
        self._stream_from = stream_from
        self._refusal = None

    def refuse_new_requests(self, error: RequestError) -> None:
        self._refusal = error

    def close(self, error: RequestError) -> None:
        """Ends every open request with an error, and refuses new ones with it."""
        self.refuse_new_requests(error)
        for job in self._open_jobs:
            job.fail(error)

    def report_trouble(self, trouble: str | None) -> None:
        """Sets or clears what the watchdog suspects. It makes the health check fail, but refuses no request."""
        self._trouble = trouble

    def report_allocations(self, allocated_bytes_by_pid: dict[int, int]) -> None:
        """Records the memory that each worker reported once it had loaded, for `status` to show."""
        self._allocated_bytes_by_pid = allocated_bytes_by_pid

    def check_key(self, given: list[bytes], where: str) -> None:
        """Refuses a request unless one of the `given` keys is the server's. A server without a key refuses none.

        `where` goes into the refusal, to tell the client how to send a key.
        """
        key = self._start.api_key
        if key and not any(hmac.compare_digest(candidate.strip(), key.encode()) for candidate in given):
            self.metrics.count("unauthorized")
            raise RequestError("unauthorized", f"this server needs its API key in {where}")

    @property
    def trouble(self) -> str | None:
        """Returns why the health check should fail, or None if the server is healthy."""
        return self._trouble or (self._refusal.message if self._refusal else None)

    @property
    def context(self) -> int:
        """Returns the most tokens that one request may have."""
        return self._start.plan.context

    def status(self) -> ServerStatus:
        scheduler = self._engine.scheduler
        blocks = scheduler.blocks
        workers = [
            replace(worker, allocated_bytes=self._allocated_bytes_by_pid.get(worker.pid))
            for worker in self._start.workers
        ]
        return ServerStatus(
            ready=self._refusal is None,
            trouble=self.trouble,
            model=self.name,
            workers=workers,
            pid=os.getpid(),
            context=self.context,
            vocab_size=self._config.vocab_size,
            refine=self._start.refine,
            max_refine=self._config.top_k,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_pages=blocks.pages.size,
            free_kv_pages=blocks.pages.free,
            reusable_kv_pages=blocks.cache.page_count,
            state_slots=blocks.slots.size,
            free_state_slots=blocks.slots.free,
            state_snapshots=blocks.cache.snapshot_count,
            preemptions=scheduler.preemptions,
            recipe=self._recipe.name,
            stream_from=self._stream_from,
            experts=self._usage.expert_counts(),
            times=dict(self._engine.times),
        )

    async def tokenize(self, request: Generate, job: Job) -> Tokens:
        request = replace(request, reuse=False)  # No snapshot is taken, so the next prompt need not be predicted.
        with self._open_request(job):
            try:
                prompt = await self._prompt(request, job)
            except Abandoned:
                raise RequestError("bad_request", "the request was cancelled") from None
            return Tokens(prompt.tokens)

    async def generate(self, request: Generate, job: Job, emit: Callable[[Delta], None]) -> Completion:
        """Returns the whole answer, after passing each of its pieces to `emit`."""
        with self._open_request(job):
            try:
                completion = await self._generate(request, job, emit)
            except Abandoned:
                usage = self._usage.record(Work(), prompt_tokens=0)
                completion = Completion(**asdict(Delta()), finish_reason="cancelled", stop=None, usage=usage)
            self.metrics.count(completion.finish_reason, completion.usage)
            return completion

    async def score(self, request: Score, job: Job) -> Scores:
        """Returns the log-probability of each of a request's tokens after the first, and their logits if asked."""
        with self._open_request(job):
            self._check_tokens(request.tokens, needs_room_for_answer=False)
            logits_bytes = self._checked_logits_bytes(request)
            refine = self._checked_refine(request.refine)
            try:
                async with AsyncExitStack() as stack:
                    if logits_bytes > _LARGE_REPLY_BYTES:
                        await job.unless_ended(stack.enter_async_context(job.room_for_reply()))
                        await job.unless_ended(stack.enter_async_context(self._large_reply_lock))
                    scores = await self._score(request, refine, job)
            except Abandoned:
                usage = self._usage.record(Work(), prompt_tokens=len(request.tokens))
                scores = Scores(logprobs=[], top_tokens=[], finish_reason="cancelled", usage=usage, logits=b"")
            self.metrics.count(scores.finish_reason, scores.usage)
            return scores

    async def _prompt(self, request: Generate, job: Job) -> Prompt:
        """Has a sandbox build a request's prompt, with earlier tool calls in the model's own words where known.

        Raises `Abandoned` if the request is cancelled meanwhile.
        """
        scope = _cache_scope(request, job)
        written_calls = [self._written_calls.recall(scope, message.tool_calls) for message in request.messages or ()]
        return await job.unless_ended(self._preparer.prompt(request, written_calls, job))

    async def _generate(self, request: Generate, job: Job, emit: Callable[[Delta], None]) -> Completion:
        """Checks a request, runs it on the engine, and passes each piece of its answer to `emit`.

        A cancellation raises `Abandoned` before the request reaches the engine. After that, it ends the answer early.
        """
        timer = self.metrics.start_token_timer()
        refine = self._checked_refine(request.refine)
        prompt = await self._prompt(request, job)
        self._check_tokens(prompt.tokens, needs_room_for_answer=True)
        room_tokens = self.context - len(prompt.tokens)
        max_tokens = min(request.max_tokens or room_tokens, room_tokens)
        answer = Answer(self._vocabulary, request, prompt, max_tokens=max_tokens)
        work = Work()

        async with AsyncExitStack() as stack:
            grammar = None
            if request.constrained:
                compiling = stack.enter_async_context(self._preparer.grammar(request, prompt, job))
                grammar = await job.unless_ended(compiling)
            sequence = self._sequence(request, job, prompt, refine=refine, token_mask=_token_mask(answer, grammar))
            job.accept(prompt_tokens=len(prompt.tokens))
            stack.enter_context(self._engine.running(sequence, job))
            async for progress in job:
                work.add_segment(progress)
                if not progress.outcome.tokens:  # This chunk was not the prompt's last.
                    continue
                timer.observe_token()
                emit(answer.push(progress.outcome))
                if answer.finish_reason:
                    break
                (token,) = progress.outcome.tokens
                if grammar:
                    with self._engine.holding_next_step():
                        await grammar.advance(token)
                self._engine.append_token(sequence, token, _token_mask(answer, grammar))

        last_delta = answer.flush()
        if last_delta != Delta():
            emit(last_delta)
        if prompt.tool_format and prompt.tool_format.past_calls_as_text and answer.written_calls:
            self._written_calls.remember(sequence.cache_scope, last_delta.tool_calls, answer.written_calls)
        usage = self._usage.record(
            work,
            prompt_tokens=len(prompt.tokens),
            completion_tokens=answer.token_count,
            cached_tokens=sequence.cached_tokens,
        )
        return answer.completion(usage)

    def _sequence(
        self, request: Generate, job: Job, prompt: Prompt, *, refine: float, token_mask: bytes | None
    ) -> Sequence:
        """Returns a request as the scheduler takes it. `token_mask` limits its first token, and None allows any."""
        refines_some_neurons = 0 < refine < self._config.top_k  # With none or all, no threshold matters.
        return Sequence(
            tokens=list(prompt.tokens),
            refine=refine,
            decode_from=len(prompt.tokens),
            task=_sampling_params(request, self._vocabulary.tokenizer.config.sampling),
            client=job.client,
            stream_from=self._stream_from,
            prefix_caching=request.reuse and self._start.reuse,
            cache_scope=_cache_scope(request, job),
            phases_differ=self._decode_has_own_thresholds and refines_some_neurons,
            follow_up_positions=prompt.follow_up_positions,
            logprobs=request.logprobs,
            token_mask=token_mask,
        )

    async def _score(self, request: Score, refine: float, job: Job) -> Scores:
        """Runs all tokens but the last through the model, and collects how each position scores the token after it."""
        inputs = request.tokens[:-1]
        sequence = Sequence(
            tokens=inputs,
            refine=refine,
            # The request's phase chooses the thresholds for all of its tokens.
            decode_from=0 if request.phase == "decode" else len(inputs),
            task=ScoreRequest(tokens=request.tokens[1:], logits=request.logits),
            client=job.client,
            # Streamed prefill refines every neuron, which would spoil a measurement at a given `refine`.
            stream_from=self._stream_from if request.refine is None or not self._recipe.has_residuals else None,
        )
        work = Work()
        logprobs: list[float] = []
        top_tokens: list[int] = []
        logits = bytearray()
        with self._engine.running(sequence, job):
            async for progress in job:
                work.add_segment(progress)
                start = progress.segment.start  # It goes back to 0 if the sequence was preempted.
                logprobs[start:] = progress.outcome.logprobs
                top_tokens[start:] = progress.outcome.tokens
                logits[start * self._logit_row_bytes :] = progress.outcome.logits
                if len(top_tokens) == len(inputs):
                    break
        return Scores(
            logprobs=logprobs,
            top_tokens=top_tokens,
            finish_reason="stop" if len(top_tokens) == len(inputs) else "cancelled",
            usage=self._usage.record(work, prompt_tokens=len(request.tokens)),
            logits=bytes(logits) if request.logits else None,
        )

    @contextmanager
    def _open_request(self, job: Job) -> Iterator[None]:
        """Counts a request as open, if there is room for it, and turns any failure into a `RequestError`."""
        try:
            self._check_room(job)
            self._open_jobs.add(job)
            yield
        except RequestError as error:
            self.metrics.count(error.code)
            raise
        except Exception as error:
            log.exception("a request failed")
            self.metrics.count("internal")
            raise RequestError("internal", repr(error)) from None
        finally:
            self._open_jobs.discard(job)

    def _check_room(self, job: Job) -> None:
        """Refuses a request while the server is loading or stopping, or if it or the client has too many open."""
        if self._refusal:
            raise RequestError(self._refusal.code, self._refusal.message)
        if len(self._open_jobs) >= MAX_OPEN_REQUESTS:
            raise RequestError("overloaded", f"{MAX_OPEN_REQUESTS} requests are already open; try again shortly")
        if sum(other.client == job.client for other in self._open_jobs) >= MAX_OPEN_PER_CLIENT:
            raise RequestError("overloaded", f"this client has {MAX_OPEN_PER_CLIENT} requests open; try again shortly")

    def _check_tokens(self, tokens: list[int], *, needs_room_for_answer: bool) -> None:
        """Refuses a prompt that is empty, too long or not in the vocabulary.

        The limit is the context. The KV pool is at least that large, so whatever passes can be scheduled.
        """
        context = self.context
        vocab_size = self._config.vocab_size
        if not tokens:
            raise RequestError("bad_request", "the prompt is empty")
        max_prompt_tokens = context - 1 if needs_room_for_answer else context
        if len(tokens) > max_prompt_tokens:
            raise RequestError(
                "too_long",
                f"the prompt has {len(tokens)} tokens, and the context holds {context}"
                f"{' with the answer' if needs_room_for_answer else ''}; shorten it, or launch with a larger --context",
            )
        if max(tokens) >= vocab_size:
            raise RequestError("bad_request", f"token {max(tokens)} is outside the vocabulary of {vocab_size}")

    def _checked_logits_bytes(self, request: Score) -> int:
        """Returns the size of the logits that a request asks for. Refuses it if no reply could hold them."""
        if not request.logits:
            return 0
        rows = len(request.tokens) - 1
        max_rows = MAX_LOGITS_BYTES // self._logit_row_bytes
        if rows > max_rows:
            raise RequestError("too_long", f"`logits` allows {max_rows + 1} tokens, not {len(request.tokens)}")
        return rows * self._logit_row_bytes

    def _checked_refine(self, requested: float | None) -> float:
        """Returns a request's `refine`, or the server's if it gave none."""
        if requested is None:
            return self._start.refine
        if requested > self._config.top_k:
            raise RequestError("bad_request", f"`refine` must be from 0 to {self._config.top_k}, not {requested:g}")
        # Whole experts give the same result at any value, so different values should not keep prefixes apart.
        return requested if self._recipe.has_residuals else self._start.refine


def _token_mask(answer: Answer, grammar: Grammar | None) -> bytes | None:
    """Returns the mask for the next token, or None if any may come. It must be called once for each token.

    A token that is forced in order to end the reasoning takes precedence over the grammar.
    """
    return answer.next_forced_mask() or (grammar.allowed if grammar else None)


def _cache_scope(request: Generate, job: Job) -> Hashable:
    """Returns a key that is equal for requests that may share cached prefixes.

    A cache hit reveals that someone has sent the same tokens, so hosts and end users are kept apart. A `cache_salt`
    takes the user's place, and so lets several users of a host share. A server has only one API key, so that is left
    out.
    """
    user = None if request.cache_salt else job.origin.user
    return job.origin.host, request.cache_salt, user


def _sampling_params(request: Generate, model_defaults: SamplingOptions) -> SamplingParams:
    """Takes each parameter from the request, or else from the model's files, or else from `SamplingParams`."""
    given = {}
    for options in (model_defaults, request):
        for name in SamplingOptions.__struct_fields__:
            value = getattr(options, name)
            if value is not None:
                given[name] = value
    seed = request.seed
    if seed is None or seed in _RANDOM_SEEDS:
        seed = secrets.randbits(63)
    return SamplingParams(**given, seed=seed)
