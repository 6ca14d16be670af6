"""Sets up a request's choices: for each of them, the sequence that the scheduler runs and the answer that it feeds."""

import asyncio
import secrets
from collections.abc import Hashable
from copy import copy
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rapidmoe.coordinator.answer import Answer
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.tokenizing import Tokenizing
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.drafting.drafter import Drafter, DraftSettings
from rapidmoe.coordinator.echo import EchoBuilder, check_echo_size
from rapidmoe.coordinator.generation import Generation
from rapidmoe.coordinator.job import Job
from rapidmoe.coordinator.metrics import TokenTimer
from rapidmoe.coordinator.preparer import Preparer
from rapidmoe.coordinator.sampling import choice_seed, sampling_params
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.steps import SamplingParams


class SequenceSettings(NamedTuple):
    """Holds what the service has decided for all of a request's sequences. `Sequence` explains the fields."""

    context_tokens: int
    refine: float
    stream_from: int | None
    prefix_caching: bool
    cache_scope: Hashable
    phases_differ: bool
    drafting: DraftSettings


class ChoiceBuilder:
    """Makes a `Generation` for each choice of one request."""

    def __init__(
        self, request: Generate, job: Job, settings: SequenceSettings, *, vocabulary: Vocabulary, preparer: Preparer
    ) -> None:
        self._request = request
        self._job = job
        self._settings = settings
        self._vocabulary = vocabulary
        self._preparer = preparer
        # Choices share their prompt through the prefix cache. Without reuse, they do so in a scope of their own.
        self._cache_is_private = not settings.prefix_caching and request.n > 1
        if self._cache_is_private:
            self._settings = settings._replace(prefix_caching=True, cache_scope=secrets.token_hex())

    async def build(self, prompts: list[Prompt], timer: TokenTimer) -> list[list[Generation]]:
        """Returns a list for each of the request's prompts, with that prompt's choices. Each gets a copy of `timer`.

        Raises `Abandoned` if the request is cancelled meanwhile.
        """
        if self._request.echo:
            check_echo_size(self._request, prompt_tokens=sum(len(prompt.tokens) for prompt in prompts))
        sampling = await self._sampling()
        generations: list[list[Generation]] = []
        for request, prompt in zip(self._request.for_each_prompt(), prompts, strict=True):
            echo_builder = await self._echo_builder(request, prompt) if request.echo else None
            of_prompt = []
            for choice in range(request.n):
                index = len(generations) * request.n + choice
                if index:
                    await asyncio.sleep(0)  # Each choice takes a pass over its prompt, which must not hold up steps.
                generation = Generation(
                    index=index,
                    request=request,
                    prompt=prompt,
                    sequence=self._sequence(prompt, sampling, choice),
                    answer=Answer(self._vocabulary, request, prompt, max_tokens=self._max_tokens(prompt)),
                    drafter=Drafter(prompt.tokens, self._settings.drafting),
                    timer=copy(timer),
                    echo_builder=echo_builder,
                )
                of_prompt.append(generation)
            generations.append(of_prompt)
        return generations

    async def _sampling(self) -> SamplingParams:
        """Returns the parameters that all the choices share."""
        config = self._vocabulary.tokenizer.config
        sampling = sampling_params(self._request, config.sampling)
        if self._request.logit_bias:
            logit_bias = await self._job.unless_ended(self._preparer.logit_bias(self._request.logit_bias, self._job))
            sampling = replace(sampling, logit_bias=logit_bias)
        if self._request.min_tokens or not self._request.ignore_eos:
            end_tokens = [token for token in config.stop_tokens if 0 <= token < self._vocabulary.size]
            sampling = replace(sampling, end_tokens=end_tokens)
        return sampling

    async def _echo_builder(self, request: Generate, prompt: Prompt) -> EchoBuilder:
        """Begins a prompt's echo. Its text is the client's own, if the prompt came as text."""
        text = request.prompt
        if text is None:
            decode = partial(Tokenizing.decode, tokens=prompt.tokens)
            text = await self._job.unless_ended(self._preparer.use_tokenizer(decode, self._job))
        return EchoBuilder(self._vocabulary, text, prompt.tokens, has_logprobs=request.logprobs is not None)

    def _max_tokens(self, prompt: Prompt) -> int:
        """Returns the most tokens that the answer may have, by the request and by the context."""
        room_tokens = self._settings.context_tokens - len(prompt.tokens)
        return room_tokens if self._request.max_tokens is None else min(self._request.max_tokens, room_tokens)

    def _sequence(self, prompt: Prompt, sampling: SamplingParams, choice: int) -> Sequence:
        """Returns one of a prompt's `n` choices as the scheduler takes it. Only the first scores the prompt."""
        request = self._request
        settings = self._settings
        if request.min_tokens:
            first_end_position = min(len(prompt.tokens) + request.min_tokens, settings.context_tokens)
            sampling = replace(sampling, first_end_position=first_end_position)
        return Sequence(
            tokens=list(prompt.tokens),
            refine=settings.refine,
            decode_from=len(prompt.tokens),
            task=replace(sampling, seed=choice_seed(request.seed, choice)),
            client=self._job.client,
            stream_from=settings.stream_from,
            prefix_caching=settings.prefix_caching,
            cache_scope=settings.cache_scope,
            cache_is_private=self._cache_is_private,
            repeats_prompt=choice > 0,
            phases_differ=settings.phases_differ,
            follow_up_positions=prompt.follow_up_positions,
            logprobs=request.logprobs,
            prompt_logprobs=request.logprobs if request.echo and choice == 0 else None,
        )
