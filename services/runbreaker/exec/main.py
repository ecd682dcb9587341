"""Opens a run, runs the command in it, and finishes it."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Final

from runbreaker.client import BudgetExceeded, Run, RunbreakerError, RunStatus
from runbreaker.exec import ExecError, agents, environment, say
from runbreaker.exec.arguments import parse, run_of
from runbreaker.exec.clouds import Clouds
from runbreaker.exec.outcome import dollars, report
from runbreaker.exec.private import private_edge
from runbreaker.exec.process import run_command

REFUSED: Final = 124
FAILED: Final = 125
_SETTLING_SECONDS: Final = 8  # after a hang-up, an edge reads a reply for a few seconds more, to learn its cost


def main(words: Sequence[str]) -> int:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # an early signal must still clean up
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with ExitStack() as stack:
            return _execute(parse(words), stack)
    except (ExecError, OSError) as error:
        say(str(error), loud=True)
        return FAILED


def _execute(given: argparse.Namespace, stack: ExitStack) -> int:
    name = given.command[0]
    if (program := shutil.which(name)) is None:
        raise ExecError(f"{name}: {'not an executable file' if os.sep in name else 'no such command on PATH'}.")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-exec-")))
    clouds = Clouds(os.environ)
    run, addresses = _run_on_an_edge(given, clouds, stack)
    try:
        token = _open(run)
    except BudgetExceeded as error:  # such as a nested exec, when the outer run has no money left
        say(f"Run {run.id} has no budget left, so nothing was started. {error}", loud=True)
        return REFUSED

    pointing = environment.pointing_at(run.url, token, run.id, addresses)
    flags = agents.flags_for(pointing, clouds, folder)
    variables = environment.without_keys(os.environ, clouds.credentials) | pointing
    variables |= environment.past_proxy(run.url, variables)
    if clouds.used:  # for a Claude Code that the flags do not reach
        variables |= clouds.pointing_at(run.url) | {"ANTHROPIC_AUTH_TOKEN": token}
    if "PATH" in variables:
        variables["PATH"] = agents.path_with_flags(variables["PATH"], flags, folder)
    try:
        status = run_command(program, agents.with_flags(given.command, flags), variables)
    except ExecError:
        _finish(run)
        raise
    if (closed := _finish(run)) is None:
        raise ExecError(f"{name} exited with {status}. Its spend and its run's outcome are not known here.")
    report(closed, name)
    return REFUSED if closed.refusals else status


def _run_on_an_edge(given: argparse.Namespace, clouds: Clouds, stack: ExitStack) -> tuple[Run, Mapping[str, str]]:
    """The run, and the variables that may choose among the edge's upstreams."""
    if os.environ.get("RUNBREAKER_KEY", "").strip():
        if given.data:
            say("--data has no effect, since RUNBREAKER_KEY is set: that edge keeps the receipts.")
        return run_of(given), os.environ
    if os.environ.get("RUNBREAKER_EDGE_URL"):
        say("RUNBREAKER_KEY is not set, so the edge at RUNBREAKER_EDGE_URL is not used.")
    if given.at_line == "pause":
        say("A private edge has no console, so nobody can raise this run if it pauses.")
    budget = run_of(given, url="http://127.0.0.1").headers.get("x-recovea-run-budget")  # a typo is told at once
    url, key, addresses = stack.enter_context(private_edge(given, budget, clouds))
    return run_of(given, url, key), addresses


def _open(run: Run) -> str:
    try:
        token, opened = run.open(), run.status()
    except BudgetExceeded:
        raise
    except (RunbreakerError, ValueError) as error:
        raise ExecError(f"The run was not opened, so nothing was started. {error}") from None
    if opened.budget < Decimal(run.headers.get("x-recovea-run-budget", 0)):
        say(f"The budget is {dollars(opened.budget)}, as the policy, a cap or the run above allows no more.", loud=True)
    return token


def _finish(run: Run) -> RunStatus | None:
    """Finishes the run, and waits for its last calls to settle. Refusals that the finish causes are not counted."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    try:
        closed = run.finish()
        while closed.held and time.monotonic() < deadline:
            time.sleep(0.1)
            closed = replace(run.status(), refusals=closed.refusals)
    except RunbreakerError as error:
        say(f"Run {run.id} may still be open, until its TTL. {error}", loud=True)
        return None
    return closed
