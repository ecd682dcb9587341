"""Keys, routes, and what does and does not travel between the caller and the provider."""

import gzip
import json
import socket
import ssl
import zlib

import pytest
import trustme

from runbreaker.schemas.commands import RevokeKey
from runbreaker.schemas.errors import SetupError
from tests.support.gateway import C, read_reply, read_request
from tests.support.standins.provider import KEYS, PATHS, call_c

try:
    from compression import zstd
except ImportError:
    from backports import zstd

NO_BEARER = {"authorization": None}


async def test_a_call_is_forwarded_as_sent_and_answered_with_its_figures(gateway):
    body = json.dumps(call_c(), indent=3).encode()
    await gateway.call(PATHS["chat"], body, budget="0.5")
    reply = await gateway.call(PATHS["chat"], body, budget="0.5", headers={"x-runbreaker-tags": "team=search"})
    receipt = (await gateway.receipts(count=2))[1]

    assert gateway.seen[1].body == body
    assert reply.json["usage"]["completion_tokens"] == 500
    assert reply.headers["x-recovea-run-budget-effective"] == "0.500000"
    assert reply.headers["x-runbreaker-run-spent"] == reply.headers["x-runbreaker-call-cost"] == "0.010500"
    assert reply.headers["x-runbreaker-call-id"] == receipt.call_id
    assert float(reply.headers["x-runbreaker-call-hold"]) == receipt.hold / 1e9
    assert not {"x-recovea-run-clamp-reason", "x-runbreaker-refusal", "x-runbreaker-output-limit"} & {*reply.headers}
    assert (receipt.cost, receipt.tags, receipt.code) == (C, {"team": "search"}, "")


async def test_the_key_is_taken_from_wherever_an_sdk_puts_it(gateway):
    secret = gateway.secret
    for query, headers in [
        ("", {"authorization": f"bearer  {secret}"}),
        ("", NO_BEARER | {"x-api-key": secret}),
        ("", NO_BEARER | {"x-goog-api-key": secret}),
        ("", NO_BEARER | {"api-key": secret}),
        ("", {"authorization": "Bearer placeholder", "x-api-key": secret}),
        (f"?key={secret}", NO_BEARER),
        (f"?%6bey={secret}", NO_BEARER),
    ]:
        assert (await gateway.call(PATHS["chat"] + query, headers=headers)).status == 200
        seen = gateway.seen[-1]
        assert seen.headers["authorization"] == f"Bearer {KEYS['openai']}"
        assert not seen.query
        assert not {"x-api-key", "x-goog-api-key", "api-key"} & {*seen.headers}


async def test_a_missing_unknown_or_revoked_key_is_401(gateway):
    for headers in NO_BEARER, {"authorization": "Bearer"}, {"authorization": "Bearer sk-é"}:
        assert (await gateway.call(headers=headers)).refusal == (401, "invalid_api_key")
    await gateway.change(RevokeKey, key_id="key")
    for reply in await gateway.call(), await gateway.call(run=None), await gateway.get("/v1/models"):
        assert reply.refusal == (401, "invalid_api_key")
    assert not gateway.seen


async def test_nothing_of_runbreakers_reaches_the_provider(gateway):
    withheld = {"X-Recovea-Other": "1", "X-RunBreaker-Tags": "a=1", "cookie": "a=1", "x-http-method-override": "PUT"}
    kept = {"anthropic-version": "2023-06-01", "anthropic-beta": "a,b", "user-agent": "agent/1"}
    path = f"{PATHS['messages']}?beta=true&token={gateway.secret}&q=a%20b"
    await gateway.call(path, budget="1", headers=withheld | kept | {"x-debug": f"key={gateway.secret}"})
    (seen,) = gateway.seen
    assert seen.query == {"beta": "true", "q": "a b"}
    assert kept.items() <= seen.headers.items()
    assert seen.headers["x-api-key"] == KEYS["anthropic"]
    assert not {"authorization", "x-debug", "x-recovea-run-id", *map(str.lower, withheld)} & {*seen.headers}


async def test_bytes_that_are_not_text_in_other_headers_and_the_query_do_no_harm(gateway):
    reader, writer = await gateway.connect()
    body = json.dumps(call_c()).encode()
    writer.write(gateway.head(len(body), PATHS["chat"] + "?a=%ff", headers={"x-name": "Zo\udceb"}) + body)
    assert (await read_reply(reader)).status == 200
    writer.write(gateway.head(len(body), run="\udcff") + body)
    assert (await read_reply(reader)).refusal == (400, "invalid_run_id")


