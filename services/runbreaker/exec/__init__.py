"""`runbreaker exec`. Like the client it needs the standard library only, and both are in the small distribution."""

import sys
from contextlib import suppress


class ExecError(Exception):
    """A failure of `exec` itself, as opposed to its command's."""


def say(text: str, *, loud: bool = False) -> None:
    """A line on standard error, which may have been closed or hung up by now."""
    if sys.stderr is None:
        return
    line = "runbreaker: " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    with suppress(OSError):
        print(f"\x1b[1;31m{line}\x1b[0m" if loud and sys.stderr.isatty() else line, file=sys.stderr, flush=True)
