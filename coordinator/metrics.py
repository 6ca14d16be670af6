"""What Prometheus is told (docs/serving.md)."""

from collections.abc import Callable, Iterator

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rapidmoe.protocols.api import ServerStatus, Usage

_SECONDS = [step * 10.0**power for power in range(-2, 3) for step in (1, 2, 5)]
_GAUGES = {
    "ready": "1 if new requests are taken",
    "running": "Requests that hold KV pages",
    "waiting": "Requests in the queue",
    "kv_pages": "KV pages in all",
    "free_kv_pages": "KV pages that no request holds",
    "reusable_kv_pages": "KV pages that hold a prefix",
}


class Metrics(Collector):
    def __init__(self, status: Callable[[], ServerStatus]) -> None:
        self._status = status
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("rapidmoe_requests", "By how they ended", ["outcome"], registry=registry)
        self._tokens = Counter("rapidmoe_tokens", "Of answered requests", ["kind"], registry=registry)
        self.ttft = Histogram("rapidmoe_ttft_seconds", "To the first token", registry=registry, buckets=_SECONDS)
        self.tpot = Histogram("rapidmoe_tpot_seconds", "Between two tokens", registry=registry, buckets=_SECONDS)
        registry.register(self)

    def count(self, outcome: str, usage: Usage | None = None) -> None:
        self._requests.labels(outcome).inc()
        for kind in ("prompt", "cached", "completion") if usage else ():
            self._tokens.labels(kind).inc(getattr(usage, f"{kind}_tokens"))

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"rapidmoe_{name}", meaning, getattr(status, name))
        yield CounterMetricFamily("rapidmoe_preemptions", "Requests sent back to the queue", status.preemptions)
        experts = CounterMetricFamily("rapidmoe_experts", "Routed experts of answered requests", labels=["kind"])
        for kind, count in asdict(status.experts).items():
            experts.add_metric([kind], count)
        steps = CounterMetricFamily("rapidmoe_steps", "Steps done", labels=["phase"])
        seconds = CounterMetricFamily("rapidmoe_step_seconds", "Where their time went", labels=["phase", "part"])
        for phase, times in status.times.items():
            steps.add_metric([phase], times.steps)
            for part in ("total", "layers", "refining", "head", "sampling"):
                seconds.add_metric([phase, part], getattr(times, f"{part}_s"))
        yield from (experts, steps, seconds)
