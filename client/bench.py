"""Measures a running server as its clients see it, for `rapidmoe bench`.

It measures throughput for each prompt length and batch size, and then latencies under a load of mixed requests. TTFT
is the time to the first token, and TPOT is the mean time for each token after it.
"""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from rapidmoe.client.clients import AsyncClient
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import PAGE_TOKENS, pages_for
from rapidmoe.protocols.status import ServerStatus, StepTimes

log = logging.getLogger(__name__)

_MIN_TEXT_TOKENS = 16
# The text is tokenized in pieces of this size, because the server refuses a prompt that is far beyond its context.
_TOKENIZE_CHARACTERS = 1 << 14
# In the serving run, the lengths of prompts and answers are log-normal, with this sigma.
_LENGTH_SIGMA = 0.7
_MEDIAN_PROMPT_TOKENS = 128


@dataclass(frozen=True)
class Workload:
    """Says what to measure. Its fields have the names of the command's flags."""

    lengths: list[int]  # Throughput is measured for each of these prompt lengths, in tokens, at each batch size.
    batches: list[int]
    answer_tokens: int
    requests: int  # The serving run sends this many requests, and is skipped if this is 0.
    concurrency: int
    interval: float | None  # Requests arrive at random, this many seconds apart on average. None means no pause.
    ttft: float  # This is the target for TTFT, in seconds.
    tpot: float  # This is the target for TPOT, in seconds.
    # This is the R that every request asks for. None leaves it to the server.
    refine: float | None


class Rate(Struct, frozen=True):
    """Gives the speed of one phase."""

    tokens_per_s: float
    ms_per_token: dict[str, float]  # This has an entry for each part of a step's time.


class Throughput(Struct, frozen=True):
    """Gives the speed of both phases at one prompt length and batch size."""

    prompt_tokens: int
    batch: int
    prefill: Rate
    decode: Rate
    # This is the R that the requests had on average: experts' worth for each token and MoE layer.
    mean_refined: float


class Latency(Struct, frozen=True):
    """Summarizes TTFT or TPOT over the requests of the serving run."""

    p50_s: float
    p99_s: float
    allowed_s: float
    attained: float  # This fraction of the requests took no longer than `allowed_s`.


class Serving(Struct, frozen=True):
    """Summarizes the serving run."""

    requests: int
    concurrency: int
    requests_per_s: float
    tokens_per_s: float
    ttft: Latency
    tpot: Latency
    both_attained: float  # This fraction of the requests met both targets.


class Report(Struct, frozen=True):
    """Holds all results, as `--json` prints them."""

    model: str
    refine: float
    rates: list[Throughput]
    serving: Serving | None


class RequestTiming(NamedTuple):
    """Holds the measurements of one request."""

    ttft_s: float
    tpot_s: float
    tokens: int
    mean_refined: float


class _PlannedRequest(NamedTuple):
    """Describes one request of the serving run."""

    arrival_s: float
    prompt: list[int]
    answer_tokens: int


def measure(endpoint: str | None, api_key: str | None, text: str, workload: Workload) -> Report:
    """Runs the workload against a server, with prompts that are cut from `text`."""
    return asyncio.run(_measure(endpoint, api_key, text, workload))


def summarize(timings: Sequence[RequestTiming], elapsed_s: float, workload: Workload) -> Serving:
    """Turns the timings of a serving run into rates, percentiles, and the fractions that met the targets."""
    within_both = [timing for timing in timings if timing.ttft_s <= workload.ttft and timing.tpot_s <= workload.tpot]
    return Serving(
        requests=len(timings),
        concurrency=workload.concurrency,
        requests_per_s=len(timings) / elapsed_s,
        tokens_per_s=sum(timing.tokens for timing in timings) / elapsed_s,
        ttft=_latency([timing.ttft_s for timing in timings], allowed_s=workload.ttft),
        tpot=_latency([timing.tpot_s for timing in timings], allowed_s=workload.tpot),
        both_attained=len(within_both) / len(timings),
    )


