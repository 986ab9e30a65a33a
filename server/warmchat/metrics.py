"""One app's Prometheus metrics. They are counted and scraped on the event loop, and no label names a client."""

import collections

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

FIRST_TOKEN_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
INTER_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)
REASONS = ("stop", "length", "cancelled", "tool_calls", "error")


class ModelMetrics:
    """One chat model's metrics, which outlive its unloading. A scrape adds the label `model` to them."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.first_token = self._histogram("first_token", "Time to a reply's first token.", FIRST_TOKEN_BUCKETS)
        self.inter_token = self._histogram("inter_token", "Time between a reply's tokens.", INTER_TOKEN_BUCKETS)
        self.reused = self._counter("reused_tokens", "Prompt tokens whose KV was reused from the cache.")
        self.computed = self._counter("computed_tokens", "Prompt tokens that were prefilled while a turn waited.")
        self.generated = self._counter("generated_tokens", "Tokens generated for replies.")
        self.proposed = self._counter("proposed_tokens", "Draft tokens that were verified.")
        self.accepted = self._counter("accepted_tokens", "Draft tokens that were accepted.")
        self.turns = self._counter("turns", "Replies that have ended.", "reason")
        self.takeovers = self._counter("takeovers", "Replies resumed after their server stopped or lost its lease.")
        for reason in REASONS:  # start each series at 0, or `rate()` would miss its first increment
            self.turns.labels(reason)
        # By tier, from the model's earlier loads. A loaded model's cache counts its own.
        self.earlier_cache_hits: collections.Counter[str] = collections.Counter()
        self.earlier_state_hits: collections.Counter[str] = collections.Counter()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"warmchat_{name}", description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"warmchat_{name}_seconds", description, buckets=buckets, registry=self.registry)


class Metrics:
    def __init__(self, default_model: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.errors = self._counter("errors", "Errors sent to clients.", "api", "code")
        self.closes = self._counter("socket_closes", "Session sockets that the server closed.", "code")
        self.embedded = self._counter("embedded_tokens", "Tokens that /v1/embeddings has read.", "model")
        self.models = {default_model: ModelMetrics()}

    def of(self, model: str) -> ModelMetrics:
        """Only for a model that has loaded somewhere, or clients could make any number of series."""
        if model not in self.models:
            self.models[model] = ModelMetrics()
        return self.models[model]

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"warmchat_{name}", description, labels, registry=self.registry)
