"""Serves requests, whichever transport brought them: it checks each one, runs it on the engine and builds its reply."""

import asyncio
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import Literal, TypeAlias

from msgspec.structs import replace

from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.tokenizing import Tokenizing
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.chat.written_calls import WrittenCalls
from rapidmoe.coordinator.choices import ChoiceBuilder, SequenceSettings
from rapidmoe.coordinator.drafting.drafter import DraftSettings
from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.generation import GenerationRun
from rapidmoe.coordinator.job import Abandoned, Job
from rapidmoe.coordinator.metrics import Metrics
from rapidmoe.coordinator.preparer import Preparer, Result
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.coordinator.usage import UsageMeter, Work
from rapidmoe.protocols.api import MAX_LOGITS_BYTES, Generate, Score
from rapidmoe.protocols.control import CoordinatorStart
from rapidmoe.protocols.endpoint import matching_digest
from rapidmoe.protocols.errors import PromptTooLong, RequestError
from rapidmoe.protocols.replies import Choice, Completion, Delta, Scores, Tokens, Usage
from rapidmoe.protocols.status import ServerStatus, WorkerStatus
from rapidmoe.protocols.steps import SamplingParams, ScoreRequest
from rapidmoe.store.model_store import ModelStore
from rapidmoe.tokenizer.config import TokenizerConfig

log = logging.getLogger(__name__)

# In both limits, a request counts once for each of its choices.
MAX_OPEN_REQUESTS = 256
MAX_OPEN_PER_CLIENT = 192  # One client's flood leaves room for the others.

_FLOAT32_BYTES = 4
_LARGE_REPLY_BYTES = 1 << 20  # Larger logits are computed one request at a time, so that they cannot fill memory.

State: TypeAlias = Literal["loading", "ready", "trouble", "stopping"]


