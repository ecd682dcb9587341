"""A run's budget, as the user of an SDK meets it."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from tests.support.agents.agent import EIGHTIETH, RUN_LINE, C, line_of
from tests.support.processes import eventually


def test_a_runaway_is_stopped_at_its_line_for_good_while_its_sibling_goes_on(agent):
    spent = [agent.chat(run="runaway", budget="0.03", ttl="600")["x-runbreaker-call-cost"] for _ in range(3)]
    assert spent == ["0.010500"] * 3
    error = agent.refused(run="runaway", budget="0.03")
    assert line_of(error) == RUN_LINE
    assert error.response.json() == {
        "error": {
            "message": "Run budget reached. This run is stopped for good; start a new run to continue.",
            "type": "insufficient_quota",
            "param": None,
            "code": "budget_exceeded",
        }
    }
    assert line_of(agent.refused(run="runaway", budget="20")) == RUN_LINE
    assert agent.chat(run="sibling", budget="0.03")["x-runbreaker-run-spent"] == "0.000000"

    agent.org.receipts("runaway", "refused", 2)
    receipts = agent.org.receipts("runaway")
    assert [receipt["kind"] for receipt in receipts if receipt["kind"] != "warned"] == [
        *("opened", "served", "served", "served", "tripped", "refused", "refused")
    ]
    assert sum(Decimal(receipt["cost_usd"]) for receipt in receipts) == 3 * C
    assert agent.org.run("runaway")["state"] == "tripped"


def test_of_64_parallel_calls_exactly_4_reach_the_provider(agent):
    statuses = agent.statuses(64, EIGHTIETH, budget="0.05", output_tokens=1000, delay=1)
    assert statuses == [200] * 4 + [402] * 60
    assert len(agent.seen) == 4
    assert Decimal(agent.org.run("r")["spent_usd"]) == agent.billed == Decimal("0.05")


def test_twenty_parallel_calls_with_large_holds_and_small_costs_are_all_served(agent):
    assert agent.statuses(20, {"max_tokens": 16_000}, budget="0.5", delay=0.05) == [200] * 20
    assert sum(agent.costs(count=20)) == 20 * C
    assert agent.org.run("r")["state"] == "open"


def test_the_sum_in_clickhouse_is_what_the_provider_billed(agent, deployment):
    for number in range(12):
        how = {"run": f"r{number % 3}" if number % 4 else None, "cached_tokens": 70 * number}
        fields = {"model": ("m", "gpt-4o", "gpt-4o-mini")[number % 3], "stream": bool(number % 2)}
        reply = agent.openai(**how, output_tokens=7 + number).chat.completions.create(messages=[], **fields)
        assert list(reply)
    query = f"SELECT toString(sum(cost_usd)) AS cost FROM runbreaker.receipts WHERE org_id = '{agent.org.id}'"

    def agrees():
        answer = deployment.command("sql", "--json", query)
        assert answer.returncode == 0, answer.stderr
        rows = json.loads(answer.stdout)
        assert Decimal((rows[0] if isinstance(rows, list) else rows)["cost"]) == agent.billed > 0
        return True

    eventually(agrees)


def test_strict_never_passes_its_budget_and_uses_nearly_all_of_it(agent):
    while 402 not in (statuses := agent.statuses(64, EIGHTIETH, budget="1", mode="strict", output_tokens=1000)):
        assert statuses == [200] * 64
    assert set(statuses) == {200, 402}
    run = agent.org.run("r")
    assert Decimal("0.95") <= agent.billed == Decimal(run["spent_usd"]) <= 1
    assert run["state"] == "tripped"


def test_strict_lowers_the_output_limit_to_fit_and_refuses_what_has_no_ceiling(agent):
    headers = agent.chat({"max_tokens": 100_000}, budget="0.05", mode="strict", output_tokens=100_000)
    assert 256 <= int(headers["x-runbreaker-output-limit"]) == agent.seen[0].json["max_tokens"] < 100_000
    assert Decimal(headers["x-runbreaker-call-cost"]) <= Decimal("0.05")
    error = agent.refused({"web_search_options": {}}, run="searching", mode="strict")
    assert (error.status_code, error.code) == (400, "unbounded_request")
    assert "web_search_options" in error.message


def test_loose_never_waits_and_stops_once_the_money_is_spent(agent):
    def release_when_all_have_come():
        eventually(lambda: len(agent.seen) == 8)
        agent.provider.release(agent.tag)

    with ThreadPoolExecutor() as threads:
        threads.submit(release_when_all_have_come)
        assert agent.statuses(8, budget="0.01", mode="loose", gate=agent.tag) == [200] * 8
    assert line_of(agent.refused()) == RUN_LINE


def test_a_caller_can_only_tighten_a_budget(agent):
    def budget_after(**how):
        headers = agent.chat(**how)
        return headers["x-recovea-run-budget-effective"], headers.get("x-recovea-run-clamp-reason")

    assert budget_after(budget="2") == ("2.000000", None)
    assert budget_after(budget="3") == ("2.000000", "already_open")
    assert budget_after(budget="1") == budget_after() == ("1.000000", None)
    assert budget_after(budget="0.5", key=agent.org.new_key()[1]) == ("1.000000", None)
    assert budget_after(run="default") == ("25.000000", None)
    assert budget_after(run="huge", budget="9" * 30) == ("25.000000", "policy_max")


def test_an_approval_raises_a_run_that_the_threshold_cut(agent):
    assert agent.chat(budget="100")["x-recovea-run-budget-effective"] == "25.000000"
    agent.change("POST", "/approvals", run_id="r", budget_usd="500")
    headers = agent.chat(budget="100")
    assert (headers["x-recovea-run-budget-effective"], headers.get("x-recovea-run-clamp-reason")) == (
        "100.000000",
        None,
    )


def test_sub_runs_count_against_their_parent_and_are_refused_with_it(agent):
    agent.chat(run="parent", budget="0.03")
    assert agent.chat(run="a", parent="parent", budget="1")["x-recovea-run-clamp-reason"] == "parent_run"
    agent.chat(run="b", parent="parent")
    assert line_of(agent.refused(run="a")) == line_of(agent.refused(run="new", parent="parent")) == RUN_LINE
    assert Decimal(agent.org.run("parent")["spent_usd"]) == 3 * C
    assert agent.org.run("a")["parent_id"] == "parent"
    assert agent.refused(run="orphan", parent="nobody").code == "invalid_run_parent"


def test_a_stopped_or_finished_run_is_refused_with_no_line(agent):
    agent.chat(run="stopped"), agent.chat(run="finished")
    agent.change("POST", "/runs/stopped/stop")
    assert agent.post("/runbreaker/v1/runs/finished/finish").json()["state"] == "finished"
    for run in "stopped", "finished":
        assert line_of(agent.refused(run=run)) == (402, "run_stopped", None, None)


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ({"run": "a b"}, "invalid_run_id"),
        ({"run": None, "budget": "1"}, "invalid_run_id"),
        ({"budget": "1e3"}, "invalid_run_budget"),
        ({"ttl": "59"}, "invalid_run_ttl"),
    ],
)
def test_a_bad_run_header_is_refused(agent, how, code):
    error = agent.refused(**how)
    assert (error.status_code, error.type, error.code) == (400, "invalid_request_error", code)


def test_tags_are_layered_and_the_keys_win(agent):
    key = agent.org.new_key(tags={"team": "search"})[1]
    agent.chat(key=key, tags="team=ads,customer=acme,step=open")
    agent.served()
    agent.chat(key=key, tags="step=next")
    assert agent.served(count=2)[1]["tags"] == {"team": "search", "customer": "acme", "step": "next"}


def test_tools_and_calls_share_one_budget_on_any_edge(agent):
    once = {"idempotency-key": "image-1"}
    holds = [agent.post("/runbreaker/v1/holds", once, budget="0.05", json={"amount_usd": "0.04"}) for _ in range(2)]
    assert holds[0].json()["id"] == holds[1].json()["id"]
    agent.chat()
    assert agent.post(f"/runbreaker/v1/holds/{holds[0].json()['id']}/settle", json={"amount_usd": "0.03"}).is_success
    assert agent.post("/runbreaker/v1/check").status_code == 200
    agent.post("/runbreaker/v1/charges", json={"amount_usd": "0.0095", "label": "search"})
    assert agent.post("/runbreaker/v1/check").status_code == 402
    assert agent.org.run("r")["spent_usd"] == "0.050000"


def test_a_run_id_is_scoped_to_its_organization(agent, deployment):
    assert line_of(agent.refused(budget="0")) == RUN_LINE
    assert agent.chat(key=deployment.new_org().key)["x-recovea-run-budget-effective"] == "25.000000"
