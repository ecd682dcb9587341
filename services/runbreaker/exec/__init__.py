"""`runbreaker exec`. Like the client it needs the standard library only, and both are in the small distribution."""

import sys
from contextlib import suppress
from typing import Final

REFUSED: Final = 124
FAILED: Final = 125


class ExecError(Exception):
    """A failure of `exec` itself, as opposed to its command's."""


class NoBudgetError(ExecError):
    """The run could not be opened for want of money, as when the run above a nested `exec` has none left."""


def say(text: str, *, loud: bool = False) -> None:
    """Writes a line on standard error. Nothing is raised if that has been closed or hung up."""
    if sys.stderr is None:
        return
    line = "runbreaker: " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    with suppress(OSError):
        print(f"\x1b[1;31m{line}\x1b[0m" if loud and sys.stderr.isatty() else line, file=sys.stderr, flush=True)
