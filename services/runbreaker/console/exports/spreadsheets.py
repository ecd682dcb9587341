"""CSV downloads, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from aiohttp import web

_FORMULA_STARTS: Final = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")


def csv_file(name_parts: Iterable[str], columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> web.Response:
    """A row's other fields are left out."""
    out = io.StringIO()
    writer = csv.DictWriter(out, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    name = "_".join(re.sub(r"[^A-Za-z0-9]+", "-", part).strip("-")[:64] for part in name_parts if part)
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return web.Response(body=out.getvalue().encode(), content_type="text/csv", charset="utf-8", headers=headers)


def inert(text: str | None) -> str | None:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text."""
    if text and (text[0] in "\t\r\n" or text.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{text}"
    return text
