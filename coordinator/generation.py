"""Runs the choices of one request on the engine. Each choice is a sequence of its own, with its own task.

A prompt's first choice prefills it. The other choices start once that is done, and so find the prompt's pages, and the
snapshot of its recurrent state, in the prefix cache. They compute only the tokens after the last of those.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec.structs import replace

from rapidmoe.coordinator.answer import Answer
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.drafting.drafter import Drafter, Load
from rapidmoe.coordinator.echo import EchoBuilder
from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.job import Abandoned, Job
from rapidmoe.coordinator.metrics import TokenTimer
from rapidmoe.coordinator.preparer import Grammar, Preparer
from rapidmoe.coordinator.scheduling.sequence import Drafts, Sequence
from rapidmoe.coordinator.usage import Work
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.replies import Choice, Delta, Echo
from rapidmoe.protocols.steps import Outcome


@dataclass(eq=False, kw_only=True)
class Generation:
    """Holds what is particular to one choice."""

    index: int
    request: Generate  # It has only this choice's prompt.
    prompt: Prompt
    sequence: Sequence
    answer: Answer
    drafter: Drafter
    timer: TokenTimer
    echo_builder: EchoBuilder | None
    echo: Echo | None = field(default=None, init=False)  # It is set when the prompt has been computed.

    def choice(self) -> Choice:
        """Returns the whole answer, once the generation has ended."""
        return replace(self.answer.choice(), echo=self.echo)


class GenerationRun:
    """Runs all the choices of a request to their ends, and passes each piece of their answers to `emit`.

    `generations` has a list for each prompt, with that prompt's choices.

    Attributes:
        work: It sums the segments of all the choices.
        prompt_tokens: It counts each prompt once.
    """

    def __init__(
        self,
        generations: list[list[Generation]],
        job: Job,
        emit: Callable[[Delta], None],
        *,
        engine: Engine,
        preparer: Preparer,
    ) -> None:
        self.work = Work()
        self.prompt_tokens = sum(len(first.prompt.tokens) for first, *_ in generations)
        self._generations = generations
        self._job = job
        self._emit = emit
        self._engine = engine
        self._preparer = preparer
        self._tasks = asyncio.TaskGroup()

    @property
    def generations(self) -> list[Generation]:
        """Returns all the choices, in the order of their indices."""
        return [generation for of_prompt in self._generations for generation in of_prompt]

    @property
    def cached_tokens(self) -> int:
        """Returns how many of the prompts' tokens were cached before this request."""
        return sum(first.sequence.cached_tokens for first, *_ in self._generations)

    @property
    def completion_tokens(self) -> int:
        return sum(generation.answer.token_count for generation in self.generations)

    async def run(self) -> None:
        """Returns when every choice has ended. If one fails, it stops the others and raises that one's error.

        A cancellation raises `Abandoned` before the request reaches the engine. After that, it ends the answers early.
        """
        try:
            async with self._tasks:
                for first, *others in self._generations:
                    self._tasks.create_task(self._run_choice(first, followers=others))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if not self._job.accepted.done():
            raise Abandoned

    async def _run_choice(self, generation: Generation, followers: Iterable[Generation] = ()) -> None:
        """Runs one choice, and starts its `followers` as soon as its prompt has been computed."""
        request = generation.request
        with suppress(Abandoned):
            async with AsyncExitStack() as stack:
                grammar = None
                if request.constrained and request.max_tokens != 0:
                    compiling = stack.enter_async_context(self._preparer.grammar(request, generation.prompt, self._job))
                    grammar = await self._job.unless_ended(compiling)
                self._job.accept(prompt_tokens=self.prompt_tokens)
                await self._decode(generation, grammar, followers)
        last_delta = generation.answer.flush()
        if last_delta != Delta():
            self._emit(replace(last_delta, index=generation.index))

    async def _decode(self, generation: Generation, grammar: Grammar | None, followers: Iterable[Generation]) -> None:
        """Has a choice's sequence scheduled, and feeds each sampled token back to it, until its answer ends."""
        sequence = generation.sequence
        answer = generation.answer
        sequence.token_mask = _token_mask(answer, grammar)
        sequence.drafts = Drafts(next_from_mtp=generation.drafter.wanted_from_mtp(self._load()))
        job = self._job.branch()
        with self._engine.running(sequence, job):
            async for progress in job:
                self.work.add_segment(progress)
                if generation.echo_builder:
                    generation.echo_builder.add_segment(progress)
                if not progress.outcome.tokens:  # This chunk was not the prompt's last.
                    continue
                if answer.token_count == 0:
                    self._end_prefill(generation, followers)
                if generation.request.max_tokens == 0:
                    answer.finish_empty()
                    break
                await self._take_tokens(generation, progress.outcome, grammar)
                if answer.finish_reason:
                    break

    async def _take_tokens(self, generation: Generation, outcome: Outcome, grammar: Grammar | None) -> None:
        """Adds a step's sampled tokens to an answer. Unless that ends, it has the sequence scheduled again."""
        answer = generation.answer
        deltas: list[Delta] = []
        while len(deltas) < len(outcome.tokens) and not answer.finish_reason:
            generation.timer.observe_token()
            deltas.append(answer.push(outcome, index=len(deltas)))
        try:
            if not answer.finish_reason:
                drafts = await self._next_drafts(generation, outcome, grammar)
                self._engine.append_token(generation.sequence, outcome.tokens[-1], _token_mask(answer, grammar), drafts)
                await asyncio.sleep(0)  # The next step leaves first, and runs while the client is written to.
        finally:
            for delta in deltas:
                self._emit(replace(delta, index=generation.index))

    async def _next_drafts(self, generation: Generation, outcome: Outcome, grammar: Grammar | None) -> Drafts:
        """Moves the drafter and any grammar past a step's tokens, and returns the drafts for the next step."""
        answer = generation.answer
        drafter = generation.drafter
        load = self._load()
        drafter.follow(outcome.tokens, from_mtp=outcome.drafts)
        tokens = tuple(
            takewhile(lambda token: not answer.is_ended_by(token), drafter.propose(load, answer.most_drafts))
        )
        masks: list[bytes] = []
        if grammar:
            with self._engine.holding_next_step():
                masks = await grammar.advance(outcome.tokens, tokens)
            tokens = tokens[: len(masks)]
        return Drafts(
            tokens=tokens,
            masks=tuple(masks),
            next_from_mtp=drafter.wanted_from_mtp(load),
            room=0 if grammar else answer.most_drafts,
        )

    def _load(self) -> Load:
        return Load(max(self._engine.scheduler.decodes_per_step, 1), cost_exponent=self._engine.step_cost.exponent)

    def _end_prefill(self, generation: Generation, followers: Iterable[Generation]) -> None:
        """Passes on a choice's echo, if one was asked for, and starts the choices that have waited for its prompt."""
        if generation.echo_builder:
            generation.echo = generation.echo_builder.echo()
            self._emit(Delta(index=generation.index, echo=generation.echo))
        for follower in followers:
            self._tasks.create_task(self._run_choice(follower))


def _token_mask(answer: Answer, grammar: Grammar | None) -> bytes | None:
    """Returns the mask for the next token, or None if any may come. It must be called once for each token.

    A token that is forced in order to end the reasoning takes precedence over the grammar.
    """
    return answer.next_forced_mask() or (grammar.allowed if grammar else None)
