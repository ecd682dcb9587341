"""`runbreaker migrate`."""

import asyncio

import click

from runbreaker.cli.logs import set_up_logging
from runbreaker.cli.settings import LogSettings, with_settings
from runbreaker.history.settings import HistorySettings
from runbreaker.log.kafka.settings import KafkaSettings, TopicSettings
from runbreaker.schemas.errors import SetupError


@click.command("migrate")
@with_settings(kafka=KafkaSettings, topics=TopicSettings, history=HistorySettings, logs=LogSettings)
def command(kafka: KafkaSettings, topics: TopicSettings, history: HistorySettings, logs: LogSettings) -> None:
    """Create or upgrade the Kafka topics and the ClickHouse tables. Safe to repeat.

    The number of partitions is fixed by the first run. With only one of --kafka and --clickhouse, the other is left.

    \b
    Example:
      runbreaker migrate --kafka localhost:9092 --clickhouse http://localhost:8123
    """
    set_up_logging(logs)
    if kafka.kafka is None and history.clickhouse is None:
        raise SetupError(
            "Give RUNBREAKER_KAFKA (--kafka) and RUNBREAKER_CLICKHOUSE (--clickhouse). `up` needs neither."
        )
    click.echo(f"Kafka: {'not set, left alone' if kafka.kafka is None else asyncio.run(_topics(kafka, topics))}.")
    click.echo(f"ClickHouse: {'not set, left alone' if history.clickhouse is None else asyncio.run(_tables(history))}.")


async def _topics(kafka: KafkaSettings, topics: TopicSettings) -> str:
    from runbreaker.log.kafka.topics import migrate

    layout = await migrate(kafka, topics)
    return f"the topics {kafka.topic_prefix}.* are ready, with {layout.partitions} partitions"


async def _tables(history: HistorySettings) -> str:
    from runbreaker.history.access import open_history
    from runbreaker.history.migrations import migrate

    async with open_history(history, create=True) as database:
        applied = await migrate(database)
    return f"applied {', '.join(applied)}" if applied else "the tables are up to date"
