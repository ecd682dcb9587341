"""`runbreaker up`."""

import asyncio

import click
from pydantic import Field

from runbreaker.console.settings import ConsoleSettings
from runbreaker.edge.settings import EdgeSettings
from runbreaker.runtime.logs import set_up_logging
from runbreaker.runtime.serving import serve, until
from runbreaker.runtime.settings import DataSettings, LogSettings, ServerSettings, with_settings


class UpSettings(DataSettings, ServerSettings):
    full_sync: bool = Field(True, description="Sync the disk before every answer, so that a power cut loses nothing.")


@click.command("up")
@with_settings(up=UpSettings, edge=EdgeSettings, console=ConsoleSettings, logs=LogSettings)
def command(up: UpSettings, edge: EdgeSettings, console: ConsoleSettings, logs: LogSettings) -> None:
    """Run the edge, the ledger, the history and the console, with no Kafka or ClickHouse server.

    Everything is kept in --data. The first start shows an Owner's token, unless you give one. Sign in to the console
    with it, make a key, and point your SDK at the edge.

    \b
    Example:
      RUNBREAKER_OPENAI_API_KEY=sk-... runbreaker up --data ./runbreaker-data
    """
    from runbreaker.runtime.embedded import running

    async def main(stopping: asyncio.Event) -> None:
        async with running(up.data, up.host, edge, console, logs, full_sync=up.full_sync) as system:
            click.echo(f"Edge:    {system.edge_url}\nConsole: {system.console_url}")
            await until(stopping, system.failure)

    set_up_logging(logs)
    serve(main)
