"""Starts again whatever has exited, as Kubernetes or compose would."""

import threading
import time
from contextlib import contextmanager

_RESTART_SECONDS = 3  # between two starts of one process, so that one that cannot start does not take a core


class Supervisor:
    """`unplanned` counts the processes that exited by themselves: a worker in doubt, or any role with no Kafka."""

    def __init__(self, processes):
        self.processes = processes
        self.parked = set()
        self.unplanned = 0
        self._started = {}
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for process in self.processes:
            process.kill()

    def park(self, process):
        """Leave it alone, running or not."""
        with self._lock:
            self.parked.add(process)

    def release(self, process):
        with self._lock:
            self._revive(process)
            self.parked.discard(process)

    @contextmanager
    def aside(self, process):
        self.park(process)
        yield process
        self.release(process)

    def all_ready(self):
        """For `eventually`: it raises, so that a wait which fails names the process."""
        for process in self.processes:
            assert process in self.parked or process.ready(), (
                f"{process.log.name} is not ready:\n{process.output[-600:]}"
            )
        return True

    def _watch(self):
        while not self._stopping.wait(0.2):
            with self._lock:
                for process in self.processes:
                    rested = time.monotonic() - self._started.get(process, 0) > _RESTART_SECONDS
                    if rested and process not in self.parked:
                        self.unplanned += self._revive(process)

    def _revive(self, process):
        if process.running or self._stopping.is_set():
            return False
        self._started[process] = time.monotonic()
        process.start()
        return True
