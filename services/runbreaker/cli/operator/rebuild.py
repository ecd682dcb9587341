"""`runbreaker rebuild`: write the history again from the log."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from runbreaker.cli.display import json_option, note, print_json, print_table
from runbreaker.cli.operator.connect import UpSettings, history_of, open_link, whole_log
from runbreaker.cli.operator.progress import progress
from runbreaker.history.settings import HistorySettings
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.runtime.settings import with_settings
from runbreaker.schemas.codec import NewerSchemaError
from runbreaker.schemas.errors import SetupError

if TYPE_CHECKING:
    from runbreaker.history.writing.rebuild import Rebuilt


@click.command("rebuild")
@json_option
@with_settings(up=UpSettings, history=HistorySettings, kafka=KafkaSettings)
def command(up: UpSettings, history: HistorySettings, kafka: KafkaSettings, as_json: bool) -> None:
    """Write the history again from the log.

    It restores what was changed or lost, and sets aside receipts that the log never had. What is older than the log's
    retention stays. Consoles may keep running, and it is safe to interrupt and repeat.

    Give --data as `up` has it, running or not; or --kafka and --clickhouse.
    """
    try:
        rebuilt = asyncio.run(_rebuild(up.data, history_of(up.data, history, kafka), kafka))
    except (LogUnavailableError, NewerSchemaError) as error:
        raise SetupError(f"The rebuild is not finished, and can be run again: {error}") from None
    if as_json:
        print_json({"organizations": msgspec.to_builtins(rebuilt)})
        return
    heads = ["ORGANIZATION", "FROM SEQ", "TO SEQ", "SET ASIDE"]
    print_table(heads, map(msgspec.structs.astuple, rebuilt), right=heads[1:])
    if any(each.first_seq > 1 for each in rebuilt):
        note("The log no longer has all the receipts before FROM SEQ. Any of those that are missing need a backup.")
    if any(each.set_aside for each in rebuilt):
        note('To see what was set aside: runbreaker sql "SELECT * FROM receipts_set_aside"')


async def _rebuild(data: Path, history: HistorySettings, kafka: KafkaSettings) -> list["Rebuilt"]:
    from runbreaker.history.access import open_history
    from runbreaker.history.migrations import migrate
    from runbreaker.history.writing.rebuild import rebuild

    async with AsyncExitStack() as stack:
        link = await open_link(stack, data, kafka)
        database = await stack.enter_async_context(open_history(history, create=True))
        await migrate(database)
        show = partial(stack.enter_context(progress()), "Records of the log")
        return await rebuild(database, partial(whole_log, data, kafka), link.directory.orgs, show)
