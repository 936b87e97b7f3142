"""Prometheus metrics. Where the meaning is the same, the name is vLLM's."""

from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill.engine.worker import Worker
from tokenmill.exports.jobs import STATUSES, Jobs
from tokenmill.serving.service import Service

_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily
_Row = tuple[type[GaugeMetricFamily] | type[CounterMetricFamily], str, str, Callable[[Worker], float]]

_PER_MODEL: list[_Row] = [
    (_Gauge, "num_requests_running", "Sequences that run.", lambda w: len(w.scheduler.running)),
    (_Gauge, "num_requests_waiting", "Sequences queued or preempted.", lambda w: len(w.scheduler.waiting)),
    (_Gauge, "kv_cache_usage_perc", "Cache budget in use, 0 to 1.", lambda w: w.cache_usage),
    (_Counter, "prompt_tokens", "Prompt tokens.", lambda w: w.totals.prompt_tokens),
    (_Counter, "generation_tokens", "Tokens generated.", lambda w: w.totals.generation_tokens),
    (_Counter, "num_preemptions", "Preemptions, for memory or fairness.", lambda w: w.scheduler.preemptions),
    (_Counter, "prefix_cache_queries", "Prompt tokens looked up.", lambda w: w.totals.prompt_tokens),
    (_Counter, "prefix_cache_hits", "Prompt tokens found cached.", lambda w: w.totals.cached_tokens),
    (_Counter, "spec_decode_num_draft_tokens", "Tokens drafted.", lambda w: w.totals.draft_tokens),
    (_Counter, "spec_decode_num_accepted_tokens", "Drafts accepted.", lambda w: w.totals.accepted_tokens),
    (_Counter, "model_steps", "Runs of the model.", lambda w: w.totals.steps),
    (_Counter, "model_seconds", "Time in runs of the model.", lambda w: w.totals.model_seconds),
]
_ENDINGS = ("stop", "length", "abort", "timeout", "error")
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics(Collector):
    """Counters are read from the engine at each scrape. The streams report durations."""

    def __init__(self, service: Service, jobs: Jobs) -> None:
        self._service, self._jobs, self._version = service, jobs, version("tokenmill")
        self.statuses = Counter({200: 0, 429: 0, 500: 0})  # From zero, or rate() would miss the first.
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._first = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._next = self._histogram("inter_token_latency_seconds", "From one output to the next.")
        self._queue = self._histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._whole = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")

    def first_token(self, model: str, seconds: float) -> None:
        self._first.labels(model).observe(seconds)

    def next_token(self, model: str, seconds: float) -> None:
        self._next.labels(model).observe(seconds)

    def finished(self, model: str, seconds: float, queue_seconds: float) -> None:
        self._whole.labels(model).observe(seconds)
        self._queue.labels(model).observe(queue_seconds)

    def collect(self) -> Iterator[Metric]:
        models = self._service.models
        for kind, name, meaning, read in _PER_MODEL:
            family = kind(f"tokenmill:{name}", meaning, labels=["model_name"])
            for model in models:
                family.add_metric([model.name], read(model.worker))
            yield family

        endings = _Counter(
            "tokenmill:request_success", "Sequences that ended.", labels=["model_name", "finished_reason"]
        )
        labels = ["model_name", "version", "commit", "precision", "provider"]
        info = _Gauge("tokenmill:model_info", "What is served.", labels=labels)
        for model in models:
            for reason in _ENDINGS:
                endings.add_metric([model.name, reason], model.worker.totals.endings[reason])
            spec, provider = model.spec, self._service.loader.provider
            info.add_metric([model.name, self._version, spec.commit or "", spec.precision, provider], 1)
        yield from (endings, info)

        jobs = _Gauge("tokenmill:export_jobs", "Export jobs on record.", labels=["status"])
        counts = Counter(job.status for job in self._jobs.all())
        for status in STATUSES:
            jobs.add_metric([status], counts[status])
        yield jobs

        requests = _Counter("tokenmill:http_requests", "Requests other than probes.", labels=["status"])
        for code, count in self.statuses.items():
            requests.add_metric([str(code)], count)
        yield requests

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"tokenmill:{name}", meaning, ["model_name"], buckets=_BUCKETS, registry=self.registry
        )
