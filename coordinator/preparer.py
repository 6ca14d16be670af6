"""Gives each request its prompt and its grammar, both from sandboxes, and shares those fairly among clients."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary

from rapidmoe.coordinator.chat.constraint import Constraint
from rapidmoe.coordinator.chat.prompt import Prompt, Prompter
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.job import Job
from rapidmoe.coordinator.sandbox import Sandbox, SandboxPool
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.plan import MAX_RUNNING

_MAX_PREPARING = 16
_MAX_PREPARING_OF_A_HOST = 12  # A host can be any number of clients, by its connections or its `user`.
_MAX_PREPARING_OF_A_CLIENT = 8


class _Workspace:
    """The state of one sandbox. Its methods run there."""

    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self._vocabulary = vocabulary
        self._prompter = Prompter(vocabulary.tokenizer, context)
        self._constraint: Constraint | None = None

    def prompt(self, request: Generate, written_calls: Sequence[str]) -> Prompt:
        self._constraint = None
        return self._prompter(request, written_calls)

    def constrain(self, request: Generate, prompt: Prompt) -> bytes:
        self._constraint = None
        self._constraint = Constraint(self._vocabulary, request, prompt)
        return self._constraint.allowed()

    def advance(self, token: int) -> bytes:
        assert self._constraint
        self._constraint.advance(token)
        return self._constraint.allowed()


class Grammar:
    """A request's constraint, which stays in its sandbox, as any token's mask may be the one that never ends."""

    def __init__(self, sandbox: Sandbox[_Workspace], allowed: bytes) -> None:
        self._sandbox = sandbox
        self.allowed = allowed

    async def advance(self, token: int) -> None:
        self.allowed = await self._sandbox.call(_Workspace.advance, token)


class _Quota:
    """A semaphore for each client, or for each host."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._semaphores = WeakValueDictionary[Hashable, asyncio.Semaphore]()

    def of(self, holder: Hashable) -> asyncio.Semaphore:
        return self._semaphores.setdefault(holder, asyncio.Semaphore(self._size))


class Preparer:
    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self._pool = SandboxPool(_Workspace(vocabulary, context))
        self._client_slots = _Quota(_MAX_PREPARING_OF_A_CLIENT)
        self._host_slots = _Quota(_MAX_PREPARING_OF_A_HOST)
        self._all_slots = asyncio.Semaphore(_MAX_PREPARING)
        self._constrained = _Quota(MAX_RUNNING)  # Any more would hold a sandbox only to wait in the queue.

    async def prompt(self, request: Generate, written_calls: Sequence[str], job: Job) -> Prompt:
        if request.tokens is not None:
            return Prompt(request.tokens)
        async with self._slot(job), self._pool.borrow() as sandbox:
            return await sandbox.call(_Workspace.prompt, request, written_calls)

    @asynccontextmanager
    async def grammar(self, request: Generate, prompt: Prompt, job: Job) -> AsyncIterator[Grammar]:
        async with self._constrained.of(job.client), AsyncExitStack() as stack:
            async with self._slot(job):
                sandbox = await stack.enter_async_context(self._pool.borrow())
                allowed = await sandbox.call(_Workspace.constrain, request, prompt)
            yield Grammar(sandbox, allowed)

    @asynccontextmanager
    async def _slot(self, job: Job) -> AsyncIterator[None]:
        async with self._client_slots.of(job.client), self._host_slots.of(job.origin.host), self._all_slots:
            yield
