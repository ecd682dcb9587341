"""The edge and the ledger: who waits for whom, and failing closed."""

import asyncio

import pytest

from tests.support.gateway import C, until
from tests.support.standins.provider import PATHS, call_c


async def hold_the_budget(gateway):
    """Starts a call that holds all of run r's budget until the gate is released."""
    first = asyncio.ensure_future(gateway.call(budget="0.011", gate=gateway.tag))
    await until(lambda: gateway.seen)
    return first


async def test_a_call_on_a_run_is_refused_while_the_ledger_is_away_and_costs_nothing(gateway):
    await gateway.call()
    gateway.log.cut = True
    stranger = {"authorization": "Bearer made-a-moment-ago"}
    replies = await asyncio.gather(gateway.call(), gateway.call("/runbreaker/v1/check"), gateway.call(headers=stranger))
    for reply in replies:
        assert reply.refusal == (503, "budget_unverifiable")
        assert reply.headers["retry-after"] == "1"
    assert len(gateway.seen) == 1
    assert (await gateway.get("/readyz")).status == 200

    gateway.log.cut = False
    await gateway.metric_reaches("backlog_commands", 0)
    run = await gateway.run()
    assert (run.spent, run.held) == (C, 0)


async def test_an_armed_cap_fails_closed_without_a_run(gateway):
    await gateway.set_cap("day", "5", key_id="key")
    gateway.log.cut = True
    assert (await gateway.call(run=None)).refusal == (503, "budget_unverifiable")
    assert not gateway.seen


async def test_a_call_under_no_armed_limit_reaches_no_provider_until_the_log_has_it(gateway):
    await gateway.set_cap("day", "0", armed=False)
    gateway.log.cut = True
    assert (await gateway.call(run=None)).refusal == (503, "budget_unverifiable")
    assert not gateway.seen
    assert (await gateway.call("/runbreaker/v1/check", run=None)).json == {"ok": True, "run": None}

    gateway.log.cut = False
    reply = await gateway.call(run=None, headers={"x-runbreaker-tags": "a=1"})
    assert (reply.status, reply.headers["x-runbreaker-call-cost"]) == (200, "0.010500")
    assert "x-recovea-run-budget-effective" not in reply.headers
    receipt = await gateway.receipt()
    assert (receipt.call_id, receipt.cost, receipt.tags) == (reply.headers["x-runbreaker-call-id"], C, {"a": "1"})


async def test_an_unpriced_model_is_refused_only_under_an_armed_limit(gateway):
    body = call_c(model="unheard-of")
    refused = await gateway.call(PATHS["chat"], body)
    assert refused.refusal == (400, "model_not_priced")
    assert "PUT /api/v1/prices/unheard-of" in refused.message
    assert not gateway.seen
    assert (await gateway.call(PATHS["chat"], body, run=None)).status == 200
    receipt = await gateway.receipt()
    assert (receipt.estimated, receipt.output_tokens) == (True, 500)


async def test_a_key_that_requires_a_run_spends_nothing_without_one(gateway):
    gateway.secret = await gateway.new_key("careful", require_run=True)
    for path in PATHS["chat"], "/runbreaker/v1/check", "/runbreaker/v1/holds", "/runbreaker/v1/charges":
        body = call_c() if path == PATHS["chat"] else {"amount_usd": "1"}
        assert (await gateway.call(path, body, run=None)).refusal == (400, "run_required")
    assert (await gateway.get("/v1/models", run=None)).status == (await gateway.call()).status == 200


async def test_a_caller_that_hangs_up_while_waiting_costs_nothing(gateway):
    first = await hold_the_budget(gateway)
    waiting = asyncio.ensure_future(gateway.call())
    await gateway.metric_reaches("calls_waiting", 1)
    waiting.cancel()
    assert (await gateway.receipt("cancelled")).cost == 0
    gateway.provider.release(gateway.tag)
    assert (await first).status == 200
    assert (await gateway.receipt()).run_held == 0
    assert len(gateway.seen) == 1


async def test_waiting_too_long_or_among_too_many_is_busy_and_not_an_overspend(gateway):
    await gateway.start(max_waiting=1)
    await gateway.set_policy(max_wait_seconds=2)
    first = await hold_the_budget(gateway)
    replies = await asyncio.gather(gateway.call(), gateway.call())
    assert {reply.refusal for reply in replies} == {(503, "budget_busy")}
    assert {reply.json["error"]["code"] for reply in replies} == {"budget_unverifiable"}
    assert sorted("already waiting" in reply.message for reply in replies) == [False, True]
    gateway.provider.release(gateway.tag)
    assert (await first).status == 200


async def test_every_answer_waits_for_the_log_to_take_its_settlement(gateway):
    calls = {
        "on a run": gateway.call(gate=gateway.tag),
        "under no limit": gateway.call(run=None, gate=gateway.tag),
        "an error": gateway.call(status=500, gate=gateway.tag),
        "stream": gateway.call(PATHS["chat"], call_c(stream=True), gate=gateway.tag),
    }
    calls = {name: asyncio.ensure_future(call) for name, call in calls.items()}
    await until(lambda: len(gateway.seen) == 4)
    gateway.log.cut = True
    gateway.provider.release(gateway.tag)
    assert not (await asyncio.wait(calls.values(), timeout=0.5))[0]
    # A reply that is paid for is still delivered when the log stays away.
    assert [reply.status for reply in await asyncio.gather(*calls.values())] == [200, 200, 500, 200]
    gateway.log.cut = False
    assert sum(receipt.cost for receipt in await gateway.receipts(count=4)) == gateway.provider.billed(gateway.tag)


async def test_an_expired_run_is_refused_with_no_budget_headers(gateway):
    await gateway.call(budget="100", headers={"x-recovea-run-ttl": "60"})
    gateway.skipped = 61
    reply = await gateway.call(budget="100")
    assert (reply.refusal, reply.json["error"]["type"]) == ((402, "run_expired"), "insufficient_quota")
    assert not [name for name in reply.headers if name.lower().startswith("x-recovea-")]


async def test_the_edge_is_not_ready_until_the_ledger_has_answered(gateway, monkeypatch):
    monkeypatch.setattr("tests.support.gateway.CuttableLog.cut", True)
    await gateway.start()
    assert [(await gateway.get(path)).status for path in ("/healthz", "/readyz")] == [200, 503]
    gateway.log.cut = False
    await gateway.metric_reaches("ready", 1)
    assert (await gateway.get("/readyz")).status == 200


async def test_metrics_count_calls_refusals_and_spend(gateway):
    await gateway.call(status=429)
    await gateway.call(budget="0.01")
    await gateway.call()
    assert await gateway.metric("calls_total", outcome="served") == 1
    assert await gateway.metric("calls_total", outcome="provider_error") == 1
    assert await gateway.metric("refusals_total", code="budget_exceeded") == 1
    assert await gateway.metric("admission_seconds_count") == 3
    assert await gateway.metric("requests_in_flight") == await gateway.metric("buffered_bytes") == 0


@pytest.mark.parametrize("token", [None, "for-prometheus"])
async def test_metrics_give_spend_only_for_their_token(gateway, token):
    await gateway.start(metrics_token=token)
    await gateway.call()
    for given in None, "Bearer ", f"Bearer {gateway.secret}", "Bearer é", "Bearer for-prometheus":
        figures = (await gateway.get("/metrics", headers={"authorization": given})).body
        assert b"runbreaker_edge_calls_total" in figures
        if given == f"Bearer {token}":
            assert b"runbreaker_edge_spend_dollars_total 0.0105\n" in figures
        else:
            assert b"dollars" not in figures
