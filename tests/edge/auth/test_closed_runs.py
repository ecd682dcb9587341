"""A closed run's retries: refused by the edge alone once it knows, and still counted."""

import pytest

from runbreaker.edge.auth import closed_runs
from runbreaker.edge.auth.closed_runs import RECEIPTED
from runbreaker.schemas.commands import RevokeKey, Stop
from tests.support.standins.provider import PATHS

HOLDS = "/runbreaker/v1/holds"


async def retry(gateway, times, path=PATHS["chat"], **how):
    return [await gateway.call(path, **how) for _ in range(times)]


async def test_retries_need_no_ledger_after_the_first_few_and_are_counted_when_the_edge_stops(gateway):
    first = (await retry(gateway, RECEIPTED, budget="0"))[0]
    gateway.log.cut = True
    later = await retry(gateway, 30, body=b" " * 2_000_000)
    later += [await gateway.call("/runbreaker/v1/check", b""), await gateway.call(HOLDS, {"amount_usd": "1"})]
    assert {(reply.status, reply.body) for reply in later} == {(402, first.body)}
    assert {*first.headers} == {*later[0].headers}
    gateway.log.cut = False
    assert (await gateway.call("/runbreaker/v1/charges", {"amount_usd": "1"})).status == 200
    assert (await gateway.call(run="other")).status == 200

    await gateway.stop()
    receipts = await gateway.receipts("refused", RECEIPTED + 1)
    assert [receipt.detail.get("count") for receipt in receipts] == [None] * RECEIPTED + ["32"]
    assert (await gateway.run()).refusals == RECEIPTED + 32


async def test_the_count_is_written_each_period_and_when_a_run_is_forgotten(gateway, monkeypatch):
    monkeypatch.setattr(closed_runs, "MOST_RUNS", 1)
    await retry(gateway, RECEIPTED + 3, budget="0")
    await gateway.call(run="next", budget="0")
    assert (await gateway.receipts("refused", RECEIPTED + 2))[-1].detail["count"] == "3"
    monkeypatch.setattr(closed_runs, "COUNT_SECONDS", 0.05)
    await gateway.start()
    await retry(gateway, RECEIPTED + 1)
    assert (await gateway.receipts("refused", 2 * RECEIPTED + 3))[-1].detail["count"] == "1"


async def test_what_the_edge_knows_is_told_only_to_the_token_or_working_key_that_met_it(gateway):
    async def token_of(run):
        token = (await gateway.call("/runbreaker/v1/runs", b"", run=run)).json["token"]
        return {"authorization": f"Bearer {token}"}

    own, other = await token_of("r"), await token_of("other")
    await gateway.change(Stop, run_id="r")
    for headers in own, None:
        assert {reply.refusal for reply in await retry(gateway, 15, headers=headers)} == {(402, "run_stopped")}
    assert (await gateway.call(headers=other)).refusal == (403, "forbidden")
    await gateway.change(RevokeKey, key_id="key")
    for headers in own, None:
        assert (await gateway.call(headers=headers)).refusal == (401, "invalid_api_key")


@pytest.mark.parametrize("why", ["cap", "pause", "large hold"])
async def test_a_refusal_that_can_lift_is_never_remembered(gateway, why):
    await gateway.set_policy(max_wait_seconds=0)
    await gateway.set_cap("day", "0" if why == "cap" else "1")
    how = {
        "cap": {},
        "pause": {"budget": "0", "headers": {"x-runbreaker-run-at-line": "pause"}},
        "large hold": {"path": HOLDS, "body": {"amount_usd": "30"}, "budget": "0.1"},
    }[why]
    replies = await retry(gateway, RECEIPTED + 2, **how)
    assert {reply.status for reply in replies} == {402}
    assert len({reply.headers["x-runbreaker-call-id"] for reply in replies}) == len(replies)
