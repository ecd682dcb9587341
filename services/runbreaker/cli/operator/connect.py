"""How an operator's command finds the ledger and the history: a cluster's by its settings, or else those of `up`."""

from contextlib import AsyncExitStack
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from runbreaker.history.settings import HistorySettings
from runbreaker.log.interface import EventFeed, Log
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.log.link import LEDGER_TIMEOUT, Link
from runbreaker.runtime.settings import DataSettings
from runbreaker.schemas.errors import SetupError


class UpSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    data: Path = Field(DataSettings().data, description="The directory of `runbreaker up`, running or not.")


def history_of(data: Path, history: HistorySettings, kafka: KafkaSettings | None = None) -> HistorySettings:
    if history.clickhouse is not None:
        return history
    if kafka is not None and kafka.kafka is not None:
        raise SetupError("With --kafka, also give the cluster's --clickhouse or RUNBREAKER_CLICKHOUSE.")
    return HistorySettings.embedded(data)


async def open_link(stack: AsyncExitStack, data: Path, kafka: KafkaSettings) -> Link:
    """If `up` is stopped, its ledger runs in this process until the stack is closed."""
    link = Link(await _open_log(stack, data, kafka))
    await link.start()
    stack.push_async_callback(link.stop, LEDGER_TIMEOUT)
    return link


def whole_log(data: Path, kafka: KafkaSettings) -> EventFeed:
    """Every event so far. It commits nothing."""
    if kafka.kafka is not None:
        from runbreaker.log.kafka.feed import KafkaFeed

        return KafkaFeed(kafka, None, until_now=True)
    from runbreaker.log.embedded.feed import EmbeddedFeed

    return EmbeddedFeed(data, None, until_now=True)


async def _open_log(stack: AsyncExitStack, data: Path, kafka: KafkaSettings) -> Log:
    if kafka.kafka is not None:
        from runbreaker.log.kafka.log import KafkaLog

        return KafkaLog(kafka)
    from runbreaker.log.embedded.file import FILE_NAME
    from runbreaker.log.embedded.host import Host
    from runbreaker.log.embedded.remote import RemoteLog, is_running

    if is_running(data):
        return RemoteLog(data)
    if not (data / FILE_NAME).exists():
        raise SetupError(f"There is no ledger in {data}. Give the --data of `runbreaker up`, or a cluster's --kafka.")
    host = Host(data, adopt=False)
    await host.start()
    stack.push_async_callback(host.stop)
    return host.log()
