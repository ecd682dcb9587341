"""Ends a worker that has stopped making progress, so that its supervisor starts one that does."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

logger = logging.getLogger(__name__)


def exit_now() -> NoReturn:
    """Safe at any moment: all that matters is in Kafka, and the next owner repeats what was not checkpointed."""
    logging.shutdown()
    os._exit(1)


class Watchdog:
    """Runs in a thread, so that it also catches an event loop that is stuck."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._progress: dict[str, float] = {}
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def progress(self, activity: str) -> None:
        """The activity has begun or moved on, and must do so again or be `done` in time."""
        self._progress[activity] = time.monotonic()

    def done(self, activity: str) -> None:
        self._progress.pop(activity, None)

    @contextmanager
    def watching(self, activity: str) -> Iterator[Callable[[], None]]:
        self.progress(activity)
        try:
            yield partial(self.progress, activity)
        finally:
            self.done(activity)

    def _watch(self) -> None:
        while True:
            time.sleep(1)
            for activity, since in self._progress.copy().items():
                if time.monotonic() - since > self._patience:
                    logger.critical("Exiting: %s made no progress in %g seconds.", activity, self._patience)
                    exit_now()
