"""Prometheus metrics, read from the engine's counters at each scrape. Names follow vLLM's."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill.engine.worker import Worker
from tokenmill.serving.service import Service

_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]
_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily

_PER_MODEL: list[tuple[_Family, str, str, Callable[[Worker], int]]] = [
    (_Gauge, "num_requests_running", "Requests that hold a cache row.", lambda w: len(w.scheduler.running)),
    (_Gauge, "num_requests_waiting", "Requests queued or paused.", lambda w: len(w.scheduler.waiting)),
    (_Counter, "prompt_tokens", "Prompt tokens.", lambda w: w.totals.prompt_tokens),
    (_Counter, "generation_tokens", "Tokens generated.", lambda w: w.totals.generation_tokens),
    (_Counter, "num_preemptions", "Pauses for lack of cache memory.", lambda w: w.scheduler.pauses),
]


class ServiceCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        models, budget = self._service.models, self._service.budget
        for kind, name, meaning, read in _PER_MODEL:
            family = kind(f"tokenmill:{name}", meaning, labels=["model_name"])
            for model in models:
                family.add_metric([model.names[0]], read(model.worker))
            yield family

        endings = _Counter(
            "tokenmill:request_success", "Requests ended.", labels=["model_name", "finished_reason"]
        )
        for model in models:
            for reason in ("stop", "length", "abort", "error"):
                endings.add_metric([model.names[0], reason], model.worker.totals.endings[reason])
        yield endings
        yield _Gauge(
            "tokenmill:kv_cache_usage_perc", "Cache budget in use, 0 to 1.", budget.used / budget.capacity
        )