class Service:
    """Offers the server's operations to the transports. Each of them raises nothing but `RequestError`.

    Attributes:
        closed: This future gets the error with which the open requests were ended, once the server stops.
    """

    def __init__(self, start: CoordinatorStart, model: ModelStore, engine: Engine) -> None:
        self.name = start.name
        self.plan = start.plan
        self.spec = model.spec
        self.metrics = Metrics(self.status)
        self.closed = asyncio.Future[RequestError]()
        self._start = start
        self._engine = engine
        self._config = model.config
        self._recipe = model.spec.recipe
        profile = model.profile()
        self._decode_has_own_thresholds = profile.decode_factor != 1
        # Under the averaged rule, the rows of a step sway each other, so drafts would change the answer.
        self._drafting = DraftSettings() if profile.rule == "averaged" else DraftSettings.of(start.plan)
        self._logit_row_bytes = _FLOAT32_BYTES * model.config.vocab_size
        tokenizer = model.tokenizer()
        tokenizer.override(chat_template=start.chat_template, sampling=start.sampling)
        self._vocabulary = Vocabulary(tokenizer, model.config.vocab_size)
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
        self._open_jobs: dict[Job, int] = {}  # This gives the number of each one's choices.
        self._refusal: RequestError | None = RequestError("loading", "the model is still loading; try again shortly")
        self._trouble: str | None = None
        self._stream_from: int | None = None
        self._allocated_bytes_by_pid: dict[int, int] = {}
        self._loaded_by_pid: dict[int, float] = {}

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
        if not self.closed.done():
            self.closed.set_result(error)

    def report_trouble(self, trouble: str | None) -> None:
        """Sets or clears what the watchdog suspects. It makes the health check fail, but refuses no request."""
        self._trouble = trouble

    def report_loading(self, loaded_by_pid: dict[int, float]) -> None:
        """Records which share of its layers each worker has loaded, for `status` to show."""
        self._loaded_by_pid = loaded_by_pid

    def report_allocations(self, allocated_bytes_by_pid: dict[int, int]) -> None:
        """Records the memory that each worker reported once it had loaded, for `status` to show."""
        self._allocated_bytes_by_pid = allocated_bytes_by_pid

    def check_key(self, given: list[bytes], where: str) -> str | None:
        """Returns the digest of the first of the `given` keys that is one of the server's, or None if it has no keys.

        Otherwise it refuses the request. `where` goes into the refusal, to tell the client how to send a key.
        """
        if not self._start.api_key_digests:
            return None
        if digest := matching_digest(given, self._start.api_key_digests):
            return digest
        self.metrics.count("unauthorized")
        raise RequestError("unauthorized", f"this server needs its API key in {where}")

    @property
    def trouble(self) -> str | None:
        """Returns why the health check should fail, or None if the server is healthy."""
        return self._trouble or (self._refusal.message if self._refusal else None)

    @property
    def state(self) -> State:
        if self._trouble:
            return "trouble"
        if self._refusal:
            return "loading" if self._refusal.code == "loading" else "stopping"
        return "ready"

    @property
    def context(self) -> int:
        """Returns the most tokens that one request may have."""
        return self.plan.context

    @property
    def tokenizer_config(self) -> TokenizerConfig:
        return self._vocabulary.tokenizer.config

    @property
    def default_temperature(self) -> float:
        """Returns the temperature of a request that sets none."""
        temperature = self.tokenizer_config.sampling.temperature
        return SamplingParams().temperature if temperature is None else temperature

    def status(self) -> ServerStatus:
        scheduler = self._engine.scheduler
        blocks = scheduler.blocks
        return ServerStatus(
            ready=self._refusal is None,
            trouble=self.trouble,
            model=self.name,
            workers=[self._worker_status(worker) for worker in self._start.workers],
            pid=os.getpid(),
            context=self.context,
            vocab_size=self._config.vocab_size,
            refine=self._start.refine,
            max_refine=self.spec.max_refine,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_pages=blocks.pages.size,
            free_kv_pages=blocks.pages.free,
            reusable_kv_pages=blocks.cache.page_count,
            state_slots=blocks.slots.size,
            free_state_slots=blocks.slots.free,
            state_snapshots=blocks.cache.snapshot_count,
            preemptions=scheduler.preemptions,
            tiers=scheduler.tiers.status(),
            recipe=self._recipe.name,
            stream_from=self._stream_from,
            experts=self._usage.expert_counts(self._engine.work),
            prefilled_tokens=self._engine.work.prefill_rows,
            times=dict(self._engine.times),
        )

    async def tokenize(self, request: Generate, job: Job) -> Tokens:
        work = partial(Tokenizing.prompt_tokens, request=request, written_calls=self.written_calls(request, job))
        return Tokens(await self.use_tokenizer(work, job))

    async def count_tokens(self, request: Generate, job: Job) -> int:
        """Returns the length of a conversation's prompt, even if that is far too long for the context."""
        work = partial(Tokenizing.count_tokens, request=request, written_calls=self.written_calls(request, job))
        return await self.use_tokenizer(work, job)

    async def use_tokenizer(self, work: Callable[[Tokenizing], Result], job: Job) -> Result:
        """Serves a request that needs only the tokenizer and the chat template, as `Preparer.use_tokenizer` does."""
        with self._open_request(job):
            try:
                return await job.unless_ended(self._preparer.use_tokenizer(work, job))
            except Abandoned:
                raise RequestError("bad_request", "the request was cancelled") from None

    def written_calls(self, request: Generate, job: Job) -> list[str]:
        """Returns each message's tool calls in the model's own words, or the empty string where those are not known."""
        scope = _cache_scope(request, job)
        return [self._written_calls.recall(scope, message.tool_calls) for message in request.messages or ()]

    async def generate(self, request: Generate, job: Job, emit: Callable[[Delta], None]) -> Completion:
        """Returns the whole answer, after passing each of its pieces to `emit`."""
        if request.progress:
            job.timeline.listeners.append(lambda progress: emit(Delta(progress=progress)))
        with self._open_request(job, choices=request.choice_count):
            try:
                completion = await self._generate(request, job, emit)
            except Abandoned:
                usage = self._usage.usage(Work(), prompt_tokens=0)
                cancelled = Choice.of(Delta(), finish_reason="cancelled", stop=None)
                completion = Completion.from_choices([cancelled] * request.choice_count, usage)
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
                usage = self._usage.usage(Work(), prompt_tokens=len(request.tokens))
                scores = Scores(logprobs=[], top_tokens=[], finish_reason="cancelled", usage=usage, logits=b"")
            self.metrics.count(scores.finish_reason, scores.usage)
            return scores

    def _worker_status(self, worker: WorkerStatus) -> WorkerStatus:
        allocated_bytes = self._allocated_bytes_by_pid.get(worker.pid)
        return replace(worker, allocated_bytes=allocated_bytes, loaded=self._loaded_by_pid.get(worker.pid, 0))

    async def _prompt(self, request: Generate, job: Job) -> Prompt:
        """Has a sandbox build a request's prompt, with earlier tool calls in the model's own words where known.

        Raises `Abandoned` if the request is cancelled meanwhile.
        """
        return await job.unless_ended(self._preparer.prompt(request, self.written_calls(request, job), job))

    async def _generate(self, request: Generate, job: Job, emit: Callable[[Delta], None]) -> Completion:
        """Checks a request, runs it on the engine, and passes each piece of its answer to `emit`.

        A cancellation raises `Abandoned` before the request reaches the engine. After that, it ends the answer early.
        """
        timer = self.metrics.start_token_timer()
        settings = self._sequence_settings(request, job)
        builder = ChoiceBuilder(request, job, settings, vocabulary=self._vocabulary, preparer=self._preparer)
        generations = await builder.build(await self._checked_prompts(request, job), timer)
        run = GenerationRun(generations, job, emit, engine=self._engine, preparer=self._preparer)
        job.measure_with(partial(self._usage_of, run))
        await run.run()

        choices = [generation.choice() for generation in run.generations]
        for generation, choice in zip(run.generations, choices, strict=True):
            tool_format = generation.prompt.tool_format
            if tool_format and tool_format.past_calls_as_text and generation.answer.written_calls:
                self._written_calls.remember(settings.cache_scope, choice.tool_calls, generation.answer.written_calls)
        usage = self._usage_of(run)
        job.measure_with(lambda: usage)  # The job and the run would otherwise keep each other alive.
        return Completion.from_choices(choices, usage)

    def _usage_of(self, run: GenerationRun) -> Usage:
        return self._usage.usage(
            run.work,
            prompt_tokens=run.prompt_tokens,
            completion_tokens=run.completion_tokens,
            cached_tokens=run.cached_tokens,
            reasoning_tokens=sum(generation.answer.reasoning_token_count for generation in run.generations),
        )

    async def _checked_prompts(self, request: Generate, job: Job) -> list[Prompt]:
        """Returns all of a request's prompts, or refuses the whole request for the first that is unfit."""
        prompts: list[Prompt] = []
        for single in request.for_each_prompt():
            try:
                prompt = await self._prompt(single, job)
                self._check_tokens(prompt.tokens, needs_room_for_answer=request.max_tokens != 0)
            except RequestError as error:
                if request.choice_count == request.n or error.retryable:  # With one prompt, no index is needed.
                    raise
                message = f"{error.message} (at index {len(prompts)} of the prompts)"
                raise RequestError(error.code, message, reason=error.reason) from None
            prompts.append(prompt)
        return prompts

    def _sequence_settings(self, request: Generate, job: Job) -> SequenceSettings:
        refine = self._checked_refine(request.refine)
        refines_some_neurons = 0 < refine < self.spec.full_refine  # With none or all, no threshold matters.
        return SequenceSettings(
            context_tokens=self.context,
            refine=refine,
            stream_from=self._stream_from,
            prefix_caching=request.reuse and self._start.reuse,
            cache_scope=_cache_scope(request, job),
            phases_differ=self._decode_has_own_thresholds and refines_some_neurons,
            drafting=self._drafting,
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
            usage=self._usage.usage(work, prompt_tokens=len(request.tokens)),
            logits=bytes(logits) if request.logits else None,
        )

    @contextmanager
    def _open_request(self, job: Job, choices: int = 1) -> Iterator[None]:
        """Counts a request as open, if there is room for it, and turns any failure into a `RequestError`."""
        try:
            self._check_room(job, choices)
            self._open_jobs[job] = choices
            yield
        except RequestError as error:
            self.metrics.count(error.code)
            raise
        except Exception as error:
            log.exception("a request failed")
            self.metrics.count("internal")
            raise RequestError("internal", repr(error)) from None
        finally:
            self._open_jobs.pop(job, None)

    def _check_room(self, job: Job, choices: int) -> None:
        """Refuses a request while the server is loading or stopping, or if it or the client has too many open."""
        if self._refusal:
            raise RequestError(self._refusal.code, self._refusal.message)
        advice = "try again shortly" if choices == 1 else f"this one counts as {choices}, so try again shortly"
        open_requests = sum(self._open_jobs.values())
        if open_requests + choices > MAX_OPEN_REQUESTS:
            raise RequestError("overloaded", f"{open_requests} requests are already open; {advice}")
        own_requests = sum(count for other, count in self._open_jobs.items() if other.client == job.client)
        if own_requests + choices > MAX_OPEN_PER_CLIENT:
            raise RequestError("overloaded", f"this client has {own_requests} requests open; {advice}")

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
            raise PromptTooLong(len(tokens), max_prompt_tokens, context)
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
        if requested > self.spec.max_refine:
            raise RequestError("bad_request", f"`refine` must be from 0 to {self.spec.max_refine}, not {requested:g}")
        # Whole experts give the same result at any value, so different values should not keep prefixes apart.
        return requested if self._recipe.has_residuals else self._start.refine


def _cache_scope(request: Generate, job: Job) -> Hashable:
    """Returns a key that is equal for requests that may share cached prefixes.

    A cache hit reveals that someone has sent the same tokens, so API keys, hosts and end users are kept apart. A
    `cache_salt` takes the user's place, and so lets several users of one key and host share.
    """
    user = None if request.cache_salt else job.origin.user
    return job.origin.key_digest, job.origin.host, request.cache_salt, user
