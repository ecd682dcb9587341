"""What each release stored opens whole: a data directory, and a cluster's topics and ClickHouse tables."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from runbreaker.log.kafka import adoption
from runbreaker.log.kafka.layout import OLDEST_SERVED
from runbreaker.log.kafka.settings import KafkaSettings, TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.schemas.levels import LEVEL
from tests.support.agents.agent import RUN_LINE, Agent, line_of
from tests.support.cluster import Cluster
from tests.support.deployment import checked
from tests.support.embedded import Embedded
from tests.support.processes import RUNBREAKER, eventually, run
from tests.support.tools.release import COMMITS

PATHS = ("/keys", "/members", "/policy", "/prices", "/org/caps", "/runs", "/runs/open/receipts", "/spend", "/audit")

pytestmark = pytest.mark.parametrize("level", COMMITS, ids=COMMITS.values())


def within(released, present):
    """Whether all that the release said is still said. Fields may be added."""
    if isinstance(released, dict):
        return all(name in present and within(value, present[name]) for name, value in released.items())
    if isinstance(released, list):
        return len(released) == len(present) and all(map(within, released, present))
    return released == present


class Stored:
    """An organization with a cap, a policy, a tripped run, an open one and a tool hold."""

    def __init__(self, deployment, provider):
        self.agent = agent = Agent(deployment.new_org(), provider)
        agent.change("PUT", "/org/caps/total", limit_usd="5", armed=True)
        agent.change("PATCH", "/policy", timezone="Asia/Tokyo")
        agent.chat(run="tripped", budget="0.01")
        agent.refused(run="tripped")
        hold = {"amount_usd": "0.5", "ttl_seconds": 3600}
        self.hold = checked(agent.post("/runbreaker/v1/holds", run="held", json=hold))["id"]
        agent.chat(run="open", budget="1", tags="team=a")
        agent.served("open")
        self.answers = {path: checked(agent.org.api("GET", path)) for path in PATHS}

    def check(self):
        agent, org = self.agent, self.agent.org
        # The adoption moves the default hold, and records that as the latest change.
        eventually(lambda: checked(org.api("GET", "/audit"))["data"][0]["actor"] == "operator")
        present = {path: checked(org.api("GET", path)) for path in PATHS}
        assert present["/audit"]["data"].pop(0)["kind"] == "policy_set"
        assert present["/policy"].pop("default_holds") == "watched"
        self.answers["/policy"].pop("default_holds", None)
        for founding in self.answers["/audit"]["data"][-2:]:  # by another organization's Owner, who is no longer named
            del founding["actor"], founding["actor_name"]
        for path, answer in self.answers.items():
            assert within(answer, present[path]), (path, answer, present[path])
        assert line_of(agent.refused(run="tripped", budget="9")) == RUN_LINE
        checked(agent.post(f"/runbreaker/v1/holds/{self.hold}/settle", run=None, json={"amount_usd": "0.25"}))
        agent.chat(run="open")
        assert [org.run(name)["spent_usd"] for name in ("held", "open")] == ["0.250000", "0.021000"]
        command(org.deployment, RUNBREAKER, "verify")


def open_to_others(folder):
    """What other users can reach in a folder that they may enter."""
    return [path.name for path in folder.iterdir() if path.stat().st_mode & 0o077]


def command(deployment, program, *arguments):
    result = run(*arguments, variables=deployment.variables, executable=program)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_data_directory_opens_whole_and_only_up_takes_it_from_the_release(tmp_path, provider, releases, level):
    up, released = Embedded(tmp_path, provider.environment()), releases(level).program

    def views(program):
        queries = ("SELECT * FROM receipts WHERE org_id != 'default' ORDER BY seq", "SELECT * FROM runs ORDER BY id")
        return [json.loads(command(up, program, "sql", "--json", query)) for query in queries]

    up.process.command[0] = released
    with up:
        stored = Stored(up, provider)
        beside = run("migrate", "--clickhouse", f"chdb://{up.data / 'history'}")
        if level < OLDEST_SERVED:
            assert (beside.returncode, "Traceback" in beside.stderr) == (1, False), beside.stderr
            assert "an earlier release and must be stopped" in beside.stderr
        else:
            assert beside.returncode == 0, beside.stderr
    rows = views(released)

    assert within(rows, views(RUNBREAKER))
    command(up, RUNBREAKER, "verify")
    command(up, RUNBREAKER, "rebuild")
    up.owner_token = command(up, RUNBREAKER, "owner").strip()

    with up:  # still the release
        checked(up.api("GET", "/me"))
        command(up, released, "verify")
        checked(up.api("POST", "/keys", json={"name": "just before the crash"}))
        up.process.kill()

    up.process.command[0] = RUNBREAKER
    with up:
        assert "just before the crash" in up.api("GET", "/keys").text
        stored.check()
        assert open_to_others(up.data) == []

    refused = run("up", variables=up.process.variables, executable=released)
    assert refused.returncode == 1
    assert "A later release of runbreaker wrote" in refused.stderr


def test_a_stopped_cluster_opens_whole(tmp_path, broker, provider, releases, level, monkeypatch):
    variables = provider.environment() | {"RUNBREAKER_PARTITIONS": 2}
    cluster = Cluster(tmp_path, broker, variables, edges=1, ledgers=1, program=releases(level).program)
    [worker], settings = cluster.ledgers, KafkaSettings(kafka=broker, topic_prefix=cluster.prefix)
    with cluster, ThreadPoolExecutor() as threads:
        stored, late = Stored(cluster, provider), Agent(cluster.new_org(), provider)
        if level < OLDEST_SERVED:
            for name, advice in ("migrate", "a console at 127.0.0.1 is running"), ("edge", "Run `runbreaker migrate`"):
                refused = run(name, variables=cluster.variables | {"RUNBREAKER_EDGE_PORT": 0})
                assert (refused.returncode, advice in refused.stderr) == (1, True), refused.stderr
        call = threads.submit(late.chat, gate=late.tag)
        eventually(lambda: late.seen)
        worker.stop()  # so the log ends with a settlement that the release never applied
        provider.release(late.tag)
        call.result()

    monkeypatch.setattr(adoption, "QUIET_SECONDS", 0)
    asyncio.run(migrate(settings, TopicSettings()))
    assert asyncio.run(adoption.lowest_level(settings)) == OLDEST_SERVED
    asyncio.run(adoption.adopt(settings))
    cluster.program = RUNBREAKER
    for process in cluster.processes:
        process.command[0] = RUNBREAKER
    with cluster:
        eventually(lambda: asyncio.run(adoption.lowest_level(settings)) == LEVEL)
        stored.check()
        assert late.costs() == [late.billed]
