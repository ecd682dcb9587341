import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest
from pydantic import ValidationError

from runbreaker.edge.settings import NamedUpstream
from runbreaker.edge.upstream.upstreams import Upstream
from runbreaker.metering.providers.routes import find_route
from tests.support.standins.clouds import PROFILE, Clouds
from tests.support.standins.provider import PATHS, call_c

CLAUDE = "/v1/projects/p/locations/{}/publishers/anthropic/models/claude@1:rawPredict"
VERTEX = "/upstreams/vertex" + CLAUDE.format("global").replace("claude@1", "m")
UNNAMED = {name: value for name, value in call_c("messages").items() if name != "model"}


@pytest.mark.parametrize(
    ("fields", "path", "url"),
    [
        ({"kind": "anthropic"}, "/messages", "https://api.anthropic.com/v1/messages"),
        (
            {"kind": "anthropic", "base_url": "https://a/anthropic/v1/"},
            "/v1/messages",
            "https://a/anthropic/v1/messages",
        ),
        ({"kind": "azure", "base_url": "https://a/openai/v1"}, "/openai/responses", "https://a/openai/responses"),
        ({"kind": "azure", "base_url": "http://openai"}, "/openai/v1/responses", "http://openai/openai/v1/responses"),
        ({"kind": "vertex"}, CLAUDE.format("global"), "https://aiplatform.googleapis.com{}"),
        ({"kind": "vertex"}, CLAUDE.format("us-east5"), "https://us-east5-aiplatform.googleapis.com{}"),
        ({"kind": "vertex", "region": "eu"}, CLAUDE.format("us"), "https://aiplatform.eu.rep.googleapis.com{}"),
        (
            {"kind": "bedrock", "region": "eu-west-1"},
            "/model/arn:a/b/invoke",
            "https://bedrock-runtime.eu-west-1.amazonaws.com/model/arn%3Aa%2Fb/invoke",
        ),
        ({"kind": "vertex"}, CLAUDE.format("evil.example#"), None),
        ({"kind": "bedrock", "region": "r"}, "/model/a/../invoke", None),
        ({"kind": "gemini"}, "/v1/chat/completions", None),
        ({"base_url": "http://a/v1"}, "/v1/messages", "http://a{}"),
        ({"base_url": "http://a/v1"}, "/v1/messages/batches", None),
    ],
)
def test_where_a_path_leads(fields, path, url):
    named = NamedUpstream(**fields)
    route = find_route("POST", f"/upstreams/u{path}", kinds={"u": named.provider})
    assert (route and Upstream.of("u", named, None).url_of(route, "")) == (url and url.format(path))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kind": "aws"}, "must be one of openai, anthropic"),
        ({"kind": "azure"}, "needs a base_url"),
        ({"kind": "bedrock", "api_key": "k"}, "needs a region"),
        ({"kind": "anthropic", "region": "us"}, "has no region"),
        ({"kind": "vertex", "project": "acme"}, "has no field 'project'; its fields are api_key, "),
        ({"kind": "azure", "base_url": "https://a/openai/deployments/prod"}, "must end before the deployment"),
        ({"kind": "vertex", "base_url": "https://a/v1/projects/p/locations/global"}, "must end before"),
        ({"kind": "bedrock", "region": "r", "base_url": "https://a/model/m/converse"}, "must end before"),
    ],
)
def test_an_upstream_that_cannot_work_says_why(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        NamedUpstream(**fields)


def test_the_edge_starts_without_the_clouds_libraries():
    code = "import sys, runbreaker.edge.server; print({'botocore', 'google.auth', 'azure'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_upstreams_of_anthropics_and_geminis_kinds_take_their_keys_and_prices(gateway):
    kinds = {kind: {"kind": kind, "base_url": gateway.provider.url, "api_key": "k"} for kind in ("anthropic", "gemini")}
    await gateway.start(upstreams=kinds)
    await gateway.call("/upstreams/anthropic/v1/messages", call_c("messages", model="claude-haiku-4-5"))
    await gateway.call("/upstreams/gemini" + PATHS["gemini"].replace("/m:", "/gemini-2.5-flash:"), call_c("gemini"))
    assert [receipt.cost for receipt in await gateway.receipts(count=2)] == [3_500_000, 1_550_000]
    assert (gateway.seen[0].headers["x-api-key"], gateway.seen[1].headers["x-goog-api-key"]) == ("k", "k")


@pytest.fixture
def clouds(tmp_path, monkeypatch):
    stand_in = Clouds().start()
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    variables = stand_in.variables(tmp_path)
    stand_in.upstreams = json.loads(variables.pop("RUNBREAKER_UPSTREAMS"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield stand_in
    stand_in.stop()


async def test_a_token_near_its_end_is_renewed(gateway, clouds):
    clouds.token_seconds = 30
    await gateway.start(upstreams={"vertex": clouds.upstreams["vertex"]})
    assert [(await gateway.call(VERTEX, UNNAMED)).status for _ in range(2)] == [200, 200]
    assert len({seen.headers["authorization"] for seen in clouds.seen(gateway.tag)}) == 2


async def test_without_credentials_nothing_is_sent_or_charged_until_they_come(gateway, clouds, monkeypatch, caplog):
    path, body = f"/upstreams/bedrock/model/{PROFILE}/converse", {"messages": [{"role": "user", "content": []}]}
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        await gateway.start(upstreams={"bedrock": clouds.upstreams["bedrock"]})
        reply = await gateway.call(path, body)
    assert reply.json["message"].endswith("Nothing was charged.")
    assert "Unable to locate credentials" in caplog.text
    assert not clouds.requests
    assert (await gateway.call(path, body)).status == 200


async def test_a_slow_token_service_holds_up_only_its_own_upstream(gateway, clouds):
    answer, released = clouds._answer, threading.Event()

    async def answer_late(*request):
        await asyncio.to_thread(released.wait, 30)
        return await answer(*request)

    clouds._answer = answer_late
    await gateway.start(upstreams={"vertex": clouds.upstreams["vertex"]}, connect_timeout=2)
    slow = asyncio.create_task(gateway.call(VERTEX, UNNAMED))
    assert (await gateway.call(run="other")).status == 200
    assert (await slow).refusal == (502, "upstream_unreachable")
    released.set()
