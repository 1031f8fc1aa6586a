"""Counters, which follow the server's events, and the route that serves them."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Histogram, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.metrics.gauges import Gauges
from moorage.sdk import ContextResized, Host, ModelLoaded, ModelUnloaded, Observation, RequestEnded

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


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

    async def scrape(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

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
                self._load_time.labels(event.model).observe(event.seconds)
            case ContextResized():
                self._resizes.labels(event.model, event.cause).inc()
            case ModelUnloaded():
                self._unloads.labels(event.model, event.cause).inc()
