"""What each released format stored still opens whole. The dumps in released/ never change.

Kafka's changelogs hold the same rows as this file does, so this guards them too.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from runbreaker.log.embedded.feed import EmbeddedFeed
from runbreaker.log.embedded.host import Host
from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Done
from runbreaker.schemas.events import chain_hash


async def test_format_1(tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite3")) as db:
        db.executescript((Path(__file__).parent / "released/1.sql").read_text())
    host, answers = Host(tmp_path, clock=lambda: 1_800_000_001), []
    await host.start()
    await host.log().start("edge", 0, lambda _, more: answers.extend(more))
    key = {"org_id": "o", "key_id": "k"}
    commands = [
        c.Charge(counter=8, **key, run=c.RunTerms("tripped"), amount=10),  # a repeat, by its counter
        c.Charge(counter=20, **key, run=c.RunTerms("tripped"), amount=10, idempotency_key="i", request_hash="h"),
        c.Correct(counter=21, org_id="o", actor="m", call_id="edge-9", cost=12),
        c.SettleHold(counter=22, **key, response_id="resp", bill=c.Bill(3)),
        c.SettleHold(counter=23, **key, hold_id="edge-11", bill=c.Bill(40)),
        c.Check(counter=24, **key, run=c.RunTerms("approved", 30 * 10**9)),
        c.Inspect(counter=25, org_id="o", run_ids=["tripped", "open", "child", "late"]),
    ]
    await host.append(c.Commands("edge", 0, commands))
    await host.stop()

    by_counter = {answer.counter: answer for answer in answers}
    assert [by_counter[counter] for counter in (21, 22, 23)] == [Done(21), Done(22), Done(23)]
    assert (by_counter[12].outcome, by_counter[20].call_id) == ("offered", "edge-8")
    assert by_counter[24].run_budget == 30 * 10**9
    report, org = by_counter[25], host.directory.orgs["o"]
    assert [(run.state, run.spent) for run in report.runs] == [("tripped", 10), ("open", 55), ("open", 3), ("open", 7)]
    assert [(row.cap.limit, row.spent, row.held) for row in report.caps] == [(1000, 72, 1)]
    assert (org.entry.policy.timezone, org.prices["m"].output, list(org.webhooks)) == ("Europe/Berlin", 15, ["w"])
    assert host.directory.key("secret").id == "k"

    feed, head = EmbeddedFeed(tmp_path, None), ""
    await feed.start()
    for events in await feed.poll(0):
        for receipt in events.receipts:
            head = chain_hash(head, receipt)
    await feed.stop()
    assert head == report.hash
