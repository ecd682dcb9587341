"""Puts the console's application on its port."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Final, cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from runbreaker.console.settings import ConsoleSettings
from runbreaker.log.open_files import claim_open_files
from runbreaker.schemas.errors import SetupError

IDLE_SECONDS: Final = 120  # longer than a load balancer's usual minute, so that it closes first


def _not_the_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request by quoting it, and so perhaps a token. Its sender gets a 400 all the same."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


logger = logging.getLogger(__name__)
logger.addFilter(_not_the_clients_fault)


class _Overloaded(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        head = b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n\r\n"
        cast(asyncio.Transport, transport).write(head + b"The console has too many connections.\n")
        transport.close()


@asynccontextmanager
async def listening(app: web.Application, host: str, settings: ConsoleSettings) -> AsyncIterator[int]:
    """Gives the port. On leaving, requests under way may finish."""
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=logger,
        keepalive_timeout=IDLE_SECONDS,
        shutdown_timeout=settings.console_drain_seconds,
    )
    await runner.setup()
    most = claim_open_files() // 2  # the rest is for the history's files and for webhooks

    def accept() -> asyncio.Protocol:
        assert runner.server is not None
        return runner.server() if len(runner.server.connections) < most else _Overloaded()

    try:
        try:
            listener = await asyncio.get_running_loop().create_server(accept, host, settings.console_port)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise SetupError(
                f"The console cannot listen on {host}:{settings.console_port}: {reason}. "
                "Choose another with --console-port or --host."
            ) from None
        with closing(listener):
            yield listener.sockets[0].getsockname()[1]
    finally:
        await runner.cleanup()
