"""A ledger worker as a process: its directory, its probes, its signals, and how it ends."""

import asyncio
import fcntl
import gc
import logging
import signal
from pathlib import Path
from typing import IO, Final

import uvloop
from aiokafka.errors import InvalidSessionTimeoutError, KafkaError, OffsetOutOfRangeError

from runbreaker.log.kafka.layout import require_layout
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.log.kafka.trimming import keep_topics_trimmed
from runbreaker.log.open_files import claim_open_files
from runbreaker.log.private import create_files_privately, make_private_folder
from runbreaker.processor.app import Processor
from runbreaker.processor.memory import keep_trimmed
from runbreaker.processor.partition import LOST_COMMANDS
from runbreaker.processor.probes import serve_probes
from runbreaker.processor.settings import LedgerSettings
from runbreaker.processor.watchdog import Watchdog, exit_now
from runbreaker.schemas.codec import NewerSchemaError
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.zones import load_zones

_STOP_SECONDS: Final = 5

logger = logging.getLogger(__name__)


def run(kafka: KafkaSettings, settings: LedgerSettings, host: str, data: Path) -> None:
    """Serve until SIGTERM or SIGINT. Raises SetupError if it cannot start; a later fault exits with status 1."""
    gc.set_threshold(20_000)  # the default has a replay or a restore spend much of its time collecting
    claim_open_files()
    create_files_privately()
    load_zones()
    folder = data.resolve() / "ledger"
    with _lock(folder):
        # Not uvloop.run, which would end by waiting for Kafka clients that retry for as long as Kafka is away.
        loop = uvloop.new_event_loop()
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_serve(kafka, settings, host, folder))


def _lock(folder: Path) -> IO[str]:
    try:
        make_private_folder(folder)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise SetupError(f"Cannot write to {folder}: {error.strerror}. Check RUNBREAKER_DATA.") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise SetupError(f"Another ledger worker is using {folder}. Give each its own RUNBREAKER_DATA.") from None
    return lock


async def _serve(kafka: KafkaSettings, settings: LedgerSettings, host: str, folder: Path) -> None:
    layout = await require_layout(kafka)
    ending, faults = asyncio.Event(), list[BaseException]()

    def fail(error: BaseException) -> None:
        if not faults:
            _explain(error)
        faults.append(error)
        ending.set()

    watchdog = Watchdog(settings.recovery_timeout_seconds)
    processor = Processor(kafka, settings, layout, folder, watchdog, fail)
    probes = await serve_probes(host, settings.ledger_port, processor.ready)
    logger.info("Ledger worker on Kafka at %s; probes on http://%s:%d", kafka.kafka, host, probes.addresses[0][1])
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, ending.set)
    jobs = processor.run(), keep_trimmed(), keep_topics_trimmed(kafka, processor.saved)
    tasks = [asyncio.create_task(each) for each in jobs]
    await ending.wait()
    await processor.hand_over()
    if faults:
        exit_now()
    logger.info("Handed over")
    _hush_clients()
    for task in tasks:
        task.cancel()
    await asyncio.wait(
        [asyncio.ensure_future(each) for each in (processor.stop(), probes.cleanup())], timeout=_STOP_SECONDS
    )


def _hush_clients() -> None:
    """aiokafka leaks a connection that is cancelled while it opens, and reports that as errors. Nothing is at stake."""
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)


def _explain(error: BaseException) -> None:
    if isinstance(error, SetupError):
        logger.critical("Exiting: %s", error)
    elif isinstance(error, NewerSchemaError):
        logger.critical("Exiting: %s %s", error, " ".join(getattr(error, "__notes__", ())))
    elif isinstance(error, OffsetOutOfRangeError):
        logger.critical("Exiting: commands were lost before they were applied (%s). %s", error, LOST_COMMANDS)
    elif isinstance(error, InvalidSessionTimeoutError):
        logger.critical("Exiting: Kafka refuses RUNBREAKER_SESSION_TIMEOUT_SECONDS. See group.min.session.timeout.ms.")
    elif isinstance(error, KafkaError):
        logger.critical("Exiting: Kafka failed with %r. Nothing is lost; start this worker again.", error)
    else:
        logger.critical("Exiting: the ledger cannot go on without risking a wrong decision.", exc_info=error)
