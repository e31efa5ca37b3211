"""Whether traces are sent. OpenTelemetry's SDK is slow to import, so it is left alone until an endpoint is set."""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from opserve._runtime.errors import StartupError

if TYPE_CHECKING:
    from opserve._runtime.tracer import Tracer

_log = logging.getLogger("opserve")


def _exporter_setting(name: str, default: str = "") -> str:
    names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, (os.environ.get(each, "").strip() for each in names)), default)


def open_tracer(without_keys: Callable[[str], str]) -> "Tracer | None":
    exporters = [each.strip() for each in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")]
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if is_disabled or "otlp" not in exporters or not _exporter_setting("ENDPOINT"):
        return None
    try:
        from opserve._runtime.tracer import EXPORTERS, Tracer
    except ImportError:  # A platform may set these variables for every program, so this does not stop the start.
        _log.warning("an OpenTelemetry endpoint is set, but no trace is sent without opserve's extra [otel]")
        return None
    protocol = _exporter_setting("PROTOCOL", "http/protobuf")
    if protocol not in EXPORTERS:
        raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(EXPORTERS)}, not {protocol!r}")
    return Tracer(protocol, without_keys)
