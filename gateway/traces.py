"""An OpenTelemetry span for each request, made from its line in the request log."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from torchberry.api.errors import ErrorCode

ENDPOINT_VARIABLES = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
OPERATIONS = {"completion": "text_completion"}
# The caller is left out, since a token's subject may be a name or an address.
ATTRIBUTES = {
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "finish_reasons": "gen_ai.response.finish_reasons",
    **{name: f"torchberry.{name}" for name in ("version", "backend", "outcome", "resumptions")},
}

_traceparent: ContextVar[str | None] = ContextVar("traceparent", default=None)
_tracer: trace.Tracer | None = None


def follow(fields: Mapping[str, Any]) -> None:
    """Makes this task's requests part of the trace that these headers or extensions name.

    `tracestate` and `baggage` are free text, and so are not passed on.
    """
    if isinstance(value := fields.get("traceparent"), str):
        _traceparent.set(value)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """By OTLP over HTTP, if OpenTelemetry's own variables name a collector."""
    global _tracer
    if not any(map(os.getenv, ENDPOINT_VARIABLES)):
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.getenv("OTEL_SERVICE_NAME") or "torchberry"
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("torchberry")
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


def note(line: Mapping[str, Any]) -> None:
    """Of a request that has just ended."""
    if not _tracer:
        return
    carrier = {"traceparent": _traceparent.get() or ""}
    ended = time.time_ns()
    began = ended - round(line["seconds"] * 1e9)
    operation = OPERATIONS.get(line["kind"], line["kind"])
    span = _tracer.start_span(
        f"{operation} {line.get('model', '')}".strip(),
        TraceContextTextMapPropagator().extract(carrier, Context()),
        trace.SpanKind.SERVER,
        {"gen_ai.operation.name": operation}
        | {name: line[field] for field, name in ATTRIBUTES.items() if field in line},
        start_time=began,
    )
    if "first_token_seconds" in line:
        span.add_event("first_token", timestamp=began + round(line["first_token_seconds"] * 1e9))
    if line["outcome"] in ErrorCode.__members__:
        span.set_attribute("error.type", line["outcome"])
        span.set_status(trace.StatusCode.ERROR)
    span.end(ended)
