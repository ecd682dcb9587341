"""Calls under no run and no cap, at the moments when the log is most likely to miss one."""

import json
import signal
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from decimal import Decimal

import httpx

from infra.local.kafka import LocalKafka
from tests.faults.disk import FileLimit
from tests.support.cluster import Cluster
from tests.support.deployment import http
from tests.support.embedded import Embedded
from tests.support.processes import eventually
from tests.support.standins.provider import PATHS, behave, call_c

QUICK_REFUSALS = {"RUNBREAKER_LEDGER_WAIT_SECONDS": 2}


def call(org, tag):
    headers = {"Authorization": f"Bearer {org.key}", "x-runbreaker-tags": f"call={tag}"} | behave(tag=tag)
    with suppress(httpx.TransportError):
        return http.post(org.edges[0] + PATHS["chat"], json=call_c(), headers=headers).status_code


def at_once(org, name, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda number: call(org, f"{org.id}-{name}-{number}"), range(count)))


def check_receipts(deployment, org, provider, answered):
    """Every billed call has one, and an answered call's is exact."""
    billed = {seen.tag: Decimal(seen.cost) / 10**9 for seen in provider.requests if str(seen.tag).startswith(org.id)}
    query = (
        f"SELECT tags['call'] AS tag, cost_usd, estimated FROM receipts WHERE org_id = '{org.id}' AND kind = 'served'"
    )

    def receipted():
        rows = {
            row["tag"]: row
            for row in json.loads(deployment.command("sql", "--json", query).stdout, parse_float=Decimal)
        }
        return rows if rows.keys() >= billed.keys() else time.sleep(5)  # until a dead edge's lease has lapsed

    rows = eventually(receipted, 180)
    assert answered
    assert {tag: (Decimal(rows[tag]["cost_usd"]), rows[tag]["estimated"]) for tag in answered} == {
        tag: (billed[tag], False) for tag in answered
    }


def test_up_on_a_full_disk_and_killed_as_the_first_of_many_calls_is_sent_or_answered(tmp_path, provider):
    with Embedded(tmp_path, provider.environment() | QUICK_REFUSALS) as up, ThreadPoolExecutor(32) as threads:
        org, answered = up.new_org(), set()

        def restart():
            up.process.kill()
            up.process.start().wait_until_ready()

        FileLimit().fill(up.process.pid)
        assert at_once(org, "full", 20) == [503] * 20
        assert not [seen for seen in provider.requests if str(seen.tag).startswith(org.id)]
        restart()

        for turn, moment in enumerate(["sent", "answered"] * 2):
            before = len(provider.requests)
            calls = {(tag := f"{org.id}-{turn}-{number}"): threads.submit(call, org, tag) for number in range(32)}
            while len(provider.requests) == before and not all(each.done() for each in calls.values()):
                time.sleep(0.0005)
            if moment == "answered":
                wait(calls.values(), return_when=FIRST_COMPLETED)
            up.process.kill()
            answered |= {tag for tag, each in calls.items() if each.result() == 200}
            restart()
        check_receipts(up, org, provider, answered)


def test_an_edge_that_is_killed_while_its_broker_is_frozen(tmp_path, provider):
    kafka = LocalKafka(tmp_path / "kafka")
    kafka.start()
    variables = provider.environment() | QUICK_REFUSALS | {"RUNBREAKER_PARTITIONS": 1}
    try:
        with Cluster(tmp_path, kafka.bootstrap, variables, edges=1, ledgers=1) as cluster:
            org, [edge] = cluster.new_org(), cluster.edge_processes
            assert at_once(org, "before", 10) == [200] * 10
            kafka.brokers[0].process.send_signal(signal.SIGSTOP)
            frozen = at_once(org, "frozen", 40)
            edge.kill()
            kafka.brokers[0].process.send_signal(signal.SIGCONT)
            assert frozen == [503] * 40
            assert sum(str(seen.tag).startswith(org.id) for seen in provider.requests) == 10
            check_receipts(cluster, org, provider, {f"{org.id}-before-{number}" for number in range(10)})
    finally:
        kafka.kill()
