"""What a key's own settings do at the edge: runs made by themselves, tags, models, expiry and rotation."""

import asyncio
import time

from runbreaker.schemas.commands import EditKey, RotateKey, SetCap
from runbreaker.schemas.directory import Cap, KeyEntry, KeyRuns, hash_secret
from runbreaker.schemas.money import DOLLAR
from tests.support.gateway import ORG, C
from tests.support.standins.provider import PATHS, call_c

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def edit_key(gateway, **fields):
    await gateway.change(EditKey, key=KeyEntry(ORG, "key", "key", "", **fields), fields=list(fields))


async def test_a_key_makes_a_run_for_each_conversation_trace_or_value(gateway):
    for source, headers, run_id in [
        ("session", {"X-Claude-Code-Session-Id": "s1"}, "key/s1"),
        ("session", {"session-id": "s2", "thread-id": "t"}, "key/s2"),
        ("session", {"thread-id": "t"}, "key/t"),
        ("trace", {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}, f"key/{TRACE}"),
        ("header:X-Job", {"x-job": "nightly é"}, "key/nightly%20%C3%A9"),
    ]:
        await edit_key(gateway, runs=KeyRuns(source, budget=C))
        assert (await gateway.call(run=None, headers=headers)).status == 200
        assert (await gateway.call(run=None, headers=headers)).refusal == (402, "budget_exceeded")
        run = await gateway.run(run_id)
        assert (run.spent, run.holds, run.expires_at) == (C, "learned", 0)
    for last in "ab":
        assert (await gateway.call(run=None, headers={"x-job": "j" * 500 + last})).status == 200
    assert (await gateway.call(run="named", headers={"x-job": "nightly é"})).status == 200


async def test_a_call_that_gives_such_a_key_nothing_to_go_by_is_refused(gateway):
    for source, headers in [
        ("session", {"session-id": ""}),
        ("trace", {"traceparent": f"00-{'0' * 32}-00f067aa0ba902b7-01"}),
        ("header:authorization", {}),
        ("header:x-job", {"x-job": gateway.secret}),
    ]:
        await edit_key(gateway, runs=KeyRuns(source))
        reply = await gateway.call(run=None, headers=headers)
        assert reply.refusal == (400, "run_required")
    assert reply.message.endswith("or send x-job.")
    assert (await gateway.get("/v1/models", run=None)).status == 200


