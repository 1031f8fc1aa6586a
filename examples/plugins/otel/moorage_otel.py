"""A span for each request and each load, in the trace of the client that sent `traceparent`.

OpenTelemetry's own variables, such as OTEL_EXPORTER_OTLP_ENDPOINT, say where the spans go.
"""

from moorage import sdk

manifest = sdk.Manifest(requires=">=0.2")


@sdk.hookimpl
async def moorage_lifespan(serving: bool):
    if not serving:
        yield None
        return
    import asyncio

    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": "moorage"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    try:
        yield provider.get_tracer("moorage", sdk.VERSION)
    finally:
        await asyncio.to_thread(provider.shutdown)  # which sends the last spans


@sdk.hookimpl
def moorage_observe(state, event: sdk.Observation) -> None:
    if state is None or not isinstance(event, sdk.RequestEnded | sdk.ModelLoaded) or not event.started_at:
        return
    from opentelemetry import propagate, trace

    span = state.start_span(
        f"{event.kind if isinstance(event, sdk.RequestEnded) else 'load'} {event.model}",
        context=propagate.extract({"traceparent": event.traceparent}),
        kind=trace.SpanKind.SERVER,
        start_time=int(event.started_at.timestamp() * 1e9),
        attributes={"gen_ai.request.model": event.model, "moorage.request_id": event.request_id},
    )
    if isinstance(event, sdk.RequestEnded):
        span.set_attribute("gen_ai.usage.input_tokens", event.usage.prompt_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", event.usage.completion_tokens)
        if event.outcome != "ok":
            span.set_status(trace.StatusCode.ERROR, event.outcome)
    span.end()
