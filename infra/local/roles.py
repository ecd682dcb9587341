"""One of runbreaker's roles as a child process on this machine."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from runbreaker.schemas.errors import SetupError

RUNBREAKER = Path(sys.executable).with_name("runbreaker")
READY_SECONDS = 120


class Role:
    """`settings` are RUNBREAKER_* variables without the prefix, over those of this process."""

    def __init__(self, command: str, port: int, settings: Mapping[str, object], log: Path | None = None) -> None:
        self.command, self.port = command, port
        self.host = os.environ.get("RUNBREAKER_HOST", "127.0.0.1")
        self.process: subprocess.Popen[bytes] | None = None
        self._environment = environment({**settings, f"{command}_port": port})
        self._log = log

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self) -> int:
        assert self.process is not None
        return self.process.pid

    def start(self) -> None:
        output = None if self._log is None else self._log.open("ab")
        # Its own session, so that Ctrl-C leaves the order of stopping to the parent.
        self.process = subprocess.Popen(
            [RUNBREAKER, self.command], env=self._environment, stdout=output, stderr=output, start_new_session=True
        )
        if output is not None:
            output.close()

    def get(self, path: str) -> str | None:
        """The body of a 200, or else None."""
        connection = HTTPConnection(self.host, self.port, timeout=5)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else None
        except (OSError, HTTPException):
            return None
        finally:
            connection.close()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + READY_SECONDS
        while self.get("/readyz") is None:
            if not self.running or time.monotonic() > deadline:
                where = "is above." if self._log is None else f"ends:\n{self._log.read_text(errors='replace')[-2000:]}"
                raise SetupError(f"`runbreaker {self.command}` did not become ready. Its log {where}")
            time.sleep(0.1)

    def stop(self, patience: float = 20) -> None:
        if self.process is None:
            return
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):  # a second Ctrl-C cuts a drain short
            self.process.wait(patience)
        self.process.kill()
        self.process.wait()


def environment(settings: Mapping[str, object]) -> dict[str, str]:
    return os.environ | {f"RUNBREAKER_{name.upper()}": str(value) for name, value in settings.items()}
