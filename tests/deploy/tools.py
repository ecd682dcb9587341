"""Runs the programs that infra/install-tools.sh installs, and the servers that these tests start."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".cache/tools/bin"


def tool(name):
    if not (TOOLS / name).exists():
        give_up = pytest.fail if os.environ.get("RUNBREAKER_TEST_STRICT") == "1" else pytest.skip
        give_up(f"{name} is not installed. Run infra/install-tools.sh.")
    return TOOLS / name


def attempt(*command, env=None, **options):
    """Nothing of the caller's environment goes along, so that no kubeconfig or RUNBREAKER_* of theirs is used."""
    env = {"PATH": f"{TOOLS}:{os.environ['PATH']}", **(env or {})}
    return subprocess.run(command, env=env, capture_output=True, text=True, **{"cwd": ROOT, **options})


def output(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Server:
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("ab") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, stdin=subprocess.DEVNULL, **options)

    def wait_until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, f"{self.log.stem} exited:\n{self.log.read_text()[-4000:]}"
            assert time.monotonic() < deadline, f"Gave up waiting on {self.log.stem}:\n{self.log.read_text()[-4000:]}"
            time.sleep(0.5)

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)


@contextmanager
def serving(command, log, **options):
    server = Server(command, log, **options)
    try:
        yield server
    finally:
        server.process.kill()
        server.process.wait()
