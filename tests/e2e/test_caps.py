"""Keys, and the caps on keys and organizations, as the user of an SDK meets them."""

from tests.support.agents.agent import RUN_LINE, line_of
from tests.support.deployment import checked
from tests.support.processes import eventually


def test_a_cap_refuses_by_scope_and_window_without_tripping_the_run(agent):
    cap = f"/keys/{agent.org.key_id}/caps/month"
    agent.change("PUT", cap, limit_usd="0.02", armed=True)
    agent.chat(run="nightly-7"), agent.chat(run=None)
    error = agent.refused(run="nightly-7")
    assert line_of(error) == line_of(agent.refused(run=None)) == (402, "budget_exceeded", "key", "month")
    assert "month" in error.message
    assert "nightly-7" not in error.message

    agent.chat(run=None, key=agent.org.new_key()[1])
    agent.change("PUT", cap, limit_usd="1", armed=True)
    assert agent.chat(run="nightly-7")["x-runbreaker-run-spent"] == "0.010500"


def test_of_several_lines_the_run_comes_first_and_then_the_key(agent):
    agent.change("PUT", "/org/caps/total", limit_usd="0.01", armed=True)
    assert agent.chat(budget="1")["x-recovea-run-clamp-reason"] == "org_cap"
    assert line_of(agent.refused(run="other")) == (402, "budget_exceeded", "org", "total")
    agent.change("PUT", f"/keys/{agent.org.key_id}/caps/total", limit_usd="0.005", armed=True)
    assert line_of(agent.refused(run="other")) == (402, "budget_exceeded", "key", "total")
    assert line_of(agent.refused()) == RUN_LINE


def test_a_cap_holds_across_parallel_calls_on_every_edge(agent):
    agent.change("PUT", "/org/caps/total", limit_usd="0.0315", armed=True)
    assert agent.statuses(16, run=None, delay=0.2) == [200] * 3 + [402] * 13


def test_a_shadow_cap_records_what_it_would_refuse_and_refuses_nothing(agent):
    agent.change("PUT", "/org/caps/day", limit_usd="0", armed=False)
    agent.chat(), agent.chat(run=None)
    assert agent.org.receipts("r", "would_refuse")[0]["detail"]["window"] == "day"


def test_a_cap_does_not_stop_a_free_model(agent):
    agent.change("PUT", "/prices/local", input_per_mtok="0", output_per_mtok="0")
    agent.change("PUT", "/org/caps/day", limit_usd="0", armed=True)
    assert agent.chat({"model": "local"}, run=None)["x-runbreaker-call-cost"] == "0.000000"


def test_a_fallback_price_serves_an_unlisted_model_as_an_estimate(agent):
    agent.change("PATCH", "/policy", fallback_price={"input_per_mtok": "1", "output_per_mtok": "2"})
    assert agent.chat({"model": "unlisted"})["x-runbreaker-call-cost"] == "0.002000"
    assert agent.served()[0]["estimated"]


def test_a_new_key_works_at_once_and_a_revoked_one_stops_at_once(agent):
    key = checked(agent.org.api("POST", "/keys", json={"name": "careful", "require_run": True}))
    for _ in agent.org.edges:
        agent.chat(key=key["secret"])
    assert agent.refused(key=key["secret"], run=None).code == "run_required"
    assert agent.org.api("DELETE", f"/keys/{key['id']}").is_success
    for _ in agent.org.edges:
        assert line_of(agent.refused(key=key["secret"])) == (401, "invalid_api_key", None, None)


def test_an_estimate_is_corrected_by_a_new_receipt(agent):
    call_id = agent.chat(usage=False)["x-runbreaker-call-id"]
    assert agent.served()[0]["estimated"]
    agent.change("POST", f"/calls/{call_id}/correct", cost_usd="0.0105")
    assert agent.org.receipts("r", "corrected")[0]["cost_usd"].startswith("-")
    eventually(lambda: agent.org.run("r")["spent_usd"] == "0.010500")
