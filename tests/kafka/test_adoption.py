"""The level that a cluster starts at, and an adoption with no process running. tests/compat has one under load."""

import pytest

from runbreaker.log.kafka import adoption
from runbreaker.log.kafka.adoption import adopt, lowest_level
from runbreaker.log.kafka.layout import Topics
from runbreaker.log.kafka.settings import TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.commands import AdoptRules, Commands, Finish
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.levels import LEVEL
from tests.support.kafka_records import NEWER_SCHEMA, read_all, write
from tests.support.processes import run


async def adoptions(settings, partition):
    records = await read_all(settings, Topics(settings.topic_prefix).commands, partition)
    return [
        each.offset for each in records if each.headers and AdoptRules(LEVEL) in COMMANDS.decode(each.value).commands
    ]


async def test_a_new_cluster_starts_at_the_newest_level(settings):
    for _ in range(2):
        await migrate(settings, TopicSettings(partitions=2))
    assert (await lowest_level(settings), await adopt(settings)) == (LEVEL, True)
    assert [await adoptions(settings, partition) for partition in range(2)] == [[0], [0]]


async def test_an_older_writer_holds_the_adoption_back_until_it_has_been_quiet(settings, release, monkeypatch):
    variables = {"RUNBREAKER_KAFKA": settings.kafka, "RUNBREAKER_TOPIC_PREFIX": settings.topic_prefix}
    assert run("migrate", "--partitions", 2, variables=variables, executable=release.program).returncode == 0
    topic, record = (
        Topics(settings.topic_prefix).commands,
        Commands("abc", 0, [Finish(org_id="o", key_id="k", run_id="r")]),
    )
    for value in b"junk", NEWER_SCHEMA, COMMANDS.encode(record, 1):
        await write(settings, topic, value, 1)

    with pytest.raises(SetupError, match=r"older release: an edge \(sender abc\) wrote \d+ s ago\. Upgrade"):
        await adopt(settings)
    assert (await lowest_level(settings), await adoptions(settings, 0)) == (1, [])

    monkeypatch.setattr(adoption, "QUIET_SECONDS", 0)
    assert await adopt(settings) is False  # no worker has applied it
    assert [len(await adoptions(settings, partition)) for partition in range(2)] == [1, 1]