async def test_such_a_run_outlives_any_ttl_unless_it_has_one_and_headers_only_tighten_it(gateway):
    await edit_key(gateway, runs=KeyRuns("session", budget=DOLLAR, mode="line", max_calls=5))
    wider = {"session-id": "a", "x-runbreaker-run-max-calls": "9"}
    await gateway.call(run=None, budget="2", mode="loose", headers=wider)
    await gateway.call(run=None, budget="0.5", headers={"session-id": "b", "x-recovea-run-ttl": "60"})
    one, other = await gateway.run("key/a"), await gateway.run("key/b")
    assert (one.budget, one.mode, one.max_calls, other.budget) == (DOLLAR, "line", 5, DOLLAR // 2)
    gateway.skipped = 3 * 86_400
    assert (await gateway.call(run=None, headers={"session-id": "a"})).status == 200
    assert (await gateway.call(run=None, headers={"session-id": "b"})).refusal == (402, "run_expired")


async def test_a_receipt_names_the_sub_agent_and_the_trace(gateway):
    for headers in [
        {"x-claude-code-agent-id": "a1", "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"},
        {"session-id": "s", "thread-id": "s", "traceparent": "nonsense"},
        {"session-id": "s", "thread-id": "t"},
        {"x-runbreaker-agent-id": "é" * 300},
    ]:
        await gateway.call(headers=headers)
    found = [(receipt.agent_id, receipt.trace_id) for receipt in await gateway.receipts(count=4)]
    assert found == [("a1", TRACE), ("", ""), ("t", ""), ("é" * 256, "")]


async def test_a_cap_on_a_tag_binds_calls_that_name_no_run(gateway):
    await gateway.change(SetCap, tag="customer", window="month", cap=Cap("month", C))
    acme = {"x-runbreaker-tags": "customer=acme"}
    replies = await asyncio.gather(*(gateway.call(run=None, headers=acme) for _ in range(3)))
    served, *refused = sorted(replies, key=lambda reply: reply.status)
    assert (served.status, [reply.refusal for reply in refused]) == (200, [(402, "budget_exceeded")] * 2)
    assert refused[0].headers["x-recovea-budget-scope"] == "tag"
    assert refused[0].message.startswith("The month cap on this value of the tag 'customer' is reached.")
    own = {"authorization": f"Bearer {await gateway.new_key('acme', tags={'customer': 'acme'})}"}
    assert (await gateway.call(run=None, headers=own)).refusal == (402, "budget_exceeded")
    assert (await gateway.call(run=None, headers={"x-runbreaker-tags": "team=a"})).status == 200


async def test_a_required_tag_may_come_from_the_call_or_its_run(gateway):
    await edit_key(gateway, require_tags=["customer"])
    for run in None, "bare":
        reply = await gateway.call(run=run)
        assert (reply.refusal, "'customer'" in reply.message) == ((400, "tag_required"), True)
    for run in None, "r":
        assert (await gateway.call(run=run, headers={"x-runbreaker-tags": "customer=a"})).status == 200
    assert (await gateway.call(run="r")).status == 200


async def test_a_key_calls_only_the_models_of_its_patterns(gateway):
    await edit_key(gateway, models=["m", "gpt-4o-mini*", "local[1m]"])
    for model in "m", "gpt-4o-mini-2024-07-18", "local[1m]":
        assert (await gateway.call(body=call_c(model=model), run=None)).status == 200
    for path, body in [
        (PATHS["chat"], call_c(model="gpt-4o")),
        (PATHS["chat"], call_c(model="local1")),
        (PATHS["chat"], call_c(models=["gpt-4o"])),
        (PATHS["messages"], call_c("messages", tools=[{"type": "advisor_20260301", "model": "claude-opus-5"}])),
        (PATHS["responses"], {"prompt": {"id": "stored"}}),
        ("/v1beta/models/gemini-2.5-flash:generateContent", call_c("gemini")),
    ]:
        assert (await gateway.call(path, body, run=None)).refusal == (403, "model_not_allowed")
    assert len(gateway.seen) == 3


async def test_a_developers_key_reaches_only_that_developers_runs(gateway):
    ada, adas_other, bo = [
        {"authorization": f"Bearer {await gateway.new_key(key_id, member_id=key_id[:2])}"}
        for key_id in ("ada1", "ada2", "bo1")
    ]
    await gateway.call(headers=ada)
    reads = [await gateway.get("/runbreaker/v1/runs/r", headers=headers) for headers in (adas_other, None, bo)]
    assert [reply.status for reply in reads] == [200, 200, 404]
    assert (await gateway.call(headers=bo)).refusal == (403, "forbidden")


async def test_an_expired_key_and_its_tokens_stop_and_say_why(gateway):
    token = (await gateway.call("/runbreaker/v1/runs", b"")).json["token"]
    await edit_key(gateway, expires_at=int(time.time() * 1000) + 3_600_000)
    assert (await gateway.call(run=None)).status == 200
    await edit_key(gateway, expires_at=int(time.time() * 1000) - 1)
    for secret in gateway.secret, token:
        reply = await gateway.call(run=None, headers={"authorization": f"Bearer {secret}"})
        assert (reply.refusal, reply.message[:20]) == ((401, "invalid_api_key"), "The key has expired.")


async def test_a_rotated_secret_works_for_its_grace_and_a_token_goes_on(gateway):
    async def works(*secrets):
        return [(await gateway.call(headers={"authorization": f"Bearer {each}"})).status == 200 for each in secrets]

    token = (await gateway.call("/runbreaker/v1/runs", b"")).json["token"]
    await gateway.change(RotateKey, key_id="key", secret_hash=hash_secret("rbk_2nd"), hint="", grace=3600)
    assert await works(gateway.secret, "rbk_2nd") == [True, True]
    await gateway.change(RotateKey, key_id="key", secret_hash=hash_secret("rbk_3rd"), hint="", grace=0)
    assert await works(gateway.secret, "rbk_2nd", "rbk_3rd", token) == [False, False, True, True]
