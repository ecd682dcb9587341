"""CSV downloads, in which users' text stays text."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Final

from aiohttp import web

from runbreaker.console.display import escape_bidi

_NEEDS_QUOTES: Final = re.compile(r'[,;"\t\r\n]')
_FORMULA_STARTS: Final = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")


async def csv_file(
    name_parts: Iterable[str], columns: Sequence[str], rows: Iterable[Mapping[str, object]]
) -> web.Response:
    """A row's other fields are left out. `rows` is read on a thread, since 100,000 of them take seconds."""
    lines = chain([_line(columns)], (_line(map(row.get, columns)) for row in rows))
    body = await asyncio.to_thread(b"".join, lines)
    name = "_".join(re.sub(r"[^A-Za-z0-9]+", "-", part).strip("-")[:64] for part in name_parts if part)
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=headers)


def _line(values: Iterable[object]) -> bytes:
    """The csv module would leave a semicolon or a tab unquoted, and a spreadsheet may split cells there."""
    cells = ("" if value is None else str(value) for value in values)
    quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
    return escape_bidi(",".join(quoted) + "\r\n").encode()


def inert(text: str | None) -> str | None:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text."""
    if text and (text[0] in "\t\r\n" or text.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{text}"
    return text
