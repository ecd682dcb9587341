"""A data directory that the release wrote, with its ledger's file and its ClickHouse tables."""

import json

from tests.support.agents.agent import RUN_LINE, Agent, line_of
from tests.support.deployment import checked
from tests.support.embedded import Embedded
from tests.support.processes import RUNBREAKER, run

PATHS = ("/keys", "/members", "/policy", "/prices", "/org/caps", "/runs", "/runs/open/receipts", "/spend", "/audit")


def within(released, present):
    """Whether all that the release said is still said. Fields may be added."""
    if isinstance(released, dict):
        return all(name in present and within(value, present[name]) for name, value in released.items())
    if isinstance(released, list):
        return len(released) == len(present) and all(map(within, released, present))
    return released == present


def test_it_opens_whole_and_only_up_takes_it_from_the_release(tmp_path, provider, release):
    up = Embedded(tmp_path, provider.environment())

    def command(program, *arguments):
        result = run(*arguments, variables=up.variables, executable=program)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def views(program):
        queries = ("SELECT * FROM receipts WHERE org_id != 'default' ORDER BY seq", "SELECT * FROM runs ORDER BY id")
        return [json.loads(command(program, "sql", "--json", query)) for query in queries]

    up.process.command[0] = release.program
    with up:
        agent = Agent(org := up.new_org(), provider)
        agent.change("PUT", "/org/caps/total", limit_usd="5", armed=True)
        agent.change("PATCH", "/policy", timezone="Asia/Tokyo")
        agent.chat(run="tripped", budget="0.01")
        agent.refused(run="tripped")
        hold = checked(agent.post("/runbreaker/v1/holds", run="held", json={"amount_usd": "0.5", "ttl_seconds": 3600}))
        agent.chat(run="open", budget="1", tags="team=a")
        agent.served("open")
    rows = views(release.program)

    assert within(rows, views(RUNBREAKER))
    command(RUNBREAKER, "verify")
    command(RUNBREAKER, "rebuild")
    up.owner_token = command(RUNBREAKER, "owner").strip()

    with up:  # still the release
        checked(up.api("GET", "/me"))
        command(release.program, "verify")
        answers = [checked(org.api("GET", path)) for path in PATHS]
        checked(up.api("POST", "/keys", json={"name": "just before the crash"}))
        up.process.kill()

    up.process.command[0] = RUNBREAKER
    with up:
        for path, answer in zip(PATHS, answers, strict=True):
            assert within(answer, present := checked(org.api("GET", path))), (path, answer, present)
        assert "just before the crash" in up.api("GET", "/keys").text
        assert line_of(agent.refused(run="tripped", budget="9")) == RUN_LINE
        checked(agent.post(f"/runbreaker/v1/holds/{hold['id']}/settle", run=None, json={"amount_usd": "0.25"}))
        agent.chat(run="open")
        assert [org.run(name)["spent_usd"] for name in ("held", "open")] == ["0.250000", "0.021000"]
        command(RUNBREAKER, "verify")

    refused = run("up", variables=up.process.variables, executable=release.program)
    assert refused.returncode == 1
    assert "A later release of runbreaker wrote" in refused.stderr
