"""Several users of one directory: the ledger passes from one to the next, and no answer is lost on the way."""

import asyncio

import pytest

from runbreaker.log.embedded.host import Host
from runbreaker.log.embedded.shared import SharedLog
from runbreaker.log.link import Link
from runbreaker.log.unclaimed import UNCLAIMED_OWNER
from runbreaker.schemas.commands import Commands, CreateOrg, Inspect


def create_org(**fields):
    return CreateOrg(org_id="default", actor="operator", name="default", owner=UNCLAIMED_OWNER, **fields)


@pytest.mark.parametrize("turns", range(0, 40, 8))
async def test_a_command_under_way_is_answered_when_its_host_stops(tmp_path, turns):
    hosting, other = Link(SharedLog(tmp_path)), Link(SharedLog(tmp_path))
    await hosting.start()
    await other.start()
    await other.change(create_org())
    stopped = asyncio.Event()

    async def keep_asking():
        while not stopped.is_set():
            await other.ask(Inspect(org_id="default"))
        return await other.ask(Inspect(org_id="default"))

    asking = asyncio.create_task(keep_asking())
    for _ in range(turns):
        await asyncio.sleep(0)
    await hosting.stop()
    stopped.set()
    assert (await asking).seq > 0
    await other.stop()


async def test_an_answer_that_a_killed_host_never_sent_comes_from_the_next(tmp_path, monkeypatch):
    killed = Host(tmp_path)
    monkeypatch.setattr(killed, "checkpoint", lambda: None)
    await killed.start()
    await killed.append(Commands("waiting", 0, [create_org(counter=1)]))
    await killed.stop()

    log, answers = SharedLog(tmp_path), asyncio.Queue()
    await log.start("waiting", 0, lambda _, given: answers.put_nowait(given))
    assert [(each.counter, each.error) for each in await answers.get()] == [(1, "")]
    await log.stop()
