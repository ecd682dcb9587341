"""`runbreaker migrate`."""

import asyncio

import click
from pydantic import Field

from runbreaker.history.settings import HistorySettings
from runbreaker.log.kafka.settings import KafkaSettings, TopicSettings
from runbreaker.runtime.logs import set_up_logging
from runbreaker.runtime.settings import LogSettings, with_settings
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.levels import LEVEL


class TableSettings(HistorySettings):
    clickhouse_replicated: bool = Field(
        False, description="Make ClickHouse's tables replicated. Run the first migrate against each replica."
    )


@click.command("migrate")
@click.option("--adopt", is_flag=True, help="Adopt this release's level, once every process runs it. This is for good.")
@with_settings(kafka=KafkaSettings, topics=TopicSettings, history=TableSettings, logs=LogSettings)
def command(
    kafka: KafkaSettings, topics: TopicSettings, history: TableSettings, logs: LogSettings, adopt: bool
) -> None:
    """Create or upgrade the Kafka topics and the ClickHouse tables. Safe to repeat.

    The number of partitions is fixed by the first run. With only one of --kafka and --clickhouse, the other is left.

    To upgrade a cluster, run this, then replace every process, and then run it with --adopt. Until then any process
    can be rolled back, and what is new in the release is refused.

    \b
    Example:
      runbreaker migrate --kafka localhost:9092 --clickhouse http://localhost:8123
    """
    set_up_logging(logs)
    if kafka.kafka is None and history.clickhouse is None:
        raise SetupError(
            "Give RUNBREAKER_KAFKA (--kafka) and RUNBREAKER_CLICKHOUSE (--clickhouse). `up` needs neither."
        )
    if adopt and kafka.kafka is None:
        raise SetupError("--adopt needs RUNBREAKER_KAFKA (--kafka). `up` adopts by itself, when it starts.")
    click.echo(f"Kafka: {'not set, left alone' if kafka.kafka is None else asyncio.run(_topics(kafka, topics))}.")
    click.echo(f"ClickHouse: {'not set, left alone' if history.clickhouse is None else asyncio.run(_tables(history))}.")
    if kafka.kafka is not None:
        click.echo(f"Level: {asyncio.run(_adopt(kafka) if adopt else _level(kafka))}.")


async def _topics(kafka: KafkaSettings, topics: TopicSettings) -> str:
    from runbreaker.log.kafka.topics import migrate

    layout = await migrate(kafka, topics)
    return f"the topics {kafka.topic_prefix}.* are ready, with {layout.partitions} partitions"


async def _tables(history: TableSettings) -> str:
    from runbreaker.history.access import open_history
    from runbreaker.history.migrations import migrate

    async with open_history(history, create=True) as database:
        applied = await migrate(database, replicated=history.clickhouse_replicated)
    return f"applied {', '.join(applied)}" if applied else "the tables are up to date"


async def _level(kafka: KafkaSettings) -> str:
    from runbreaker.log.kafka.adoption import lowest_level

    try:
        level = await lowest_level(kafka)
    except SetupError as error:  # an account that may only manage the topics has still done its job
        return f"unknown. {error}"
    if level >= LEVEL:
        return f"{level}, the newest"
    return f"{level}. An adoption is due: once every process runs this release, run `runbreaker migrate --adopt`"


async def _adopt(kafka: KafkaSettings) -> str:
    from runbreaker.log.kafka.adoption import adopt

    if await adopt(kafka):
        return f"{LEVEL}, adopted"
    return f"the adoption of {LEVEL} is in the log, and takes effect when a ledger worker has read that far"