async def test_the_providers_headers_pass_but_cannot_pose_as_ours_or_redirect(gateway):
    sent = {"x-request-id": "7", "set-cookie": "a=1", "x-runbreaker-refusal": "x", "location": gateway.provider.url}
    headers = gateway.headers() | {"x-stand-in": json.dumps({"tag": gateway.tag, "status": 307, "headers": sent})}
    for _ in range(2):
        reply = await gateway.call(headers=headers)
        assert (reply.status, reply.headers["x-request-id"]) == (307, "7")
        assert not any(name in reply.headers for name in ("set-cookie", "x-runbreaker-refusal", "location"))
    assert ["cookie" in seen.headers for seen in gateway.seen] == [False, False]


@pytest.mark.parametrize(
    ("headers", "query", "name", "place"),
    [
        ({}, "", "openai", "authorization"),
        ({"anthropic-version": "2023-06-01"}, "", "anthropic", "x-api-key"),
        ({"x-goog-api-key": "any"}, "", "gemini", "x-goog-api-key"),
        ({}, "?key=any", "gemini", "x-goog-api-key"),
    ],
)
async def test_a_shared_free_route_goes_to_the_callers_provider(gateway, headers, query, name, place):
    reply = await gateway.get("/v1/models" + query, budget="0", headers=headers)
    assert reply.json["data"][0]["id"] == "m"
    assert gateway.seen[0].headers[place].endswith(KEYS[name])
    assert await gateway.run() is None


async def test_a_free_route_still_refuses_a_bad_run_header(gateway):
    assert (await gateway.call("/v1/messages/count_tokens")).json["input_tokens"] == 1000
    assert (await gateway.call("/v1/messages/count_tokens", budget="$5")).refusal == (400, "invalid_run_budget")
    assert len(gateway.seen) == 1


async def test_a_route_that_could_spend_unseen_is_never_forwarded(gateway):
    for path in (
        *("/v1/audio/speech", "/v1/uploads", "/v1/fine_tuning/jobs", "/v1/chat/completions/", "/runbreaker/v1/x"),
        *("/v1/models/../batches", "/v1/responses/..%2Fbatches/cancel", "//v1/completions", "/v1/%ff", "/healthz"),
    ):
        assert (await gateway.call(path)).refusal == (404, "unknown_route"), path
    assert (await gateway.get(PATHS["chat"])).refusal == (404, "unknown_route")
    assert "must end in /v1" in (await gateway.call("/chat/completions")).message
    assert "POST check" in (await gateway.get("/runbreaker/v1/check")).message
    assert "without /v1" in (await gateway.call("/v1/v1/messages")).message
    assert not gateway.seen


async def test_a_body_that_cannot_be_priced_is_refused(gateway):
    deep = b'{"model": "m", "messages": [], "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    for body in b"", b"[]", b"{", b"\xff", deep, call_c(max_tokens=-1), call_c(stream="yes"), call_c(model=7):
        assert (await gateway.call(PATHS["chat"], body)).refusal == (400, "invalid_body")
    assert not gateway.seen


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress)]
)
async def test_a_compressed_request_is_priced_and_sent_as_plain_text(gateway, encoding, compress):
    body, headers = json.dumps(call_c(user="x" * 3_000_000)).encode(), {"content-encoding": encoding}
    assert (await gateway.call(PATHS["chat"], compress(body), headers=headers)).status == 200
    assert gateway.seen[0].body == body
    assert "content-encoding" not in gateway.seen[0].headers
    for broken in b"not compressed", compress(body)[:-40]:
        assert (await gateway.call(PATHS["chat"], broken, headers=headers)).refusal == (400, "invalid_body")
    assert "not 'br'" in (await gateway.call(headers={"content-encoding": "br"})).message


@pytest.mark.parametrize("stream", [False, True])
async def test_a_compressed_reply_is_metered_and_readable(gateway, stream):
    reply = await gateway.call(PATHS["chat"], call_c(stream=stream), compress="gzip")
    assert b'"finish_reason":' in reply.body
    assert (await gateway.receipt()).cost == C


