"""Metrics and traces."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runbreaker.edge.telemetry.spans import Spans


def spans_if_asked_for() -> "Spans | None":
    """OpenTelemetry's standard variables turn them on. Its SDK takes time and memory that nobody else should pay."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    named = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not named or "otlp" not in exporters.lower():
        return None
    from runbreaker.edge.telemetry.spans import Spans

    return Spans()
