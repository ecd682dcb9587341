"""Moves a cluster to the newest level, once no process is left that could not read it."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Final

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError, for_code

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.appender import Appender
from runbreaker.log.kafka.connection import client_options, close, patiently
from runbreaker.log.kafka.layout import OLDEST_SERVED, Topics, administer
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.marks import level_of_member, writer_of
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.codec import COMMANDS, MalformedError, NewerSchemaError
from runbreaker.schemas.commands import AdoptRules, Commands, Tick
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.levels import LEVEL

QUIET_SECONDS: Final = 30
_SENDER: Final = "migrate"
_SCAN_SECONDS: Final = 120
_APPLY_SECONDS: Final = 30


async def lowest_level(settings: KafkaSettings) -> int:
    async with _connected(settings) as log:
        return _lowest(log)


async def adopt(settings: KafkaSettings) -> bool:
    """False if no worker has applied it yet. It is in the log all the same, and cannot be taken back."""
    async with _connected(settings) as log:
        if _lowest(log) >= LEVEL:
            return True
        await require_no_older(settings, log.partitions, LEVEL)
        await append_adoption(settings, log.partitions, LEVEL)
        has_worker = bool(await _members(settings, "ledger"))
        deadline = time.monotonic() + _APPLY_SECONDS * has_worker
        while _lowest(log) < LEVEL and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return _lowest(log) >= LEVEL


async def require_no_older(settings: KafkaSettings, partitions: int, level: int) -> None:
    """Raise SetupError, which names them, if any processes are running that could not read this level."""
    older = await _older_writers(settings, partitions, level)
    for group, role in ("ledger", "a ledger worker"), ("history", "a console"):
        members = await _members(settings, group)
        older += [f"{role} at {address} is running" for known, address in members if known < level]
    if older:
        raise SetupError(
            f"Level {level} was not adopted, because it would stop these processes of an older release: "
            f"{'; '.join(older)}. {'Upgrade or stop' if level > OLDEST_SERVED else 'Stop'} them, "
            f"wait {QUIET_SECONDS} seconds, and run this again."
        )


async def append_adoption(settings: KafkaSettings, partitions: int, level: int) -> None:
    """A partition that has this level already ignores it."""
    await _append_to_all(settings, partitions, AdoptRules(level))


def _lowest(log: KafkaLog) -> int:
    return min(map(log.directory.level, range(log.partitions)))


@asynccontextmanager
async def _connected(settings: KafkaSettings) -> AsyncIterator[KafkaLog]:
    log = KafkaLog(settings)
    await log.start(_SENDER, 0, lambda *_: None)
    try:
        yield log
    finally:
        await log.stop()


async def _append_to_all(settings: KafkaSettings, partitions: int, command: AdoptRules | Tick) -> list[tuple[int, int]]:
    """Each record's offset and time. It is written at level 1, which the worker of any release can read."""
    appender = Appender(client_options(settings), Topics(settings.topic_prefix).commands)
    try:
        return [await appender.append(number, Commands(_SENDER, 0, [command]), 1) for number in range(partitions)]
    except LogUnavailableError as error:
        raise SetupError(f"{error}. Check that this user may write commands, and run this again.") from None
    finally:
        await appender.stop()


async def _members(settings: KafkaSettings, group: str) -> list[tuple[int, str]]:
    """The level and address of each worker or console. An idle one writes nothing, so the log would not show it."""

    async def describe() -> list[tuple[int, str]]:
        [described] = await admin.describe_consumer_groups([name := f"{settings.topic_prefix}.{group}"])
        code, *_, members = described.groups[0][:6]
        if code:
            raise for_code(code)(name)
        return [(level_of_member(client), host.lstrip("/")) for _, client, host, *_ in members]

    async with administer(settings) as admin:
        return await patiently(describe)


async def _older_writers(settings: KafkaSettings, partitions: int, level: int) -> list[str]:
    ages: dict[str, float] = {}
    try:
        async with asyncio.timeout(_SCAN_SECONDS), aclosing(_recent(settings, partitions)) as recent:
            async for record, age in recent:
                known, host = writer_of(record.headers)
                with suppress(MalformedError, NewerSchemaError):  # not runbreaker's
                    # An earlier `migrate` has exited, so it holds nothing back.
                    if known < level and (sender := COMMANDS.decode(record.value or b"").sender) != _SENDER:
                        name = f"the sender {sender} on {host or 'an unknown host'}"
                        ages[name] = min(age, ages.get(name, age))
    except (KafkaError, TimeoutError) as error:
        raise SetupError(f"The latest commands could not be read, so nothing was adopted: {error!r}") from None
    return [f"{name} wrote {age:.0f} s ago" for name, age in ages.items()]


async def _recent(settings: KafkaSettings, partitions: int) -> AsyncGenerator[tuple[ConsumerRecord, float], None]:
    """The last QUIET_SECONDS of commands, with their ages. A tick tells each partition's end, and its broker's time."""
    topic = Topics(settings.topic_prefix).commands
    ticks = {
        TopicPartition(topic, n): tick for n, tick in enumerate(await _append_to_all(settings, partitions, Tick()))
    }
    reader = AIOKafkaConsumer(**client_options(settings), fetch_max_wait_ms=10)
    try:
        await reader.start()
        reader.assign(list(ticks))
        since = {where: now - QUIET_SECONDS * 1000 for where, (_, now) in ticks.items()}
        for where, first in (await reader.offsets_for_times(since)).items():
            end, now = ticks[where]
            reader.seek(where, end if first is None else first.offset)
            while await reader.position(where) < end:
                for record in (await reader.getmany(where, timeout_ms=100)).get(where, ()):
                    if abs(now - record.timestamp) <= QUIET_SECONDS * 1000:
                        yield record, max(0, now - record.timestamp) / 1000
    finally:
        await close(reader.stop())
