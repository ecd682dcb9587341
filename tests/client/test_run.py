"""Run and AsyncRun against a real edge."""

import asyncio
import socket
from datetime import timedelta
from decimal import Decimal

import pytest
import trustme

from runbreaker.client import AsyncRun, BudgetExceeded, BudgetUnverifiable, InvalidRequest, RunStopped, transport
from tests.client.relay import relay
from tests.support.deployment import checked
from tests.support.processes import eventually


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(transport, "_RETRY_SECONDS", 0.01)


def test_a_block_opens_the_run_and_finishes_it(new_run):
    with new_run(budget=100, ttl=120, mode="strict", tags={"team": "search"}) as run:
        run.charge(0.1 + 0.2, "search")
        run.charge("0.0000000001")
        assert run.status().state == "open"
    status = run.status()
    assert (status.state, status.mode, status.parent_id, status.tags) == (
        "finished",
        "strict",
        None,
        {"team": "search"},
    )
    assert (status.budget, status.spent, status.remaining) == (25, Decimal("0.300000001"), Decimal("24.699999999"))
    assert status.expires_at - status.opened_at == timedelta(seconds=120)
    with pytest.raises(RunStopped):
        run.check()


def test_a_block_that_fails_is_no_success_and_one_that_crosses_the_line_at_its_end_is_no_error(new_run):
    with pytest.raises(KeyError), new_run(budget=1) as run:
        raise KeyError
    assert run.status().state == "open"
    with run:
        run.charge(2)
    assert (run.status().state, run.status().remaining) == ("tripped", 0)


def test_a_hold_costs_its_amount_unless_the_block_says_otherwise(new_run):
    run = new_run(budget=1)
    with run.hold("0.1", "whole", ttl=timedelta(minutes=5)):
        assert run.status().held == Decimal("0.1")
    with run.hold("0.5", "settled") as hold:
        hold.settle("0.02")
    with run.hold("0.5", "released") as hold:
        hold.release()
    with pytest.raises(KeyError), run.hold("0.003", "failed"):
        raise KeyError
    assert (run.status().spent, run.status().held) == (Decimal("0.123"), 0)


def test_a_tool_does_not_run_past_the_line_but_a_charge_is_still_taken(new_run):
    run, tools_run = new_run(budget="0.10"), 0
    with pytest.raises(BudgetExceeded, match="more than is left") as refusal:
        while tools_run < 10:
            with run.hold("0.04"):
                tools_run += 1
    run.charge(1)
    assert (tools_run, refusal.value.scope, refusal.value.window, run.status().spent) == (
        2,
        "run",
        "run",
        Decimal("1.08"),
    )


def test_a_cap_is_named(new_run, org):
    checked(org.api("PUT", "/org/caps/day", json={"limit_usd": "0", "armed": True}))
    with pytest.raises(BudgetExceeded) as refusal:
        new_run().check()
    assert (refusal.value.scope, refusal.value.window) == ("org", "day")


def test_a_sub_run_opens_its_parent_and_spends_its_budget(new_run):
    parent = new_run(budget=1, tags={"team": "search"})
    first, second = parent.sub_run(tags={"part": "1"}), parent.sub_run(budget="0.5")
    first.charge(1)
    assert (first.status().parent_id, first.status().tags) == (parent.id, {"team": "search", "part": "1"})
    assert parent.status().spent == 1
    with pytest.raises(BudgetExceeded):
        second.check()


def test_any_id_is_text_in_a_path(new_run):
    for run_id in "..", "a/finish", "a%2Fb?c#d", "<script>":
        with new_run(run_id) as run:
            assert (run.status().id, run.status().state) == (run_id, "open")
        assert run.status().state == "finished"


def test_a_wrong_request_says_what_is_wrong(new_run, org):
    for run, code, words in [
        (new_run(key="wrong"), "invalid_api_key", "key"),
        (new_run(ttl=5), "invalid_run_ttl", "60"),
        (new_run(parent="nobody"), "invalid_run_parent", "no run"),
        (new_run(url=org.deployment.console), "", "Is that its address"),
    ]:
        with pytest.raises(InvalidRequest, match=words) as error:
            run.check()
        assert error.value.code == code


def test_a_retry_after_a_lost_reply_has_no_second_effect(new_run, org):
    with relay(org.edges[0], losses=[True, True, False] * 3) as lossy:
        run = new_run(url=lossy.url)
        run.charge("0.1")
        with run.hold("0.5") as hold:
            hold.settle("0.02")
        assert lossy.requests == 9
        assert (run.status().spent, run.status().held) == (Decimal("0.12"), 0)


def test_an_idempotency_key_of_ones_own_works_across_objects(new_run):
    for _ in range(2):
        new_run("job").charge(1, idempotency_key="invoice 7")
    with pytest.raises(InvalidRequest, match="Idempotency-Key"):
        new_run("job").charge(2, idempotency_key="invoice 7")
    assert new_run("job").status().spent == 1


def test_finished_work_is_not_lost_to_an_edge_that_went_away(new_run, org, caplog):
    with relay(org.edges[0], losses=[False, False, True, True]) as lossy, new_run(url=lossy.url, retries=0) as run:
        with run.hold(1):
            pass
        assert "not settled" in caplog.text
    assert "not finished" in caplog.text


@pytest.mark.parametrize("listens", [False, True])
def test_it_fails_closed_when_the_edge_is_down_or_silent(new_run, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        run = new_run(url=f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
        with pytest.raises(BudgetUnverifiable, match="No answer from the edge"), run.hold(1):
            pytest.fail("the tool ran")


def test_a_wait_that_ran_out_is_not_retried(new_run, org):
    checked(org.api("PATCH", "/policy", json={"max_wait_seconds": 0}))
    with new_run("full", budget=1).hold(1), relay(org.edges[0]) as counting:
        with pytest.raises(BudgetUnverifiable) as refusal:
            new_run("full", url=counting.url).check()
        assert (refusal.value.code, counting.requests) == ("budget_busy", 1)


def test_https_verifies_the_certificate(new_run, org, monkeypatch, request):
    authority = trustme.CA()
    request.addfinalizer(transport._tls.cache_clear)
    with relay(org.edges[0], certificate=authority.issue_cert("127.0.0.1")) as secure:
        with pytest.raises(BudgetUnverifiable, match="certificate"):
            new_run(url=secure.url, retries=0).check()
        with authority.cert_pem.tempfile() as path:
            monkeypatch.setenv("SSL_CERT_FILE", path)
            transport._tls.cache_clear()
            with new_run(url=secure.url) as run:
                assert run.status().state == "open"


async def test_more_holds_than_a_pool_has_threads_may_wait_at_once(org):
    run = AsyncRun(budget="1.5", url=org.edges[0], key=org.key)

    async def tool():
        async with run.hold(1) as hold:
            await hold.settle("0.01")

    await asyncio.gather(*(tool() for _ in range(50)))
    assert (await run.status()).spent == Decimal("0.5")


async def test_cancelling_a_task_withdraws_its_waiting_hold(org):
    checked(org.api("PUT", "/org/caps/total", json={"limit_usd": "100", "armed": True}))
    run = AsyncRun(budget=1, url=org.edges[0], key=org.key)

    async def until_waiting(number):
        await asyncio.to_thread(eventually, lambda: checked(org.api("GET", "/org/caps/total"))["waiting"] == number)

    async with run.hold(1) as hold:
        waiter = asyncio.create_task(run.hold(1).__aenter__())
        await until_waiting(1)
        waiter.cancel()
        await until_waiting(0)
        await hold.release()
    assert (await run.status()).held == 0
