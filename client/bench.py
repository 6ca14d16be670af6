"""Measures a running server, as its clients see it (docs/performance.md)."""

import asyncio
import logging
import random
import time
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from rapidmoe.client.clients import AsyncClient
from rapidmoe.protocols.api import ServerStatus, Times
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import pages_for

log = logging.getLogger(__name__)

_MIN_TEXT_TOKENS = 16
_SERVING_PROMPT_TOKENS = 128  # the median


@dataclass(frozen=True)
class Workload:
    lengths: list[int]
    batches: list[int]
    answer_tokens: int
    requests: int
    concurrency: int
    interval: float | None
    ttft: float
    tpot: float
    refine: float | None


class Rate(Struct, frozen=True):
    tokens_per_s: float
    ms_per_token: dict[str, float]  # by part


class Cell(Struct, frozen=True):
    prompt_tokens: int
    batch: int
    prefill: Rate
    decode: Rate
    mean_refined: float


class Latency(Struct, frozen=True):
    p50_s: float
    p99_s: float
    allowed_s: float
    attained: float  # the share of requests within that


class Serving(Struct, frozen=True):
    requests: int
    concurrency: int
    requests_per_s: float
    tokens_per_s: float
    ttft: Latency
    tpot: Latency
    both_attained: float


class Report(Struct, frozen=True):
    model: str
    refine: float
    rates: list[Cell]
    serving: Serving | None


class Timed(NamedTuple):
    ttft_s: float
    tpot_s: float
    tokens: int
    mean_refined: float


def measure(endpoint: str | None, api_key: str | None, text: str, workload: Workload) -> Report:
    async def run() -> Report:
        async with AsyncClient(endpoint, api_key=api_key) as client:
            server = await client.status()
            if server.running or server.waiting:
                log.warning("The server is busy with other requests, which will skew every figure.")
            tokens = [
                t
                for start in range(0, len(text), 1 << 14)
                for t in await client.tokenize(prompt=text[start:][: 1 << 14])
            ]
            if len(tokens) < _MIN_TEXT_TOKENS:
                raise RapidMoEError(f"The text has {len(tokens)} tokens. Give one of some thousands.")
            return await _Bench(client, server, tokens, workload).run()

    return asyncio.run(run())


def summarize(done: list[Timed], elapsed_s: float, workload: Workload) -> Serving:
    def latency(seconds: list[float], allowed_s: float) -> Latency:
        p50, p99 = np.percentile(seconds, [50, 99])
        return Latency(float(p50), float(p99), allowed_s, sum(each <= allowed_s for each in seconds) / len(done))

    return Serving(
        requests=len(done),
        concurrency=workload.concurrency,
        requests_per_s=len(done) / elapsed_s,
        tokens_per_s=sum(each.tokens for each in done) / elapsed_s,
        ttft=latency([each.ttft_s for each in done], workload.ttft),
        tpot=latency([each.tpot_s for each in done], workload.tpot),
        both_attained=sum(each.ttft_s <= workload.ttft and each.tpot_s <= workload.tpot for each in done) / len(done),
    )


class _Bench:
    """No request reuses a prefix. Prompts and arrivals are seeded, so two runs do the same work."""

    def __init__(self, client: AsyncClient, server: ServerStatus, tokens: list[int], workload: Workload) -> None:
        self._client, self._server, self._tokens, self._workload = client, server, tokens, workload

    async def run(self) -> Report:
        server, workload, cells = self._server, self._workload, []
        await self._ask(self._prompt(1, random.Random(0)), 2)  # first uses touch fresh pages
        for length, batch in product(workload.lengths, workload.batches):
            whole = length + workload.answer_tokens
            if whole > server.context or batch * pages_for(whole) > server.kv_pages:
                log.warning("Skipping %d x %d tokens: the context holds %d in all.", batch, whole, server.context)
            else:
                log.info("Timing %d x %d tokens.", batch, length)
                cells.append(await self._cell(length, batch))
        refine = server.refine if workload.refine is None else workload.refine
        return Report(server.model, refine, cells, await self._serve() if workload.requests else None)

    async def _cell(self, length: int, batch: int) -> Cell:
        """A batch's prompts end at different times, so the server's own clock has to tell the phases apart."""
        rng, before = random.Random(length), (await self._client.status()).times
        asked = (self._ask(self._prompt(length, rng), self._workload.answer_tokens) for _ in range(batch))
        done = await asyncio.gather(*asked)
        after = (await self._client.status()).times
        prefill, decode = after["prefill"] - before["prefill"], after["decode"] - before["decode"]
        refined = sum(each.mean_refined for each in done) / batch
        return Cell(length, batch, _rate(prefill, batch * length), _rate(decode, decode.rows), refined)

    async def _serve(self) -> Serving:
        workload, rng = self._workload, random.Random(0)
        log.info("Serving %d requests, %d at a time.", workload.requests, workload.concurrency)
        places, most = asyncio.Semaphore(workload.concurrency), max(self._server.context // 2 - 1, 1)

        async def ask(arrival_s: float, prompt: list[int], answer_tokens: int) -> Timed:
            await asyncio.sleep(arrival_s)
            arrived = time.perf_counter()
            async with places:
                queued_s = time.perf_counter() - arrived if workload.interval else 0
                timed = await self._ask(prompt, answer_tokens)
            return timed._replace(ttft_s=queued_s + timed.ttft_s)

        def around(median: int) -> int:
            return min(max(round(median * rng.lognormvariate(0, 0.7)), 2), most)

        arrival_s, asked = 0.0, []
        for _ in range(workload.requests):
            asked.append(
                ask(arrival_s, self._prompt(around(_SERVING_PROMPT_TOKENS), rng), around(workload.answer_tokens))
            )
            arrival_s += rng.expovariate(1) * (workload.interval or 0)
        began = time.perf_counter()
        return summarize(await asyncio.gather(*asked), time.perf_counter() - began, workload)

    async def _ask(self, prompt: list[int], answer_tokens: int) -> Timed:
        began = time.perf_counter()
        options = {"max_tokens": answer_tokens, "refine": self._workload.refine, "ignore_eos": True, "reuse": False}
        stream = self._client.stream(tokens=prompt, seed=sum(prompt), **options)
        arrivals = [time.perf_counter() async for delta in stream if delta.tokens]
        assert stream.completion
        usage = stream.completion.usage
        tpot_s = (arrivals[-1] - arrivals[0]) / max(usage.completion_tokens - 1, 1)
        return Timed(arrivals[0] - began, tpot_s, usage.completion_tokens, usage.mean_refined)

    def _prompt(self, length: int, rng: random.Random) -> list[int]:
        start = rng.randrange(len(self._tokens))
        return [self._tokens[(start + place) % len(self._tokens)] for place in range(length)]


def _rate(times: Times, tokens: int) -> Rate:
    parts = {part: 1000 * seconds / max(tokens, 1) for part, seconds in times.parts_s.items()}
    return Rate(tokens / times.total_s if times.total_s else 0, parts)
