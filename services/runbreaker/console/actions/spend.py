"""Where the money went, as rows or as CSV."""

import csv
import io
import re
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Final, Literal

from aiohttp import web
from pydantic import Field

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.context import Session
from runbreaker.console.errors import invalid
from runbreaker.console.inputs import Data, Input, parse
from runbreaker.console.views import Usd, View
from runbreaker.history.spend import BadGroupError, spend
from runbreaker.history.spend import SpendRow as StoredRow
from runbreaker.schemas.zones import zone

_FORMULA_STARTS: Final = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}")
# An offset's + that was not escaped in the URL arrives as a space.
_LOST_PLUS: Final = re.compile(r"(:\d\d(?:\.\d+)?) (?=\d\d(?::?\d\d)?$)")


class SpendQuery(Input):
    start: str = Field(default="", alias="from", description="The first day, or an RFC 3339 time. Default: all time.")
    end: str = Field(default="", alias="to", description="The last day, included; or an RFC 3339 time, excluded.")
    group_by: str = Field(default="day", description="`key`, `model`, `day` or `tag:NAME`.")
    format: Literal["json", "csv"] = "json"


class SpendRow(View):
    """`group` is a key's id, a model, a day or a tag's value; null for spend that has none. `name` is a key's."""

    group: str | None
    name: str | None
    cost_usd: Usd
    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


class Spend(View):
    """Every group at once, so `next_cursor` is always null."""

    data: list[SpendRow]
    next_cursor: None
    group_by: str
    timezone: str
    total_usd: Usd


@action("viewer")
async def get_spend(session: Session, query: Data) -> Spend:
    """Sum spend by key, model, day or tag. Days are in the policy's time zone."""
    asked, timezone = parse(SpendQuery, query), session.org.entry.policy.timezone
    start = _instant("from", asked.start, zone(timezone), days_on=0)
    end = _instant("to", asked.end, zone(timezone), days_on=1)
    if start is not None and end is not None and end < start:
        raise invalid("to", "must not be before `from`")
    try:
        rows = await spend(
            session.context.database, session.org_id, asked.group_by, start=start, end=end, timezone=timezone
        )
    except BadGroupError as error:
        raise invalid("group_by", str(error).removeprefix("group_by ")) from None

    def view(row: StoredRow) -> SpendRow:
        key = session.org.keys.get(row.group) if asked.group_by == "key" else None
        return SpendRow(
            group=row.group or None,
            name=key.name if key else None,
            cost_usd=row.cost,
            calls=row.calls,
            input_tokens=row.input_tokens,
            output_tokens=row.output_tokens,
            cache_read_tokens=row.cache_read_tokens,
            cache_write_tokens=row.cache_write_tokens,
        )

    return Spend(
        data=[view(row) for row in rows],
        next_cursor=None,
        group_by=asked.group_by,
        timezone=timezone,
        total_usd=sum(row.cost for row in rows),
    )


def csv_response(report: Spend) -> web.Response:
    out = io.StringIO()
    writer = csv.DictWriter(out, list(SpendRow.model_fields))
    writer.writeheader()
    for row in report.data:
        writer.writerow(row.model_dump() | {"group": _inert(row.group), "name": _inert(row.name)})
    headers = {"Content-Disposition": 'attachment; filename="spend.csv"'}
    return web.Response(text=out.getvalue(), content_type="text/csv", headers=headers)


def _inert(text: str | None) -> str | None:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text."""
    if text and (text[0] in "\t\r\n" or text.lstrip().startswith(_FORMULA_STARTS)):
        return f"'{text}"
    return text


def _instant(param: str, text: str, timezone: tzinfo, *, days_on: int) -> int | None:
    """Unix milliseconds. A day stands for its midnight, `days_on` days later."""
    if not text:
        return None
    try:
        if len(text) <= len("2026-01-31"):
            moment = datetime.combine(date.fromisoformat(text), time(), timezone)
            moment += timedelta(days=days_on if moment.date() < date.max else 0)
        else:
            moment = datetime.fromisoformat(_LOST_PLUS.sub(r"\1+", text))
        return round((moment if moment.tzinfo else moment.replace(tzinfo=timezone)).timestamp() * 1000)
    except (ValueError, OverflowError):
        problem = "must be a day such as 2026-01-31 or a time such as 2026-01-31T09:00:00Z"
        raise invalid(param, problem) from None


ENDPOINTS: Final = (Endpoint("GET", "/spend", get_spend, query=SpendQuery, csv=csv_response),)
