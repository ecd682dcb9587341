"""Several processes that serve one port. The kernel spreads connections among them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, Final

from runbreaker.runtime.serving import serve
from runbreaker.schemas.errors import SetupError

Main = Callable[[asyncio.Event], Coroutine[Any, Any, None]]

_RESTART_SECONDS: Final = 1.0

logger = logging.getLogger(__name__)


def claim_port(host: str, port: int) -> int:
    """The port, if it is free. Workers ask to share it, and would share it just as well with a stranger."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise SetupError(f"The edge cannot listen on {host}:{port}: {error.strerror}.") from None


def supervise(count: int, main: Main) -> None:
    """Keep `count` workers running until a signal. If one of the first cannot start, none goes on."""
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    workers = first = [_start(main) for _ in range(count)]
    try:
        while not stopping:
            if not wait([worker.sentinel for worker in workers], timeout=0.1):
                continue
            time.sleep(_RESTART_SECONDS)
            if any(worker.exitcode == os.EX_CONFIG for worker in first):
                raise SetupError("An edge worker could not start. The cause is logged above.")
            workers = [worker if worker.is_alive() or stopping else _replace(worker, main) for worker in workers]
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()


def _replace(worker: BaseProcess, main: Main) -> BaseProcess:
    logger.error("An edge worker ended with status %s. Starting another.", worker.exitcode)
    return _start(main)


def _start(main: Main) -> BaseProcess:
    worker = multiprocessing.get_context("fork").Process(target=_work, args=(main, os.getpid()))
    worker.start()
    return worker


def _work(main: Main, parent: int) -> None:
    async def watched(stopping: asyncio.Event) -> None:
        serving = asyncio.ensure_future(main(stopping))
        while not (await asyncio.wait([serving], timeout=0.5))[0]:
            if os.getppid() != parent:  # it was killed, and nothing else would ever stop this one
                stopping.set()
        serving.result()

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        serve(watched)
    except SetupError as error:
        logger.error("%s", error)
        sys.exit(os.EX_CONFIG)
