"""Tables for people and JSON for scripts. Users' text reaches the terminal as text, never as markup or controls."""

import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Final

import click
from rich.cells import cell_len

json_option: Final = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def harmless(text: str) -> str:
    """Control characters, and those that reorder or hide text, are spelled out as escapes."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()) -> None:
    """One line for each row and nothing cut, so that ids can be copied and lines piped to grep."""
    lines = [list(heads), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = []
        for head, width, text in zip(heads, widths, line, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if head in right else text + padding)
        click.secho("  ".join(cells).rstrip(), bold=number == 0 or None)


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        click.echo(f"{name:{width}}  {_cell(value)}")


def note(text: str) -> None:
    """A remark for the reader, kept out of what a pipe gets."""
    click.echo(harmless(text), file=sys.stderr)


def moment(time: str | None) -> str | None:
    """An API's time, to the second."""
    return time and f"{time[:10]} {time[11:19]}Z"


def _cell(value: object) -> str:
    if isinstance(value, Mapping):
        value = ",".join(f"{name}={text}" for name, text in value.items())
    return "-" if value is None or value == "" else harmless(str(value))
