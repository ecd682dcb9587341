"""Run tokens: what one reaches, and when it ends."""

import re

import pytest

from runbreaker.edge.auth.run_tokens import mint
from runbreaker.schemas.commands import RevokeKey, Stop
from tests.support.gateway import ORG, C, read_reply
from tests.support.standins.provider import PATHS

RUNS = "/runbreaker/v1/runs"


def bearing(token, **headers):
    return {"headers": {"authorization": f"Bearer {token}"} | headers}


async def open_run(gateway, run=None, **how):
    reply = await gateway.call(RUNS, b"", run=run, **how)
    assert reply.status == 201, reply.body
    return reply.json["id"], reply.json["token"]


async def test_a_token_goes_wherever_a_key_does_on_any_edge_and_spends_on_its_run(gateway):
    run_id, token = await open_run(gateway, budget="0.05")
    assert re.fullmatch(r"rbt_[\w-]+", token)
    await gateway.start()
    signed = f"AWS4-HMAC-SHA256 Credential={token}/20260101/us-east-1/bedrock/aws4_request, Signature=0"
    for query, headers in [
        ("", {"authorization": f"Bearer {token}"}),
        ("", {"authorization": signed}),
        ("", {"authorization": None, "x-goog-api-key": token}),
        (f"?key={token}", {"authorization": None}),
        ("", {"x-api-key": token}),  # beside the key itself
    ]:
        assert (await gateway.call(PATHS["chat"] + query, run=None, headers=headers)).status == 200
    assert (await gateway.call(run=None, **bearing(token))).refusal == (402, "budget_exceeded")
    assert not any(token in str(seen) or gateway.secret in str(seen) for seen in gateway.seen)

    run = (await gateway.call(f"{RUNS}/{run_id}/finish", b"", run=None, **bearing(token))).json
    summary = {name: run[name] for name in ("state", "spent_usd", "calls", "refusals", "holds", "paused_at")}
    assert list(summary.values()) == ["tripped", "0.052500", 5, 1, "watched", None]


async def test_a_run_that_a_token_names_is_a_sub_run_and_it_reaches_no_other(gateway):
    await gateway.call(run="other")
    _, token = await open_run(gateway, "a/b", budget="1")
    reply = await gateway.call(run="child", budget="5", **bearing(token))
    assert reply.headers["x-recovea-run-clamp-reason"] == "parent_run"
    assert (await gateway.get(f"{RUNS}/child", run=None, **bearing(token))).json["parent_id"] == "a/b"
    raised = await gateway.call(run=None, budget="20", **bearing(token))
    assert raised.headers["x-recovea-run-budget-effective"] == "1.000000"

    assert (await gateway.call(run="other", **bearing(token))).refusal == (403, "forbidden")
    elsewhere = bearing(token, **{"x-runbreaker-run-parent": "other"})
    assert (await gateway.call(run="new", **elsewhere)).refusal == (403, "forbidden")
    assert (await gateway.get(f"{RUNS}/other", **bearing(token))).refusal == (404, "not_found")
    assert (await gateway.call(f"{RUNS}/other/finish", b"", **bearing(token))).status in (403, 404)
    hold = (await gateway.call("/runbreaker/v1/holds", {"amount_usd": "1"}, run="other")).json["id"]
    settled = await gateway.call(f"/runbreaker/v1/holds/{hold}/settle", {"amount_usd": "0"}, **bearing(token))
    assert settled.status in (403, 404)
    other = await gateway.run("other")
    assert (other.state, other.spent, other.held) == ("open", C, 10**9)


async def test_a_token_gives_tokens_only_to_sub_runs_and_they_end_with_it(gateway):
    await gateway.call(run="other")
    parent, token = await open_run(gateway)
    for run in parent, "other":
        assert (await gateway.call(RUNS, b"", run=run, **bearing(token))).refusal == (403, "forbidden")
    child, inner = await open_run(gateway, **bearing(token))
    assert (await gateway.run(child)).ancestors == [parent]
    assert (await gateway.get(f"{RUNS}/{parent}", **bearing(inner))).refusal == (404, "not_found")
    assert (await gateway.get("/v1/models", run=None, **bearing(inner))).status == 200

    await gateway.change(Stop, run_id=parent)
    for each in token, inner:
        assert (await gateway.get("/v1/models", run=None, **bearing(each))).refusal == (402, "run_stopped")
        assert (await gateway.call(run=each[-20:], **bearing(each))).refusal == (402, "run_stopped")
        assert (await gateway.call(RUNS, b"", run=None, **bearing(each))).refusal == (402, "run_stopped")


async def test_a_token_ends_with_its_key_and_only_that_key_gives_its_run_another(gateway):
    _, token = await open_run(gateway, "r")
    assert (await gateway.call(RUNS, b"", **bearing(await gateway.new_key("second")))).refusal == (403, "forbidden")
    assert (await open_run(gateway, "r"))[1] != token
    assert (await gateway.call(**bearing(token))).status == 200
    await gateway.change(RevokeKey, key_id="key")
    for reply in await gateway.call(**bearing(token)), await gateway.get("/v1/models", **bearing(token)):
        assert reply.refusal == (401, "invalid_api_key")


async def test_a_token_that_the_edge_did_not_give_is_401_before_its_body_is_read(gateway):
    _, token = await open_run(gateway, "r")
    made_up = [mint(ORG, "key", "r"), mint(ORG, "key", "none"), mint("nobody", "key", "r"), mint(ORG, "none", "r")]
    for each in [*made_up, token[:-1], token + "A", token + "é", "rbt_"]:
        for path in "/v1/models", f"{RUNS}/r":
            assert (await gateway.get(path, **bearing(each))).refusal == (401, "invalid_api_key")
        reader, writer = await gateway.connect()
        writer.write(gateway.head(50_000_000, **bearing(each)))
        assert (await read_reply(reader)).refusal == (401, "invalid_api_key")
    assert not gateway.seen


@pytest.mark.parametrize("body", [b'{"budget_usd": "1"}', b"x"])
async def test_terms_in_a_body_are_refused_and_not_ignored(gateway, body):
    assert (await gateway.call(RUNS, body)).refusal == (400, "invalid_body")
    assert await gateway.run() is None
