"""Renders `GET /metrics`: the counters, and gauges that are read at scrape time."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmchat.api.backend import Backend
from warmchat.cache.types import TierUse
from warmchat.engine.core import Load
from warmchat.metrics import ModelMetrics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Scrape(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        backend, models = self._backend, self._backend.models
        yield from _collected(backend.metrics.registry)
        yield GaugeMetricFamily("warmchat_model_loaded", "1 once the first model has loaded.", int(backend.loaded))
        yield GaugeMetricFamily("warmchat_sockets", "Open WebSockets.", backend.services.quota.open_sockets)
        if budget := models.budget.known_total:
            yield GaugeMetricFamily("warmchat_memory_budget_bytes", "Memory for all loaded models.", budget)
            memory = GaugeMetricFamily("warmchat_memory_bytes", "A model's part of that.", labels=["model"])
            for resident in models.budget.residents:
                if resident.service:
                    memory.add_metric([resident.name], resident.memory)
            yield memory

        loads = {generator.model.name: generator.engine.load for generator in models.generators}
        by_model = {name: _of_model(each, loads.get(name, Load())) for name, each in backend.metrics.models.items()}
        for families in zip(*by_model.values(), strict=True):
            yield _with_model_label(dict(zip(by_model, families, strict=True)))


def _collected(registry: Collector) -> Iterator[Metric]:
    for metric in registry.collect():
        # This text format has no field for a counter's creation time, which would become a series of its own.
        metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
        yield metric


def _of_model(metrics: ModelMetrics, load: Load) -> list[Metric]:
    queue = GaugeMetricFamily("warmchat_queue", "Replies in the engine.", labels=["state"])
    queue.add_metric(["running"], load.running)
    queue.add_metric(["waiting"], load.waiting)
    pages = _by_tier(
        load.tiers,
        metrics.earlier_cache_hits,
        GaugeMetricFamily("warmchat_cache_pages", "Pages that hold KV.", labels=["tier"]),
        GaugeMetricFamily("warmchat_cache_capacity_pages", "Pages that fit.", labels=["tier"]),
        CounterMetricFamily("warmchat_cache_hits", "Pages that turns reused, by their source.", labels=["tier"]),
    )
    saved_states = _by_tier(
        load.state_tiers,
        metrics.earlier_state_hits,
        GaugeMetricFamily("warmchat_checkpoint_bytes", "Recurrent states that are kept.", labels=["tier"]),
        GaugeMetricFamily("warmchat_checkpoint_budget_bytes", "Recurrent states that fit.", labels=["tier"]),
        CounterMetricFamily("warmchat_checkpoint_hits", "Saved states that turns resumed from.", labels=["tier"]),
    )
    return [*_collected(metrics.registry), queue, *pages, *saved_states]


def _by_tier(
    tiers: tuple[TierUse, ...],
    earlier_hits: Counter[str],
    used: GaugeMetricFamily,
    capacity: GaugeMetricFamily,
    hits: CounterMetricFamily,
) -> tuple[Metric, ...]:
    all_hits = earlier_hits.copy()
    for use in tiers:
        used.add_metric([use.tier], use.pages)
        capacity.add_metric([use.tier], use.capacity)
        all_hits[use.tier] += use.hits
    for tier, count in all_hits.items():
        hits.add_metric([tier], count)
    return used, capacity, hits


def _with_model_label(families: Mapping[str, Metric]) -> Metric:
    first = next(iter(families.values()))
    labelled = Metric(first.name, first.documentation, first.type)
    for model, family in families.items():
        for sample in family.samples:
            labelled.add_sample(sample.name, {"model": model, **sample.labels}, sample.value)
    return labelled
