"""Exports each model call as an OpenTelemetry GenAI span. The edge imports this only when it is asked for spans.

A span is made once its call has ended, and joins a bounded queue that another thread sends. A collector that is slow
or away loses spans, and delays no call.
"""

import asyncio
import logging
import os
import threading
from importlib.metadata import version
from typing import Final, Protocol

from aiohttp import web
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from runbreaker.metering.providers.provider import Route
from runbreaker.schemas.commands import Bill, RunTerms
from runbreaker.schemas.directory import KeyEntry
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.money import DOLLAR

LAST_EXPORT_SECONDS: Final = 3.0
_PROVIDERS: Final = {
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
}
# By a word in the path; the first that is there.
_OPERATIONS: Final = {
    "embeddings": "embeddings",
    "embedcontent": "embeddings",
    "generatecontent": "generate_content",
    "/images/": "generate_content",
    "/audio/": "generate_content",
    "/chat/": "chat",
    "/completions": "text_completion",
}

logger = logging.getLogger(__name__)


class Caller(Protocol):
    key: KeyEntry
    run: RunTerms
    tags: dict[str, str]
    agent_id: str


class Spans:
    def __init__(self) -> None:
        try:
            resource = Resource.create({SERVICE_NAME: "runbreaker"}).merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        except (ValueError, OSError) as error:
            raise SetupError(f"The OTEL_* variables cannot be used: {error}") from None
        self._tracer = self._provider.get_tracer("runbreaker", version("runbreaker"))
        self._extract = TraceContextTextMapPropagator().extract

    def record(
        self,
        request: web.BaseRequest,
        route: Route,
        began: int,
        response: web.StreamResponse,
        caller: Caller | None,
        model: str,
        bill: Bill | None,
    ) -> None:
        """`began` is in nanoseconds since 1970. A call that was refused early has no model, or not even a caller."""
        try:
            attributes = _attributes(route, response, caller, model, bill)
            span = self._tracer.start_span(
                f"{attributes['gen_ai.operation.name']} {model}".rstrip(),
                self._extract(request.headers, Context()),
                SpanKind.CLIENT,
                attributes,
                start_time=began,
            )
            if "error.type" in attributes:
                span.set_status(StatusCode.ERROR, str(attributes["error.type"]))
            span.end()
        except Exception:
            logger.exception("A call's span could not be made")

    async def stop(self) -> None:
        """The exporter may go on retrying, in a thread that does not keep the process."""
        sender = threading.Thread(target=self._provider.shutdown, name="last-spans", daemon=True)
        sender.start()
        await asyncio.to_thread(sender.join, LAST_EXPORT_SECONDS)


def _exporter() -> SpanExporter:
    """Every collector that takes http/json takes http/protobuf at the same address."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    if protocol.strip().lower() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _attributes(
    route: Route, response: web.StreamResponse, caller: Caller | None, model: str, bill: Bill | None
) -> dict[str, str | int | float]:
    path, refusal = route.path.lower(), response.headers.get("x-runbreaker-refusal")
    found: dict[str, str | int | float | None] = {
        "gen_ai.operation.name": next((name for word, name in _OPERATIONS.items() if word in path), "chat"),
        "gen_ai.provider.name": _PROVIDERS.get(route.provider.name, route.provider.name),
        "gen_ai.request.model": model,
        "http.response.status_code": response.status,
        "error.type": refusal,
        "runbreaker.refusal": refusal,
        "runbreaker.upstream": route.upstream,
        "runbreaker.call_id": response.headers.get("x-runbreaker-call-id"),
        "runbreaker.cost_usd": 0.0 if refusal else None,
    }
    if caller is not None:
        found |= {f"runbreaker.tag.{name}": value for name, value in (caller.tags | caller.key.tags).items()}
        found |= {
            "gen_ai.agent.id": caller.agent_id,
            "runbreaker.org_id": caller.key.org_id,
            "runbreaker.key_id": caller.key.id,
            "runbreaker.run_id": caller.run.id,
        }
    if bill is not None:
        found |= {
            "gen_ai.response.model": bill.model,
            "gen_ai.usage.input_tokens": bill.input_tokens,
            "gen_ai.usage.output_tokens": bill.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": bill.cache_read_tokens,
            "gen_ai.usage.cache_write.input_tokens": bill.cache_write_tokens,
            "error.type": refusal or bill.code,
            "runbreaker.cost_usd": bill.cost / DOLLAR,
            "runbreaker.estimated": bill.estimated,
        }
    return {name: value for name, value in found.items() if value not in (None, "")}
