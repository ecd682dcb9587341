"""`runbreaker console`."""

import asyncio
import logging

import click

from runbreaker.console.settings import ConsoleSettings
from runbreaker.history.settings import HistorySettings
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.runtime.logs import set_up_logging
from runbreaker.runtime.serving import serve, settle_heap, until, url_of
from runbreaker.runtime.settings import LogSettings, ServerSettings, with_settings

logger = logging.getLogger(__name__)


@click.command("console")
@with_settings(
    server=ServerSettings, kafka=KafkaSettings, history=HistorySettings, settings=ConsoleSettings, logs=LogSettings
)
def command(
    server: ServerSettings, kafka: KafkaSettings, history: HistorySettings, settings: ConsoleSettings, logs: LogSettings
) -> None:
    """Serve the pages and the API, store receipts in ClickHouse, and send webhooks.

    The first start needs --owner-token: the token that the first Owner will sign in with.

    \b
    Example:
      RUNBREAKER_OWNER_TOKEN=... runbreaker console --kafka localhost:9092 --clickhouse http://localhost:8123
    """
    from runbreaker.console.server import Console
    from runbreaker.log.kafka.feed import KafkaFeed
    from runbreaker.log.kafka.log import KafkaLog

    async def main(stopping: asyncio.Event) -> None:
        console = Console(settings, history, KafkaLog(kafka), KafkaFeed(kafka, "history"))
        await console.start(server.host)
        settle_heap()
        logger.info("Console on %s", url_of(server.host, console.port))
        try:
            await until(stopping, console.failure)
        finally:
            await console.stop()

    set_up_logging(logs)
    serve(main)
