"""Turns a request's record into OpenTelemetry's spans."""

import time
from collections.abc import Callable, Mapping
from importlib.metadata import version

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from opserve._runtime.record import PHASES, RequestRecord

EXPORTERS: Mapping[str, Callable[[], SpanExporter]] = {
    "http/protobuf": over_http.OTLPSpanExporter,
    "grpc": over_grpc.OTLPSpanExporter,
}
_W3C = TraceContextTextMapPropagator()


class Tracer:
    """It has a provider of its own, and so leaves that of an app around it as it is."""

    def __init__(self, protocol: str, without_keys: Callable[[str], str]) -> None:
        own = Resource.create({"service.name": "opserve", "service.version": version("opserve")})
        self._provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(EXPORTERS[protocol]()))
        self._tracer = self._provider.get_tracer("opserve")
        self._without_keys = without_keys

    def start(self, record: RequestRecord, headers: Mapping[str, str], is_nested: bool) -> Span:
        """Start a request's span. Its parent is the span of an app around this one, or else the caller's."""
        parent = None
        if is_nested:
            parent = _W3C.extract(headers)
        elif not trace.get_current_span().get_span_context().is_valid:
            parent = propagate.extract(headers)
        span = self._tracer.start_span("request", parent, SpanKind.SERVER, start_time=_on_wall_clock(record.started))
        carried: dict[str, str] = {}
        _W3C.inject(carried, trace.set_span_in_context(span))
        record.trace_headers = carried
        return span

    def finish(self, span: Span, record: RequestRecord) -> None:
        """End a request's span, and add one for each of its parts. No span has a path or an error's message."""
        if not span.is_recording():
            return
        span.update_name("forward" if record.is_forwarded else f"{record.kind} {record.name}".strip())
        if record.method == "GRPC":
            span.set_attributes({"rpc.system": "grpc", "rpc.method": record.path.rpartition("/")[2]})
        else:
            span.set_attributes({"http.request.method": record.method, "http.response.status_code": record.status})
        span.set_attribute("opserve.request_id", self._without_keys(record.id))
        span.set_attributes({f"opserve.{phase}_seconds": record.seconds[at] for at, phase in enumerate(PHASES)})
        if record.version:
            span.set_attribute("opserve.model_version", record.version)
        if record.code:
            span.set_attribute("error.type", record.code)
        if record.status >= 500:
            span.set_status(StatusCode.ERROR)
        within = trace.set_span_in_context(span)
        for part in record.parts:
            self._tracer.start_span(
                f"{part.kind} {self._without_keys(part.name)}",
                within,
                SpanKind.CLIENT if part.kind == "shard" else SpanKind.INTERNAL,
                {"opserve.wait_seconds": part.waited},
                start_time=_on_wall_clock(part.started),
            ).end(_on_wall_clock(part.ended))
        span.end()

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()


def _on_wall_clock(monotonic: float) -> int:
    return time.time_ns() - round(1e9 * (time.monotonic() - monotonic))