async def test_a_named_upstream_has_its_own_address_key_and_prices(gateway, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfazure-key\r\n")
    base, price = gateway.provider.url, {"input_per_mtok": "1", "output_per_mtok": 2}
    await gateway.start(
        upstreams={
            "azure": {
                "base_url": f"{base}/openai/v1/",
                "api_key_file": tmp_path / "key",
                "api_key_header": "api-key",
                "prices": {"big": price},
            },
            "local": {"base_url": f"{base}/local", "prices": {"*": {"input_per_mtok": 0, "output_per_mtok": 0}}},
        }
    )
    azure = await gateway.call("/upstreams/azure/v1/chat/completions?api-version=1", call_c(model="big"))
    local = await gateway.call("/upstreams/local/v1/chat/completions", call_c(model="big"))

    assert [reply.headers["x-runbreaker-call-cost"] for reply in (azure, local)] == ["0.002000", "0.000000"]
    assert [seen.path for seen in gateway.seen] == ["/openai/v1/chat/completions", "/local/chat/completions"]
    assert (gateway.seen[0].headers["api-key"], gateway.seen[0].query) == ("azure-key", {"api-version": "1"})
    assert not any("authorization" in seen.headers for seen in gateway.seen)
    assert (await gateway.call("/upstreams/other/v1/chat/completions")).refusal == (404, "unknown_upstream")


async def test_a_rewritten_key_file_takes_effect_and_a_broken_one_does_not(gateway, tmp_path, monkeypatch):
    monkeypatch.setattr("runbreaker.edge.upstream.upstreams.KEY_FILE_SECONDS", 0)
    (file := tmp_path / "key").write_text("old")
    await gateway.start(upstreams={"a": {"base_url": gateway.provider.url, "api_key_file": file}})
    for text in "old", "new\n", "":
        file.write_text(text)
        await gateway.call("/upstreams/a/v1/chat/completions", call_c())
    assert [seen.headers["authorization"] for seen in gateway.seen] == ["Bearer old", "Bearer new", "Bearer new"]


async def test_a_router_serves_anthropics_api_at_its_one_address(gateway):
    await gateway.start(upstreams={"a": {"base_url": f"{gateway.provider.url}/api/v1", "api_key": "k"}})
    reply = await gateway.call("/upstreams/a/v1/messages", call_c("messages"))
    assert (reply.status, (await gateway.receipt()).cost) == (200, C)
    assert (gateway.seen[0].path, gateway.seen[0].headers["authorization"]) == ("/api/v1/messages", "Bearer k")


async def test_a_provider_that_is_not_set_up_is_named(gateway):
    await gateway.start(anthropic_base_url=None, anthropic_api_key="")
    reply = await gateway.call(PATHS["messages"])
    assert reply.refusal == (502, "upstream_not_configured")
    assert "RUNBREAKER_ANTHROPIC_API_KEY" in reply.message
    assert reply.headers["x-should-retry"] == "false"
    assert await gateway.run() is None


async def test_a_provider_is_reached_over_tls_only_with_a_trusted_certificate(gateway, wire, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)

    async def answer(head, reader, writer):
        size = len(await read_request(head, reader))
        body = b'{"size": %d, "usage": {"prompt_tokens": 1000, "completion_tokens": 500}}' % size
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))

    await gateway.start(openai_base_url=await wire(answer, tls))
    assert "certificate" in (await gateway.call()).message
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trusting)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    body = json.dumps(call_c(user="x" * 3_000_000)).encode()
    assert (await gateway.call(PATHS["chat"], body)).json["size"] == len(body)
    assert [receipt.cost for receipt in await gateway.receipts(count=2)] == [0, C]


async def test_providers_are_reached_through_a_proxy_if_one_is_set(gateway, wire):
    heads = []

    async def proxy(head, reader, writer):
        heads.append(head)
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")

    await gateway.start(provider_proxy=(await wire(proxy)).removesuffix("/v1"))
    assert (await gateway.get("/v1/models")).json == {}
    assert heads[0].startswith(f"GET {gateway.provider.url}/v1/models ".encode())


async def test_a_start_that_cannot_work_names_its_cause(gateway, tmp_path):
    with pytest.raises(SetupError, match="api_key_file of the upstream a cannot be read"):
        await gateway.start(upstreams={"a": {"base_url": gateway.provider.url, "api_key_file": tmp_path / "none"}})
    for blank in b"", b" \r\n", b"\xef\xbb\xbf\n":
        (tmp_path / "key").write_bytes(blank)
        with pytest.raises(SetupError, match="api_key_file of the upstream a is empty"):
            await gateway.start(upstreams={"a": {"base_url": gateway.provider.url, "api_key_file": tmp_path / "key"}})
    with pytest.raises(ValueError, match="api_key is empty"):
        await gateway.start(upstreams={"a": {"base_url": gateway.provider.url, "api_key": " "}})
    with pytest.raises(SetupError, match="RUNBREAKER_PROVIDER_PROXY"):
        await gateway.start(provider_proxy="127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="already in use"):
        await gateway.start(edge_port=taken.getsockname()[1])


@pytest.mark.parametrize("api", ["chat", "responses", "messages", "gemini"])
async def test_a_body_saved_with_a_byte_order_mark_is_served_like_a_clean_one(gateway, api):
    body = json.dumps(call_c(api)).encode() + b"\r\n"
    reply = await gateway.call(PATHS[api], b"\xef\xbb\xbf" + body, budget="0.5")
    assert (reply.headers["x-runbreaker-call-cost"], gateway.seen[0].body) == ("0.010500", body)