async def _measure(endpoint: str | None, api_key: str | None, text: str, workload: Workload) -> Report:
    """Connects, tokenizes `text` with the server's tokenizer, and runs the workload on those tokens."""
    async with AsyncClient(endpoint, api_key=api_key) as client:
        server = await client.status()
        if server.running or server.waiting:
            log.warning("The server is busy with other requests, which will skew every figure.")
        text_tokens: list[int] = []
        for start in range(0, len(text), _TOKENIZE_CHARACTERS):
            text_tokens += await client.tokenize(prompt=text[start : start + _TOKENIZE_CHARACTERS])
        if len(text_tokens) < _MIN_TEXT_TOKENS:
            raise RapidMoEError(f"The text has {len(text_tokens)} tokens. Give one of some thousands.")
        return await _Bench(client, server, text_tokens, workload).run()


class _Bench:
    """Runs one workload. No request reuses a prefix. Prompts and arrivals are seeded, so two runs do the same work."""

    def __init__(self, client: AsyncClient, server: ServerStatus, text_tokens: list[int], workload: Workload) -> None:
        self._client = client
        self._server = server
        self._text_tokens = text_tokens
        self._workload = workload

    async def run(self) -> Report:
        # A server's first request touches fresh memory, so this one warms it up.
        await self._time_request(self._random_prompt(1, random.Random(0)), answer_tokens=2)
        rates = await self._measure_throughputs()
        serving = await self._measure_serving() if self._workload.requests else None
        return Report(model=self._server.model, refine=self._effective_refine(), rates=rates, serving=serving)

    def _effective_refine(self) -> float:
        """Returns the R that the requests got. A GGUF that is served as it is always gives them its top-k."""
        if self._workload.refine is None:
            return self._server.refine
        if self._server.recipe == "exact":
            log.warning("--refine has no effect, because the GGUF is served as it is, with whole experts.")
            return self._server.refine
        return self._workload.refine

    async def _measure_throughputs(self) -> list[Throughput]:
        """Measures each prompt length at each batch size, if the whole batch fits the server's KV pool."""
        server = self._server
        results = []
        for prompt_tokens, batch in product(self._workload.lengths, self._workload.batches):
            total_tokens = prompt_tokens + self._workload.answer_tokens
            if total_tokens > server.context or batch * pages_for(total_tokens) > server.kv_pages:
                limits = f"the context holds {server.context}, and the KV pool {server.kv_pages * PAGE_TOKENS}"
                log.warning("Skipping %d x %d tokens: %s.", batch, total_tokens, limits)
                continue
            log.info("Timing %d x %d tokens.", batch, prompt_tokens)
            results.append(await self._measure_throughput(prompt_tokens, batch))
        return results

    async def _measure_throughput(self, prompt_tokens: int, batch: int) -> Throughput:
        """Times one batch. Its prompts end at different times, so only the server's clock can tell the phases apart."""
        rng = random.Random(prompt_tokens)
        prompts = [self._random_prompt(prompt_tokens, rng) for _ in range(batch)]
        before = await self._client.status()
        requests = [self._time_request(prompt, self._workload.answer_tokens) for prompt in prompts]
        timings = await asyncio.gather(*requests)
        after = await self._client.status()
        prefill = after.times["prefill"] - before.times["prefill"]
        decode = after.times["decode"] - before.times["decode"]
        return Throughput(
            prompt_tokens=prompt_tokens,
            batch=batch,
            prefill=_rate(prefill, tokens=batch * prompt_tokens),
            decode=_rate(decode, tokens=decode.rows),
            mean_refined=sum(timing.mean_refined for timing in timings) / batch,
        )

    async def _measure_serving(self) -> Serving:
        """Times the serving run: requests of mixed lengths, of which at most `concurrency` are open at once."""
        workload = self._workload
        log.info("Serving %d requests, %d at a time.", workload.requests, workload.concurrency)
        concurrency_limit = asyncio.Semaphore(workload.concurrency)
        requests = [self._time_on_arrival(request, concurrency_limit) for request in self._plan_requests()]
        start_s = time.perf_counter()
        timings = await asyncio.gather(*requests)
        return summarize(timings, time.perf_counter() - start_s, workload)

    def _plan_requests(self) -> list[_PlannedRequest]:
        """Returns requests of random lengths, which arrive as a Poisson process."""
        rng = random.Random(0)
        requests = []
        arrival_s = 0.0
        for _ in range(self._workload.requests):
            prompt = self._random_prompt(self._random_length(_MEDIAN_PROMPT_TOKENS, rng), rng)
            answer_tokens = self._random_length(self._workload.answer_tokens, rng)
            requests.append(_PlannedRequest(arrival_s=arrival_s, prompt=prompt, answer_tokens=answer_tokens))
            arrival_s += rng.expovariate(1) * (self._workload.interval or 0)
        return requests

    async def _time_on_arrival(self, request: _PlannedRequest, concurrency_limit: asyncio.Semaphore) -> RequestTiming:
        """Sends a request once it has arrived and the limit allows it.

        If arrivals are spread over time, the wait for the limit counts towards the request's TTFT.
        """
        await asyncio.sleep(request.arrival_s)
        arrived_s = time.perf_counter()
        async with concurrency_limit:
            queued_s = time.perf_counter() - arrived_s if self._workload.interval else 0
            timing = await self._time_request(request.prompt, request.answer_tokens)
        return timing._replace(ttft_s=queued_s + timing.ttft_s)

    async def _time_request(self, prompt: list[int], answer_tokens: int) -> RequestTiming:
        """Times one request that generates exactly `answer_tokens` tokens, and takes nothing from the prefix cache."""
        sent_s = time.perf_counter()
        stream = self._client.stream(
            tokens=prompt,
            # A prompt is sampled with the same seed in every run.
            seed=sum(prompt),
            max_tokens=answer_tokens,
            refine=self._workload.refine,
            ignore_eos=True,
            reuse=False,
        )
        arrivals_s = [time.perf_counter() async for delta in stream if delta.tokens]
        assert stream.completion
        usage = stream.completion.usage
        return RequestTiming(
            ttft_s=arrivals_s[0] - sent_s,
            tpot_s=(arrivals_s[-1] - arrivals_s[0]) / max(usage.completion_tokens - 1, 1),
            tokens=usage.completion_tokens,
            mean_refined=usage.mean_refined,
        )

    def _random_length(self, median_tokens: int, rng: random.Random) -> int:
        """Returns a length that is under half of the context, so that any prompt fits together with any answer."""
        max_tokens = max(self._server.context // 2 - 1, 1)
        tokens = round(median_tokens * rng.lognormvariate(0, _LENGTH_SIGMA))
        return min(max(tokens, 2), max_tokens)

    def _random_prompt(self, length: int, rng: random.Random) -> list[int]:
        """Returns consecutive tokens from a random point of the text, and wraps around at its end."""
        text = self._text_tokens
        start = rng.randrange(len(text))
        return [text[(start + offset) % len(text)] for offset in range(length)]


def _latency(times_s: list[float], allowed_s: float) -> Latency:
    """Returns the percentiles of some times, and the fraction of them that met the target `allowed_s`."""
    p50_s, p99_s = np.percentile(times_s, [50, 99])
    within = [time_s for time_s in times_s if time_s <= allowed_s]
    return Latency(p50_s=float(p50_s), p99_s=float(p99_s), allowed_s=allowed_s, attained=len(within) / len(times_s))


def _rate(times: StepTimes, tokens: int) -> Rate:
    """Returns the speed of a phase whose steps took `times` for so many tokens. It is 0 if no step ran."""
    return Rate(
        tokens_per_s=tokens / times.total_s if times.total_s else 0,
        ms_per_token={part: 1000 * seconds / max(tokens, 1) for part, seconds in times.parts_s.items()},
    )
