"""`runbreaker demo`."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import click
from pydantic import Field, SecretStr

from runbreaker.console.auth.credentials import new_token
from runbreaker.console.settings import ConsoleSettings, Token
from runbreaker.edge.settings import EdgeSettings
from runbreaker.runtime.logs import set_up_logging
from runbreaker.runtime.serving import serve, until
from runbreaker.runtime.settings import LogSettings, ServerSettings, with_settings


class DemoSettings(ServerSettings):
    edge_port: int = Field(8400, ge=0, le=65535, description="The port that callers point their SDKs at.")
    console_port: int = Field(8401, ge=0, le=65535, description="Port of the console's pages and API.")
    data: Path | None = Field(None, description="Keep the demo's data here, and not in a directory that goes with it.")
    owner_token: Token | None = Field(None, description="The Owner's token. Unset, one is made and shown.")


@click.command("demo")
@click.option("--exit", "leave", is_flag=True, help="Stop when the agents are done, instead of staying up.")
@with_settings(demo=DemoSettings, logs=LogSettings)
def command(demo: DemoSettings, logs: LogSettings, leave: bool) -> None:
    """Watch a runaway and a looping agent being stopped while their siblings go on. Needs no provider key.

    This is `runbreaker up` with a stand-in provider, so no real one is called. It stays up for you to look around.
    """
    from runbreaker.cli.serve.showcase import agents, provider
    from runbreaker.runtime.embedded import running

    token = demo.owner_token or SecretStr(new_token())
    console = ConsoleSettings(console_port=demo.console_port, owner_token=token)

    async def main(stopping: asyncio.Event) -> None:
        async with AsyncExitStack() as stack:
            data = demo.data or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-demo-")))
            base_url = await stack.enter_async_context(provider.serving())
            edge = EdgeSettings.model_validate(
                {"edge_port": demo.edge_port, "openai_base_url": base_url, "openai_api_key": "stand-in"}
            )
            system = await stack.enter_async_context(running(data, demo.host, edge, console, logs, full_sync=False))
            await agents.perform(system.edge_url, system.console_url, token.get_secret_value(), staying=not leave)
            if not leave:
                await until(stopping, system.failure)

    set_up_logging(logs)
    serve(main)
