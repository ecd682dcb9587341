"""Puts the console's application on its port."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from runbreaker.console.settings import ConsoleSettings
from runbreaker.schemas.errors import SetupError

IDLE_SECONDS: Final = 120  # longer than a load balancer's usual minute, so that it closes first


def _not_the_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request by quoting it, and so perhaps a token. Its sender gets a 400 all the same."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


logger = logging.getLogger(__name__)
logger.addFilter(_not_the_clients_fault)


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
    try:
        try:
            await web.TCPSite(runner, host, settings.console_port).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise SetupError(
                f"The console cannot listen on {host}:{settings.console_port}: {reason}. "
                "Choose another with --console-port or --host."
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
