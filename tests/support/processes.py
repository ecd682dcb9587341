"""runbreaker's commands as real processes on loopback, each with a log file of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx

RUNBREAKER = str(Path(sys.executable).with_name("runbreaker"))

# Below the range that the kernel hands to outgoing connections, so a port stays free while its process restarts.
_ports = count(os.getpid() * 97)
_claims = deque()


def free_port():
    """A UDP socket of the same number claims the port, so that no other worker takes it while it lies unused."""
    if len(_claims) > 200:
        _claims.popleft().close()
    while True:
        address = "127.0.0.1", 20_000 + next(_ports) % 12_000
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with socket.socket() as probe, suppress(OSError):
            claim.bind(address)
            probe.bind(address)
            _claims.append(claim)
            return address[1]
        claim.close()


def eventually(check, seconds=60, what="the condition"):
    """The first truthy result of `check()`. An AssertionError counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        late = began > deadline
        try:
            if result := check():
                return result
        except AssertionError:
            if late:
                raise
        assert not late, f"{what} did not hold within {seconds} s"
        time.sleep(min(0.02 + 10 * (time.monotonic() - began), 0.3))  # a costly check would starve what it waits for


def environment(variables):
    """This process's environment with `variables` as its only runbreaker settings. None unsets one."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RUNBREAKER_")}
    return inherited | {name: str(value) for name, value in variables.items() if value is not None}


def run(*arguments, variables=None, **options):
    """Run a runbreaker command to its end."""
    command = [RUNBREAKER, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 180} | options
    return subprocess.run(command, env=environment(variables or {}), check=False, **options)


class Process:
    """A server that can be started, harmed and started again. `ports` are those whose /readyz tells that it is up."""

    def __init__(self, arguments, variables, log, ports, program=RUNBREAKER, **options):
        self.command = [program, *map(str, arguments)]
        self.variables, self.log, self.ports, self.options = variables, Path(log), ports, options
        self.popen = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.ports[0]}"

    @property
    def pid(self):
        return self.popen.pid

    @property
    def running(self):
        return self.popen is not None and self.popen.poll() is None

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command, env=environment(self.variables), stdout=log, stderr=log, **self.options
            )
        return self

    def ready(self):
        try:
            urls = (f"http://127.0.0.1:{port}/readyz" for port in self.ports)
            return all(_probe.get(url).status_code == 200 for url in urls)
        except httpx.TransportError:
            return False

    def wait_until_ready(self, seconds=180):
        deadline = time.monotonic() + seconds
        while not self.ready():
            assert self.running and time.monotonic() < deadline, f"{self.command} is not ready:\n{self.output[-4000:]}"
            time.sleep(0.1)
        return self

    def signal(self, number):
        if self.running:
            self.popen.send_signal(number)

    def kill(self):
        if self.running:
            self.popen.kill()
            self.popen.wait()

    def stop(self, seconds=30):
        """SIGTERM, then SIGKILL if that takes too long. Returns the exit status."""
        if self.popen is None:
            return None
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        self.kill()
        return self.popen.returncode


_probe = httpx.Client(timeout=5, trust_env=False, headers={"Connection": "close"})
