"""Joins the replicas' pages of metrics into one."""

from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


class _ClusterMetrics(Collector):
    """Gives each replica's samples the label `replica`, so that a counter never jumps between their values."""

    def __init__(self, page_by_replica: Mapping[str, bytes]) -> None:
        self._page_by_replica = page_by_replica

    def collect(self) -> Iterable[Metric]:
        family_by_name: dict[str, Metric] = {}
        for replica, page in self._page_by_replica.items():
            for family in text_string_to_metric_families(page.decode()):
                joined = family_by_name.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    joined.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        replicas = GaugeMetricFamily("rapidmoe_replicas", "Replicas that answered", len(self._page_by_replica))
        return [replicas, *family_by_name.values()]


def joined_metrics(page_by_replica: Mapping[str, bytes]) -> bytes:
    """Returns the body of a cluster's `/metrics`."""
    return generate_latest(_ClusterMetrics(page_by_replica))
