"""The level that a cluster starts at, and an adoption with no process running. tests/compat has one under load."""

import pytest

from runbreaker.log.kafka import adoption
from runbreaker.log.kafka.adoption import adopt, lowest_level
from runbreaker.log.kafka.layout import OLDEST_SERVED, Topics
from runbreaker.log.kafka.settings import TopicSettings
from runbreaker.log.kafka.topics import migrate
from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.commands import AdoptRules, Commands, Finish
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.levels import LEVEL
from tests.support.kafka_records import NEWER_SCHEMA, read_all, write
from tests.support.processes import run
from tests.support.tools.release import COMMITS


async def adoptions(settings, partition, level=LEVEL):
    records = await read_all(settings, Topics(settings.topic_prefix).commands, partition)
    return [
        each.offset for each in records if each.headers and AdoptRules(level) in COMMANDS.decode(each.value).commands
    ]


async def test_a_new_cluster_starts_at_the_newest_level(settings):
    for _ in range(2):
        await migrate(settings, TopicSettings(partitions=2))
    assert (await lowest_level(settings), await adopt(settings)) == (LEVEL, True)
    assert [await adoptions(settings, partition) for partition in range(2)] == [[0], [0]]


@pytest.mark.parametrize("level", COMMITS, ids=COMMITS.values())
async def test_an_older_writer_holds_the_next_level_back_until_it_has_been_quiet(
    settings, releases, level, monkeypatch
):
    variables = {"RUNBREAKER_KAFKA": settings.kafka, "RUNBREAKER_TOPIC_PREFIX": settings.topic_prefix}
    assert run("migrate", "--partitions", 2, variables=variables, executable=releases(level).program).returncode == 0
    topic = Topics(settings.topic_prefix).commands
    record = Commands("abc", 0, [Finish(org_id="o", key_id="k", run_id="r")])
    for value in b"junk", NEWER_SCHEMA, COMMANDS.encode(record, level):
        await write(settings, topic, value, 1)

    async def upgrade():
        """`migrate` leaves a level that is no longer served. Any other is left only when asked."""
        await (migrate(settings, TopicSettings()) if level < OLDEST_SERVED else adopt(settings))

    with pytest.raises(SetupError, match=r"release: the sender abc on an unknown host wrote \d+ s ago\. .*top them"):
        await upgrade()
    assert await adoptions(settings, 0, level + 1) == []

    monkeypatch.setattr(adoption, "QUIET_SECONDS", 0)
    await upgrade()
    await migrate(settings, TopicSettings())
    assert [len(await adoptions(settings, partition, level + 1)) for partition in range(2)] == [1, 1]
    assert await lowest_level(settings) == OLDEST_SERVED  # no worker has applied anything
    assert await adopt(settings) is False
