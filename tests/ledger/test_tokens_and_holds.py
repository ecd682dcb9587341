"""Run tokens, runs that never expire, and learned holds."""

import pytest

from runbreaker.schemas import commands as c
from tests.ledger.scripted import DAY, run, usd, why

TOKEN = c.RunToken("r", "secret")


@pytest.fixture
def opened(newest):
    assert why(newest.ask(c.OpenRun, key_id="k", run=run(), token_hash="secret")) == "admitted"
    newest.call(run("neighbour"))
    return newest


def served(ledger, terms, cost, quote=1, **fields):
    verdict = ledger.admit(terms, quote, **{"model": "m"} | fields.pop("admit", {}))
    ledger.settle(verdict, cost, **fields)
    return verdict.hold / usd(1)


def test_all_of_a_tokens_calls_count_against_its_run(opened):
    for terms in None, run(budget=20), run("named", 20), run("deeper", 20, parent_id="named"):
        assert opened.call(terms, 0.1, token=TOKEN).run_budget == usd(1)
    assert (opened.row().spent, opened.row().calls, opened.row("deeper").ancestors) == (usd(0.4), 4, ["named", "r"])


def test_a_token_reaches_no_other_run(opened):
    for terms in run("neighbour"), run("new", parent_id="neighbour"):
        assert why(opened.call(terms, token=TOKEN)) == "forbidden"
    assert [row.id for row in opened.ask(c.Inspect, run_ids=["r", "neighbour"], token=TOKEN).runs] == ["r"]
    assert opened.ask(c.Finish, key_id="k", run_id="neighbour", token=TOKEN).error == "not_found"
    hold = opened.spend(c.Hold, 0.1, run("neighbour")).call_id
    assert opened.ask(c.SettleHold, key_id="k", hold_id=hold, bill=c.Bill(0), token=TOKEN).error == "not_found"
    assert why(opened.ask(c.OpenRun, key_id="other", run=run(), token_hash="theirs")) == "forbidden"


@pytest.mark.parametrize(
    ("token", "key"), [(c.RunToken("r", "guess"), "k"), (c.RunToken("neighbour", "secret"), "k"), (TOKEN, "other")]
)
def test_a_forged_token_leaves_no_receipt(opened, token, key):
    before = len(opened.receipts)
    assert why(opened.call(token=token, key=key)) == "invalid_api_key"
    assert opened.ask(c.Finish, key_id=key, run_id="r", token=token).error == "invalid_token"
    assert len(opened.receipts) == before


def test_a_token_ends_with_its_run(opened):
    opened.ask(c.Finish, key_id="k", run_id="r", token=TOKEN)
    assert why(opened.call(token=TOKEN)) == why(opened.spend(c.Charge, 1, token=TOKEN)) == "run_stopped"
    assert (opened.row().refusals, opened.row().spent) == (2, 0)


def test_a_token_cannot_shrink_its_runs_holds(opened):
    opened.call(run("whole", holds="limit"), token=TOKEN)
    opened.call(run("child", holds="learned", parent_id="whole"), token=TOKEN)
    assert opened.row("child").holds == "limit"


def test_an_ageless_run_never_expires(newest):
    newest.call(run(ageless=True))
    newest.jump(400 * DAY)
    assert (why(newest.call(run())), newest.row().expires_at) == ("admitted", 0)


def test_a_hold_is_learned_from_the_dearest_of_the_last_16_calls(newest):
    terms = run(budget=20, holds="learned")
    holds = [served(newest, terms, cost) for cost in (0.2, *[0.04] * 17)]
    assert holds == [1, *[0.25] * 16, 0.05]
    assert served(newest, terms, 0.01, quote=2) == 0.1
    assert served(newest, terms, 0.01, admit={"model": "another"}) == 1


def test_a_new_run_starts_from_its_keys_figures_if_it_asks_and_is_not_strict(newest):
    served(newest, run("first", 20), 0.04)
    assert (
        served(newest, run("limit", 20), 0.04)
        == served(newest, run("strict", 20, holds="learned", mode="strict"), 0.04)
        == 1
    )
    newest.policy(default_holds="learned")
    assert served(newest, run("next", 20), 0.04) == 0.05


@pytest.mark.parametrize(
    "bill", [{"cost": 0}, {"cost": 0.01, "code": "caller_hung_up"}, {"cost": 0.01, "estimated": True}]
)
def test_nothing_is_learned_from_a_call_that_went_wrong(newest, bill):
    served(newest, run(budget=20, holds="learned"), **bill)
    assert served(newest, run(budget=20), 0.01) == 1


def test_a_verdict_has_the_runs_latest_counts_and_a_receipt_its_wait(newest):
    holder, waiter = newest.admit(run(), 1, model="m"), newest.admit(run(), 1, model="m")
    newest.wait(2)
    newest.settle(holder, 0.1, input_tokens=900, cache_read_tokens=800, request_size=3000)
    latest = newest.follow(c.Confirm, waiter).latest
    newest.settle(waiter, 0.1)
    assert (latest.input_tokens, latest.cache_read_tokens, latest.request_size) == (900, 800, 3000)
    assert [(r.waited_ms, r.detail) for r in newest.of_kind("served")] == [(0, {}), (2000, {"waited_for": "run"})]
