"""Renders `GET /metrics`: the counters, and gauges that are read at scrape time."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmchat.api.backend import Backend
from warmchat.cache.interface import TierUse
from warmchat.engine.core import Load

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Scrape(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        backend = self._backend
        for metric in backend.metrics.registry.collect():
            # This text format has no field for a counter's creation time, which would become a series of its own.
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
            yield metric
        load = backend.engine.load if backend.loaded else Load()
        yield GaugeMetricFamily("warmchat_model_loaded", "1 once the model has loaded.", int(backend.loaded))
        yield GaugeMetricFamily("warmchat_sockets", "Open WebSockets.", backend.services.quota.open_sockets)
        queue = GaugeMetricFamily("warmchat_queue", "Replies in the engine.", labels=["state"])
        queue.add_metric(["running"], load.running)
        queue.add_metric(["waiting"], load.waiting)
        yield queue
        yield from _by_tier(
            load.tiers,
            GaugeMetricFamily("warmchat_cache_pages", "Pages that hold KV.", labels=["tier"]),
            GaugeMetricFamily("warmchat_cache_capacity_pages", "Pages that fit.", labels=["tier"]),
            CounterMetricFamily("warmchat_cache_hits", "Pages that turns reused, by their source.", labels=["tier"]),
        )
        yield from _by_tier(
            load.checkpoint_tiers,
            GaugeMetricFamily("warmchat_checkpoint_bytes", "Recurrent states that are kept.", labels=["tier"]),
            GaugeMetricFamily("warmchat_checkpoint_budget_bytes", "Recurrent states that fit.", labels=["tier"]),
            CounterMetricFamily("warmchat_checkpoint_hits", "Checkpoints that turns resumed from.", labels=["tier"]),
        )


def _by_tier(
    tiers: tuple[TierUse, ...], used: GaugeMetricFamily, capacity: GaugeMetricFamily, hits: CounterMetricFamily
) -> tuple[Metric, ...]:
    for use in tiers:
        used.add_metric([use.tier], use.pages)
        capacity.add_metric([use.tier], use.capacity)
        hits.add_metric([use.tier], use.hits)
    return used, capacity, hits
