"""Progress of long work, on standard error: a bar on a terminal, and otherwise a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from runbreaker.cli.display import harmless, note

_LINE_SECONDS: Final = 5.0


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function to call with what is being done, how much of it is, and how much there is."""
    console, noted_at = Console(stderr=True), time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=None)

    def show(doing: str, done: int, total: int) -> None:
        nonlocal noted_at
        bar.update(task, description=harmless(doing), completed=done, total=total)
        if bar.disable and time.monotonic() - noted_at > _LINE_SECONDS:
            noted_at = time.monotonic()
            note(f"{doing}: {done:,} of {total:,}")

    with bar:
        yield show
