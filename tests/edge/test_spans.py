"""OpenTelemetry spans, read by the protocol's own decoder at a collector on loopback."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as over_grpc

from tests.support.gateway import until
from tests.support.standins.provider import PATHS, PROMPT, call_c

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-runbreaker-tags": "team=search"}


class Collector(over_grpc.TraceServiceServicer):
    def __init__(self):
        self.requests, self.headers = [], {}
        self.open = asyncio.Event()
        self.open.set()

    def Export(self, request, context):
        self.requests.append(request)
        self.headers = dict(context.invocation_metadata())
        return service.ExportTraceServiceResponse()

    async def handle(self, request):
        assert request.path == "/v1/traces"
        self.requests.append(service.ExportTraceServiceRequest.FromString(await request.read()))
        self.headers = request.headers
        await self.open.wait()
        return web.Response()

    @property
    def spans(self):
        scopes = [scope for request in self.requests for each in request.resource_spans for scope in each.scope_spans]
        return [span for scope in scopes for span in scope.spans]


def attributes(of):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in of.attributes}


@pytest.fixture
async def collector(request, gateway, monkeypatch):
    collector, protocol = Collector(), getattr(request, "param", "http/protobuf")
    server = grpc.server(ThreadPoolExecutor(1))
    over_grpc.add_TraceServiceServicer_to_server(collector, server)
    grpc_port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    async with RawTestServer(collector.handle) as http:
        port = grpc_port if protocol == "grpc" else http.port
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=ops")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        await gateway.start()
        yield collector
        collector.open.set()
        await gateway.stop()
        await until(lambda: "last-spans" not in [thread.name for thread in threading.enumerate()])
    server.stop(0)


@pytest.mark.parametrize("collector", ["http/protobuf", "grpc"], indirect=True)
async def test_each_call_is_a_genai_span_under_the_callers_trace(gateway, collector):
    served = await gateway.call(body=call_c(stream=True), budget="0.01", headers=TRACED, delay=0.05)
    await gateway.call(PATHS["gemini"], call_c("gemini"), headers=TRACED)
    await gateway.call(run=None, status=429)
    await gateway.call(headers={"authorization": None})
    await gateway.get("/v1/models")
    await gateway.stop()
    call, refused, failed, unknown = collector.spans

    assert (call.name, call.trace_id.hex(), call.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert (call.kind, call.status.code) == (call.SPAN_KIND_CLIENT, 0)
    assert call.end_time_unix_nano - call.start_time_unix_nano >= 40e6
    assert attributes(call) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.response.model": "m",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 500,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.cache_write.input_tokens": 0,
        "http.response.status_code": 200,
        "runbreaker.call_id": served.headers["x-runbreaker-call-id"],
        "runbreaker.cost_usd": 0.0105,
        "runbreaker.estimated": False,
        "runbreaker.org_id": "acme",
        "runbreaker.key_id": "key",
        "runbreaker.run_id": "r",
        "runbreaker.tag.team": "search",
    }
    said = attributes(refused)
    assert (refused.name, refused.status.code, said["gen_ai.provider.name"]) == ("generate_content m", 2, "gcp.gemini")
    assert (said["runbreaker.refusal"], said["runbreaker.cost_usd"]) == ("budget_exceeded", 0)
    assert (failed.parent_span_id, attributes(failed)["error.type"]) == (b"", "provider_429")
    assert attributes(unknown)["runbreaker.refusal"] == "invalid_api_key"
    assert attributes(collector.requests[0].resource_spans[0].resource)["service.name"] == "runbreaker"
    assert collector.headers["x-team"] == "ops"
    assert not any(text in str(collector.requests) for text in (gateway.secret, PROMPT[:12]))


async def test_a_collector_that_never_answers_holds_up_no_call_and_no_stop(gateway, collector, monkeypatch):
    monkeypatch.setattr("runbreaker.edge.telemetry.spans.LAST_EXPORT_SECONDS", 0.1)
    collector.open.clear()
    await gateway.call()
    await until(lambda: collector.spans)
    assert [(await gateway.call()).status for _ in range(20)] == [200] * 20
    await gateway.stop()
    assert len(collector.spans) == 1


def test_an_edge_that_is_not_asked_for_spans_does_not_load_the_sdk():
    code = "import sys, runbreaker.edge.router as r; assert not r.spans_if_asked_for()"
    code += "; assert 'opentelemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env={}, check=True)
