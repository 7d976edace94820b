"""The server's Prometheus metrics."""

import os
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorglass.server.catalog import ModelCatalog
from tensorglass.server.limits import ServerLimits
from tensorglass.version import RELEASE

# From a small encoder's call to a long answer's.
_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
# Each field of a model's `queue` or `usage` that is exported, with its metric's family, name and meaning.
_QUEUE = (
    ("running", GaugeMetricFamily, "sequences_running", "Sequences in the batch."),
    ("waiting", GaugeMetricFamily, "sequences_waiting", "Sequences that wait for a place in the batch."),
)
_USAGE = (
    ("pages", GaugeMetricFamily, "cache_pages", "The KV cache's capacity."),
    ("pages_held", GaugeMetricFamily, "cache_pages_held", "Pages of the KV cache that requests hold."),
    ("shared_tokens", CounterMetricFamily, "cache_hit_tokens", "Tokens that were found in the prefix cache."),
    ("preemptions", CounterMetricFamily, "preemptions", "Times that a sequence had to give its pages up."),
    ("iterations", CounterMetricFamily, "iterations", "Batches that the model has run."),
)


class Metrics:
    """One application's metrics. Labels take only the server's own names, so no client can add a series."""

    def __init__(self, models: ModelCatalog, limits: ServerLimits) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        process = Info("tensorglass_process", "Tells replicas apart.", registry=registry)
        process.info({"version": RELEASE, "pid": str(os.getpid())})
        registry.register(_ModelCollector(models))
        self.queue_length = Gauge("tensorglass_queue_length", "Requests running or waiting.", registry=registry)
        Gauge("tensorglass_queue_limit", "The most requests running or waiting.", registry=registry).set(
            limits.max_queue
        )
        self.requests = Counter(
            "tensorglass_requests", "Requests that have ended.", ["route", "model", "status"], registry=registry
        )
        self.latency = Histogram(
            "tensorglass_request_seconds",
            "From a request's arrival to the end of its answer, for those that succeed.",
            ["route", "model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.time_to_first_token = Histogram(
            "tensorglass_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.prompt_tokens = Counter("tensorglass_prompt_tokens", "Tokens taken in.", ["model"], registry=registry)
        self.generated_tokens = Counter("tensorglass_generated_tokens", "Tokens made.", ["model"], registry=registry)


class _ModelCollector(Collector):
    """Reads the state of each model that has a queue or a KV cache, whenever the metrics are fetched."""

    def __init__(self, models: ModelCatalog) -> None:
        self._models = models.by_name

    def collect(self) -> Iterator[Metric]:
        for attribute, fields in ("queue", _QUEUE), ("usage", _USAGE):
            states = {name: getattr(x, attribute) for name, x in self._models.items() if hasattr(type(x), attribute)}
            for field, family, metric_name, meaning in fields:
                metric = family(f"tensorglass_{metric_name}", meaning, labels=["model"])
                for name, state in states.items():
                    metric.add_metric([name], getattr(state, field))
                yield metric
