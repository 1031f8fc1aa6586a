"""Counters, which follow the server's events, and the route that serves them."""

from collections.abc import Iterator, Mapping

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.metrics.gauges import Gauges
from moorage.sdk import Caller, ContextResized, Host, ModelLoaded, ModelUnloaded, Observation, RequestEnded
from moorage.sdk.web import caller_of

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class _VisibleTo(Collector):
    """The samples whose labels name no key or model that is hidden from the caller."""

    def __init__(self, caller: Caller, metrics: Collector) -> None:
        self._caller, self._metrics = caller, metrics

    def collect(self) -> Iterator[Metric]:
        for metric in self._metrics.collect():
            metric.samples = [sample for sample in metric.samples if self._may_see(sample.labels)]
            yield metric

    def _may_see(self, labels: Mapping[str, str]) -> bool:
        caller, model = self._caller, labels.get("model")
        return caller.may_see_key(labels.get("key", caller.key)) and (not model or caller.may_use(model))


class Exporter:
    def __init__(self, host: Host) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(Gauges(host))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"moorage_{name}", meaning, ("model", *labels), registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"moorage_{name}_seconds", meaning, ("model",), buckets=_SECONDS, registry=registry
            )

        self._requests = counter("requests", "Requests that have ended.", "kind", "key", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens in prompts, cached or not.", "key")
        self._cached = counter("cached_tokens", "Prompt tokens that the prefix cache supplied.", "key")
        self._generated = counter("generated_tokens", "Tokens in replies.", "key")
        self._loads = counter("loads", "Models loaded.", "cause")
        self._resizes = counter("resizes", "Contexts rebuilt beside their weights.", "cause")
        self._unloads = counter("unloads", "Models unloaded.", "cause")
        self._first_token = histogram("first_token", "From a request's arrival to its first token.")
        self._load_time = histogram("load", "From planning a model to reading its placement back.")

    async def scrape(self, request: Request) -> Response:
        visible = _VisibleTo(caller_of(request), self._registry)
        return Response(generate_latest(visible), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def record(self, event: Observation) -> None:
        match event:
            case RequestEnded(model=model, key=key, usage=usage):
                self._requests.labels(model, event.kind, key, event.outcome).inc()
                self._prompt.labels(model, key).inc(usage.prompt_tokens)
                self._cached.labels(model, key).inc(usage.cached_tokens)
                self._generated.labels(model, key).inc(usage.completion_tokens)
                if event.first_token_seconds is not None:
                    self._first_token.labels(model).observe(event.first_token_seconds)
            case ModelLoaded():
                self._loads.labels(event.model, event.cause).inc()
                if event.cause != "shared":
                    self._load_time.labels(event.model).observe(event.seconds)
            case ContextResized():
                self._resizes.labels(event.model, event.cause).inc()
            case ModelUnloaded():
                self._unloads.labels(event.model, event.cause).inc()
