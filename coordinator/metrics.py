"""Exports the server's metrics in Prometheus's format."""

import time
from collections.abc import Callable, Iterator

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rapidmoe.protocols.replies import Usage
from rapidmoe.protocols.status import ServerStatus

_BUCKETS_S = [digit * 10.0**power for power in range(-2, 3) for digit in (1, 2, 5)]
# Each gauge is the field of `ServerStatus` with the same name.
_GAUGES = {
    "ready": "1 if new requests are taken",
    "running": "Requests that hold KV pages",
    "waiting": "Requests in the queue",
    "kv_pages": "KV pages in all",
    "free_kv_pages": "KV pages that no request holds",
    "reusable_kv_pages": "KV pages that hold a prefix",
    "state_slots": "Slots of recurrent state in all",
    "free_state_slots": "Slots of recurrent state that no request holds",
    "state_snapshots": "Slots that hold a snapshot of recurrent state",
}
# Each of these is the field of `TierStatus` with the same name, after `prefix_`.
_TIER_GAUGES = {
    "host_frames": "Pages and snapshots that host memory has room for",
    "host_entries": "Pages and snapshots in host memory",
    "disk_entries": "Pages and snapshots in the prefix store",
    "unwritten_entries": "Pages and snapshots on their way to the prefix store",
}
_TIER_COUNTERS = {
    "restored_tokens": "Tokens brought back from host memory or the prefix store",
    "disk_reads": "Entries read from the prefix store",
    "disk_writes": "Entries written to the prefix store",
    "failed_reads": "Entries of the prefix store that were damaged, unreadable or gone",
    "failed_writes": "Entries that could not be written to the prefix store",
}
_STEP_PARTS = ("total", "layers", "refining", "head", "sampling")


class TokenTimer:
    """Times one request: from its arrival to its first token, and from each token to the next."""

    def __init__(self, *, ttft: Histogram, tpot: Histogram) -> None:
        self._next_histogram = ttft
        self._tpot = tpot
        self._since_s = time.perf_counter()

    def observe_token(self) -> None:
        """Records the wait for a token that has just come: as TTFT for the first token, and as TPOT for the others."""
        now_s = time.perf_counter()
        self._next_histogram.observe(now_s - self._since_s)
        self._next_histogram = self._tpot
        self._since_s = now_s


class Metrics(Collector):
    """Counts requests as they end, and reads all else from the server's status when it is scraped."""

    def __init__(self, status: Callable[[], ServerStatus]) -> None:
        registry = CollectorRegistry()
        self._status = status
        self._registry = registry
        self._requests = Counter("rapidmoe_requests", "By how they ended", ["outcome"], registry=registry)
        self._tokens = Counter("rapidmoe_tokens", "Of answered requests", ["kind"], registry=registry)
        self._ttft = Histogram("rapidmoe_ttft_seconds", "To the first token", registry=registry, buckets=_BUCKETS_S)
        self._tpot = Histogram("rapidmoe_tpot_seconds", "Between two tokens", registry=registry, buckets=_BUCKETS_S)
        registry.register(self)

    def count(self, outcome: str, usage: Usage | None = None) -> None:
        """Counts a request that has ended. Its outcome is a finish reason or an error's code."""
        self._requests.labels(outcome).inc()
        if usage:
            self._tokens.labels("prompt").inc(usage.prompt_tokens)
            self._tokens.labels("cached").inc(usage.cached_tokens)
            self._tokens.labels("completion").inc(usage.completion_tokens)
            self._tokens.labels("draft").inc(usage.draft_tokens)
            self._tokens.labels("accepted").inc(usage.accepted_tokens)

    def start_token_timer(self) -> TokenTimer:
        return TokenTimer(ttft=self._ttft, tpot=self._tpot)

    def page(self) -> bytes:
        """Returns the body of `/metrics`."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that come from the server's status. The registry calls this at every scrape."""
        status = self._status()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"rapidmoe_{name}", meaning, getattr(status, name))
        yield CounterMetricFamily("rapidmoe_preemptions", "Requests sent back to the queue", status.preemptions)
        for name, meaning in _TIER_GAUGES.items():
            yield GaugeMetricFamily(f"rapidmoe_prefix_{name}", meaning, getattr(status.tiers, name))
        for name, meaning in _TIER_COUNTERS.items():
            yield CounterMetricFamily(f"rapidmoe_prefix_{name}", meaning, getattr(status.tiers, name))

        experts = CounterMetricFamily("rapidmoe_experts", "Experts that rows were routed to", labels=["kind"])
        for kind, count in asdict(status.experts).items():
            experts.add_metric([kind], count)
        yield experts

        steps = CounterMetricFamily("rapidmoe_steps", "Steps done", labels=["phase"])
        seconds = CounterMetricFamily("rapidmoe_step_seconds", "Where their time went", labels=["phase", "part"])
        for phase, times in status.times.items():
            steps.add_metric([phase], times.steps)
            for part in _STEP_PARTS:
                seconds.add_metric([phase, part], getattr(times, f"{part}_s"))
        yield steps
        yield seconds
