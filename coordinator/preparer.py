"""Prepares each request's prompt and grammar in a sandbox, and shares the sandboxes fairly among clients."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

from rapidmoe.coordinator.chat.constraint import Constraint
from rapidmoe.coordinator.chat.prompt import Prompt, PromptBuilder
from rapidmoe.coordinator.chat.tokenizing import Tokenizing
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.job import Job
from rapidmoe.coordinator.sampling import resolve_logit_bias
from rapidmoe.coordinator.sandbox import Limit, Sandbox, SandboxPool, limited
from rapidmoe.protocols.api import BiasEntries, Generate
from rapidmoe.protocols.plan import MAX_RUNNING
from rapidmoe.protocols.steps import LogitBias

Result = TypeVar("Result")

# These limit how many requests are in preparation at once. A host has a limit of its own because it can pose as any
# number of clients, by opening connections or by changing its `user`.
_MAX_PREPARING = 16
_MAX_PREPARING_PER_HOST = 12
_MAX_PREPARING_PER_CLIENT = 8

_BIAS_LIMIT = Limit("tokenizing the texts in `logit_bias`", cpu_s=1.5, memory_bytes=128 << 20)


class _SandboxState:
    """Holds the state of one sandbox. Its methods run inside that sandbox."""

    def __init__(self, vocabulary: Vocabulary, context_tokens: int, *, predicts_follow_ups: bool) -> None:
        self._vocabulary = vocabulary
        self._prompt_builder = PromptBuilder(
            vocabulary.tokenizer, context_tokens, predicts_follow_ups=predicts_follow_ups
        )
        self._tokenizing = Tokenizing(vocabulary, context_tokens)
        self._constraint: Constraint | None = None

    def render_prompt(self, request: Generate, written_calls: Sequence[str]) -> Prompt:
        """Returns the request's prompt. `written_calls` is as in `PromptBuilder.build`."""
        self._drop_grammar()
        return self._prompt_builder.build(request, written_calls)

    def resolve_logit_bias(self, entries: BiasEntries) -> LogitBias:
        self._drop_grammar()
        with limited(_BIAS_LIMIT):
            return resolve_logit_bias(entries, self._vocabulary)

    def use_tokenizer(self, work: Callable[[Tokenizing], Result]) -> Result:
        self._drop_grammar()
        return work(self._tokenizing)

    def compile_grammar(self, request: Generate, prompt: Prompt) -> bytes:
        """Compiles the request's grammar, and returns the mask of the tokens that may begin the answer."""
        self._drop_grammar()
        self._constraint = Constraint(self._vocabulary, request, prompt)
        return self._constraint.token_mask()

    def advance_grammar(self, tokens: Sequence[int], drafts: Sequence[int]) -> list[bytes]:
        """Feeds sampled tokens to the grammar. Returns the mask that follows them, and `Constraint.masks_after`."""
        assert self._constraint
        for token in tokens:
            self._constraint.advance(token)
        return [self._constraint.token_mask(), *(self._constraint.masks_after(drafts) if drafts else ())]

    def _drop_grammar(self) -> None:
        """Frees the previous request's grammar, which would count against the next request's memory limit."""
        self._constraint = None


class Grammar:
    """Drives a request's grammar from the coordinator. `allowed` is the mask of the tokens that may come next.

    The grammar stays in its sandbox for the whole answer, because computing any one of its masks may never end.
    """

    def __init__(self, sandbox: Sandbox[_SandboxState], allowed: bytes) -> None:
        self._sandbox = sandbox
        self.allowed = allowed

    async def advance(self, tokens: Sequence[int], drafts: Sequence[int]) -> list[bytes]:
        """Feeds sampled tokens to the grammar, and updates `allowed`. Returns the mask after each usable draft."""
        masks: list[bytes] = await self._sandbox.call(_SandboxState.advance_grammar, tokens, drafts)
        self.allowed = masks[0]
        return masks[1:]


class _Quota:
    """Keeps a semaphore for each client, or for each host, for as long as a request holds it or waits for it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._semaphores = WeakValueDictionary[Hashable, asyncio.Semaphore]()

    def semaphore_for(self, holder: Hashable) -> asyncio.Semaphore:
        return self._semaphores.setdefault(holder, asyncio.Semaphore(self._limit))


class Preparer:
    """Renders prompts and compiles grammars, within quotas that keep one client or host from delaying the others."""

    def __init__(self, vocabulary: Vocabulary, context_tokens: int, *, predicts_follow_ups: bool) -> None:
        self._pool = SandboxPool(_SandboxState(vocabulary, context_tokens, predicts_follow_ups=predicts_follow_ups))
        self._client_quota = _Quota(_MAX_PREPARING_PER_CLIENT)
        self._host_quota = _Quota(_MAX_PREPARING_PER_HOST)
        self._server_quota = asyncio.Semaphore(_MAX_PREPARING)
        # Any further grammar of one client would hold a sandbox only to wait in the scheduler's queue.
        self._grammar_quota = _Quota(MAX_RUNNING)

    async def prompt(self, request: Generate, written_calls: Sequence[str], job: Job) -> Prompt:
        """Returns the request's prompt. A request that gives token ids needs no sandbox.

        `written_calls` holds the tool calls of earlier answers as the model wrote them.
        """
        if request.tokens is not None:
            return Prompt(request.tokens)
        async with self._within_quotas(job), self._pool.borrow() as sandbox:
            return await sandbox.call(_SandboxState.render_prompt, request, written_calls)

    async def logit_bias(self, entries: BiasEntries, job: Job) -> LogitBias:
        """Returns a request's `logit_bias` as the sampler takes it."""
        async with self._within_quotas(job), self._pool.borrow() as sandbox:
            return await sandbox.call(_SandboxState.resolve_logit_bias, entries)

    async def use_tokenizer(self, work: Callable[[Tokenizing], Result], job: Job) -> Result:
        """Runs some work in a sandbox. It must be picklable, such as a `partial` of a method of `Tokenizing`."""
        async with self._within_quotas(job), self._pool.borrow() as sandbox:
            result: Result = await sandbox.call(_SandboxState.use_tokenizer, work)
            return result

    @asynccontextmanager
    async def grammar(self, request: Generate, prompt: Prompt, job: Job) -> AsyncIterator[Grammar]:
        """Compiles the request's grammar, and keeps its sandbox for the length of the block.

        The request counts as being in preparation only while the grammar compiles.
        """
        async with self._grammar_quota.semaphore_for(job.client), AsyncExitStack() as stack:
            async with self._within_quotas(job):
                sandbox = await stack.enter_async_context(self._pool.borrow())
                allowed = await sandbox.call(_SandboxState.compile_grammar, request, prompt)
            yield Grammar(sandbox, allowed)

    @asynccontextmanager
    async def _within_quotas(self, job: Job) -> AsyncIterator[None]:
        """Waits until the job's client, its host and the server may each have one more request in preparation."""
        async with (
            self._client_quota.semaphore_for(job.client),
            self._host_quota.semaphore_for((job.origin.key_digest, job.origin.host)),
            self._server_quota,
        ):
            yield
