"""The command line."""

import argparse
from collections.abc import Sequence
from typing import Final, NoReturn, get_args

from runbreaker.client import Run
from runbreaker.client.terms import AtLine, Holds, Mode, OnLoop
from runbreaker.exec import ExecError

SUMMARY: Final = "Run a command, such as claude, codex or your own agent, under a budget in dollars."
_LONGEST_TTL: Final = 86_400  # the run is finished when its command ends, so no shorter one is needed
_DETAILS: Final = """\
With RUNBREAKER_KEY set, the run is on the edge at RUNBREAKER_EDGE_URL. Without, a private edge is started, with your
OPENAI_API_KEY, ANTHROPIC_API_KEY and GEMINI_API_KEY. COMMAND gets none of these keys, only a token for its run.

The exit status is COMMAND's, or 124 if the run refused a call for good, or 125 if exec itself failed.

example:
  runbreaker exec --budget 5 -- claude -p "make the tests pass"
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ExecError(f"{message}. See `runbreaker exec --help`.")


class _TaggedRun(Run):
    """A run whose tags need not be ASCII. `Run` refuses others because SDKs do, but no SDK sees these headers."""

    def tag(self, tags: dict[str, str]) -> None:
        self._headers["x-runbreaker-tags"] = ",".join(map("=".join, tags.items()))


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number with no unit, but was {text!r}")
    return int(text)


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="runbreaker exec",
        usage="%(prog)s [OPTIONS] -- COMMAND [ARGUMENT ...]",
        description=SUMMARY,
        epilog=_DETAILS,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30),
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--budget", metavar="USD", help="Dollars, such as 5 or 0.50. Default: the policy's, at first 25.")
    add("--ttl", metavar="SECONDS", type=_whole, default=_LONGEST_TTL, help="The run's time to live. Default: a day.")
    add("--id", help="The run's id. Default: a random one.")
    add("--mode", choices=get_args(Mode), help="How far calls may pass the budget. Default: the policy's.")
    add("--holds", choices=get_args(Holds), help="What is held for a call. Default: the policy's, watched.")
    add("--tag", metavar="NAME=VALUE", action="append", default=[], help="A tag on the run. May be repeated.")
    add("--on-loop", choices=get_args(OnLoop), help="What to do if steps repeat, if stricter than the policy.")
    add("--max-calls", metavar="N", type=_whole, help="Stop the run after so many model calls.")
    add("--at-line", choices=get_args(AtLine), help="Trip for good, or pause until a raise. Default: trip.")
    add("--data", metavar="DIR", help="Keep the private ledger here, for `runbreaker up --data DIR` to show.")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(words)
    if given.command[:1] == ["--"]:
        del given.command[0]
    if not given.command:
        parser.error("Give a command to run, after --")
    if given.data == "":
        parser.error("--data is empty")
    return given


def run_of(given: argparse.Namespace, url: str | None = None, key: str | None = None) -> Run:
    """The run that the flags describe. Nothing is sent."""
    tags: dict[str, str] = {}
    for pair in (pair for each in given.tag for pair in each.split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value or not pair.isprintable():
            raise ExecError(f"--tag must be NAME=VALUE, such as team=search; got {pair!r}.")
        if tags.setdefault(name, value) != value:
            raise ExecError(f"--tag gives {name!r} two values.")
    terms = {
        name: getattr(given, name) for name in ("budget", "ttl", "mode", "holds", "on_loop", "max_calls", "at_line")
    }
    try:
        run = _TaggedRun(given.id, url=url, key=key, timeout=30, **terms)
    except ValueError as error:
        term, _, problem = str(error).partition(" ")
        named = f"--{term.replace('_', '-')}" if term in given else "RUNBREAKER_EDGE_URL" if term == "url" else term
        raise ExecError(f"{named} {problem}.") from None
    if tags:
        run.tag(tags)
    return run
