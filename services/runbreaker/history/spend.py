"""Where the money went: an organization's spend in groups, and one run's over time. Money is in nano-dollars."""

from datetime import datetime
from typing import Final

from msgspec import Struct

from runbreaker.history.database import Database
from runbreaker.history.receipts import stored_through
from runbreaker.schemas.events import RunRow
from runbreaker.schemas.zones import zone

MAX_GROUPS: Final = 100_000

_QUARTER_HOUR: Final = 900_000  # every zone's midnight falls on one
_END_OF_TIME: Final = 9_000_000_000_000  # the year 2255, which DateTime64 still holds
_GROUPS: Final = {
    "key": "key_id",
    "model": "model",
    "day": f"toString(intDiv(recorded_at, {_QUARTER_HOUR}))",
    "tag": "tags[{tag:String}]",
}
_SPENDING: Final = (
    "FROM runbreaker.receipt_log FINAL WHERE org_id = {org_id:String} AND kind IN ('served', 'charged', 'corrected')"
)
_RECORDED: Final = "fromUnixTimestamp64Milli(recorded_at, 'UTC')"
_TOTALS: Final = (
    "sum(cost) AS cost, countIf(kind != 'corrected') AS calls, sum(input_tokens) AS input_tokens,"
    " sum(output_tokens) AS output_tokens, sum(cache_read_tokens) AS cache_read_tokens,"
    " sum(cache_write_tokens) AS cache_write_tokens"
)
_IN_RUN: Final = (
    "run_id IN (SELECT id FROM runbreaker.run_tree WHERE org_id = {org_id:String} AND root_id = {id:String})"
    f" AND {_RECORDED} >= fromUnixTimestamp64Milli({{opened_at:Int64}}, 'UTC')"
)


class BadGroupError(ValueError):
    """The spend cannot be grouped that way."""


class SpendRow(Struct):
    """group is a key's id, a model, a date or a tag's value; empty for spend that has none. Calls include charges."""

    group: str
    cost: int
    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


class SpendPoint(Struct):
    """What a run had spent at a time in Unix milliseconds."""

    at: int
    spent: int


async def spend(
    database: Database,
    org_id: str,
    group_by: str,
    *,
    start: int | None = None,
    end: int | None = None,
    timezone: str = "UTC",
) -> list[SpendRow]:
    """Spend recorded from start up to but not at end, by `key`, `model`, `day` or `tag:NAME`.

    Days are YYYY-MM-DD in timezone, oldest first. Other groups come dearest first. Raises BadGroupError.
    """
    kind, colon, tag = group_by.partition(":")
    if kind not in _GROUPS or not (tag if kind == "tag" else not colon):
        raise BadGroupError("group_by must be key, model, day or tag:NAME")
    rows = await database.rows(
        SpendRow,
        f"SELECT {_GROUPS[kind]} AS `group`, {_TOTALS} {_SPENDING}"
        f" AND {_RECORDED} >= fromUnixTimestamp64Milli({{start:Int64}}, 'UTC')"
        f" AND {_RECORDED} < fromUnixTimestamp64Milli({{end:Int64}}, 'UTC') GROUP BY `group`"
        f" ORDER BY cost DESC, `group`{'' if kind == 'day' else f' LIMIT {MAX_GROUPS + 1}'}",
        {"org_id": org_id, "tag": tag, "start": _bound(start, 0), "end": _bound(end, _END_OF_TIME)},
    )
    if kind == "day":
        return _by_day(rows, timezone)
    if len(rows) > MAX_GROUPS:
        raise BadGroupError(f"group_by gives more than {MAX_GROUPS:,} groups; choose a shorter period")
    return rows


def _bound(time: int | None, default: int) -> int:
    return default if time is None else min(max(time, 0), _END_OF_TIME)


def _by_day(quarters: list[SpendRow], timezone: str) -> list[SpendRow]:
    """Days are cut here, not in ClickHouse, so that they follow the same zone rules as the ledger's caps."""
    days: dict[str, SpendRow] = {}
    for quarter in quarters:
        date = datetime.fromtimestamp(int(quarter.group) * _QUARTER_HOUR // 1000, zone(timezone)).date().isoformat()
        day = days.setdefault(date, SpendRow(date, 0, 0, 0, 0, 0, 0))
        for field in SpendRow.__struct_fields__[1:]:
            setattr(day, field, getattr(day, field) + getattr(quarter, field))
    return [days[date] for date in sorted(days)]


async def spend_over_time(database: Database, run: RunRow, *, points: int = 240) -> list[SpendPoint]:
    """A run's spend as it grew, sub-runs included: 0 at its opening, then at most `points` steps."""
    steps = await database.tuples(
        tuple[int, int],
        "SELECT max(at), sum(cost) FROM (SELECT recorded_at AS at, sum(cost) AS cost, max(at) OVER () AS last"
        f" {_SPENDING} AND {_IN_RUN} GROUP BY at)"
        " GROUP BY intDiv((at - {opened_at:Int64}) * {points:Int64}, last - {opened_at:Int64} + 1) ORDER BY 1",
        {"org_id": run.org_id, "id": run.id, "opened_at": run.opened_at, "points": points},
    )
    curve = [SpendPoint(run.opened_at, 0)]
    for at, cost in steps:
        curve.append(SpendPoint(at, curve[-1].spent + cost))
    return curve


async def run_spend(database: Database, run: RunRow, *, limit: int = 50) -> list[SpendRow]:
    """A run's spend by model, or by label where there is none, sub-runs included. Dearest first."""
    return await database.rows(
        SpendRow,
        f"SELECT if(model = '', label, model) AS `group`, {_TOTALS} {_SPENDING} AND {_IN_RUN}"
        " GROUP BY `group` ORDER BY cost DESC, `group` LIMIT {limit:UInt32}",
        {"org_id": run.org_id, "id": run.id, "opened_at": run.opened_at, "limit": limit},
    )


async def tag_names(database: Database, org_id: str, *, limit: int = 100) -> list[str]:
    """The commonest tag names among the latest 100,000 receipts, in alphabetical order."""
    rows = await database.tuples(
        tuple[str],
        "SELECT arrayJoin(mapKeys(tags)) AS name FROM runbreaker.receipt_log WHERE org_id = {org_id:String}"
        " AND seq > {after:UInt64} GROUP BY name ORDER BY count() DESC, name LIMIT {limit:UInt32}",
        {"org_id": org_id, "after": max(await stored_through(database, org_id) - 100_000, 0), "limit": limit},
    )
    return sorted(name for (name,) in rows)
