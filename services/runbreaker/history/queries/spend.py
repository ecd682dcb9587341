"""Where an organization's money went in a period. Money is in nano-dollars and time in Unix milliseconds."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from runbreaker.history.clickhouse.database import UP_TO_DATE, Database
from runbreaker.history.queries.paging import position_of
from runbreaker.history.queries.receipts import MONEY, RECORDED, SPENT_AT, stored_through
from runbreaker.history.queries.scope import EVERYTHING, OF_KEYS, Scope
from runbreaker.schemas.fields import Time
from runbreaker.schemas.model_names import DATE_SUFFIX
from runbreaker.schemas.zones import zone

MAX_GROUPS: Final = 100_000
UNDATED_MODEL: Final = f"replaceRegexpOne(model, {DATE_SUFFIX!r}, '')"

_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
# `tag:NAME` is a grouping too. `tags` is all of a call's tags, as JSON.
_GROUPINGS: Final = {
    "key": "key_id",
    "model": UNDATED_MODEL,
    "provider": "provider",
    "label": "label",
    "tags": "toJSONString(mapSort(tags))",
    "day": "toString(roundDown(at, {midnights:Array(Int64)}))",
}
STILL_ESTIMATED: Final = (
    "estimated AND call_id NOT IN (SELECT call_id FROM runbreaker.receipt_log"
    " WHERE org_id = {org_id:String} AND kind = 'corrected' AND NOT estimated)"
)
# The subquery reads the large `pricing` column only where an estimate has no cost.
STILL_UNPRICED: Final = (
    f"{STILL_ESTIMATED} AND seq IN (SELECT seq FROM runbreaker.receipt_log"
    " PREWHERE org_id = {org_id:String} AND estimated AND cost = 0 WHERE position(pricing, 'model_not_priced') > 0)"
)
_DIMENSIONS: Final = "key_id, provider, model, label"
_FIGURES: Final = (
    *("cost", "calls", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "estimated_cost"),
    "unpriced_calls",
)
_SUMS: Final = ", ".join(f"sum({figure})" for figure in _FIGURES)
# A cost is recorded at or after the time at which it counts. The last two terms let the indexes serve.
_RECEIPTED: Final = f"""
WITH (SELECT (groupArray(name), groupArray(first_at)) FROM runbreaker.undated_corrections) AS undated,
    toInt64(kind != 'corrected') AS calls, if({STILL_ESTIMATED}, cost, 0) AS estimated_cost,
    toInt64({STILL_UNPRICED}) AS unpriced_calls
SELECT multiIf(spent_at != 0, spent_at, kind != 'corrected', recorded_at,
        transform(concat(org_id, '/', call_id), undated.1, undated.2, recorded_at)) AS at,
    {_DIMENSIONS}, tags, {", ".join(_FIGURES)}
FROM runbreaker.receipt_log FINAL
WHERE org_id = {{org_id:String}} AND {MONEY} AND {OF_KEYS} AND at >= {{start:Int64}} AND at < {{end:Int64}}
    AND {RECORDED} >= fromUnixTimestamp64Milli({{start:Int64}}, 'UTC')
    AND ({SPENT_AT} < {{end:Int64}} OR kind = 'corrected')
"""
# The daily totals up to the organization's seal, and the receipts after it.
_SPENT: Final = f"""(
SELECT day_start AS at, {_DIMENSIONS}, tags, {", ".join(_FIGURES)} FROM runbreaker.sealed_spend FINAL
WHERE org_id = {{org_id:String}} AND {OF_KEYS} AND at >= {{start:Int64}} AND at < {{end:Int64}}
    AND (after_seq, seq) IN (SELECT after_seq, seq FROM runbreaker.seals FINAL WHERE org_id = {{org_id:String}})
UNION ALL {_RECEIPTED} AND seq > (SELECT max(seq) FROM runbreaker.seals WHERE org_id = {{org_id:String}}))
"""


class TooManyGroupsError(ValueError):
    """There are more than MAX_GROUPS."""


class SpendRow(Struct, gc=False):
    """groups has a value for each grouping, empty for spend that has none. Calls include charges."""

    groups: tuple[str, ...]
    cost: int
    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    estimated: int
    unpriced_calls: int = 0


class TagSpend(Struct, gc=False):
    value: str
    cost: int
    calls: int


async def spend(
    database: Database,
    org_id: str,
    groupings: Sequence[str],
    scope: Scope = EVERYTHING,
    timezone: str = "UTC",
    provider: str | None = None,
) -> list[SpendRow]:
    """Only this provider's, if one is given. A model's dated names count as the model. Raises TooManyGroupsError.

    Days are YYYY-MM-DD in timezone, oldest first. Other groups come dearest first.
    """
    parameters = scope.parameters() | {"org_id": org_id, "provider": provider or ""}
    days = await _days(database, _SPENT, parameters, timezone) if "day" in groupings else {}
    columns = [
        f"tags[{{tag{n}:String}}]" if each.startswith("tag:") else _GROUPINGS[each] for n, each in enumerate(groupings)
    ]
    rows = await database.tuples(
        tuple[list[str], list[int]],
        f"SELECT [{', '.join(columns)}], [{_SUMS}] FROM {_SPENT}"
        f"{'' if provider is None else ' WHERE provider = {provider:String}'}"
        f" GROUP BY {', '.join(dict.fromkeys(columns))} LIMIT {MAX_GROUPS + 1}",
        parameters | {"midnights": list(days)} | {f"tag{n}": each[len("tag:") :] for n, each in enumerate(groupings)},
    )
    if len(rows) > MAX_GROUPS:
        raise TooManyGroupsError
    named = (
        SpendRow(tuple(days[int(it)] if by == "day" else it for by, it in zip(groupings, values, strict=True)), *totals)
        for values, totals in rows
    )
    return await asyncio.to_thread(lambda: _in_order(list(named), groupings))


async def store_totals(database: Database, org_id: str, after: int, through: int, timezone: str) -> None:
    """Write the daily totals of these receipts, for the seal that will follow."""
    source = f"({_RECEIPTED} AND seq > {{after:UInt64}} AND seq <= {{through:UInt64}})"
    parameters = EVERYTHING.parameters() | {"org_id": org_id, "after": after, "through": through}
    await database.command(
        f"INSERT INTO runbreaker.sealed_spend (org_id, after_seq, seq, day_start, {_DIMENSIONS}, tags,"
        f" {', '.join(_FIGURES)}) SELECT {{org_id:String}}, {{after:UInt64}}, {{through:UInt64}},"
        f" roundDown(at, {{midnights:Array(Int64)}}) AS day_start, {_DIMENSIONS}, mapSort(tags) AS sorted, {_SUMS}"
        f" FROM {source} GROUP BY day_start, {_DIMENSIONS}, sorted{UP_TO_DATE}",
        parameters | {"midnights": list(await _days(database, source, parameters, timezone))},
    )


async def _days(database: Database, source: str, parameters: dict[str, Any], timezone: str) -> dict[int, str]:
    """Each day by its first moment. They are cut here, so that they follow the same zone rules as the ledger's caps."""
    [(first, last)] = await database.tuples(
        tuple[Time, Time], f"SELECT min(at), max(at) FROM {source}{UP_TO_DATE}", parameters
    )
    now = round(datetime.now(UTC).timestamp() * 1000)
    start, end = (datetime.fromtimestamp((at or now) // 1000, zone(timezone)).date() for at in (first, last))
    # One day more, for a receipt that is stored between the two queries.
    dates = [start + timedelta(days) for days in range((end - start).days + 2)]
    return {round(datetime.combine(day, time(), zone(timezone)).timestamp() * 1000): str(day) for day in dates}


def _in_order(rows: list[SpendRow], groupings: Sequence[str]) -> list[SpendRow]:
    """The rows of one first group stay together."""
    totals: dict[str, int] = {}
    for row in rows:
        totals[row.groups[0]] = totals.get(row.groups[0], 0) + row.cost

    def place(row: SpendRow) -> tuple[object, ...]:
        first = 0 if groupings[0] == "day" else -totals[row.groups[0]]
        return first, row.groups[0], 0 if groupings[-1] == "day" else -row.cost, row.groups

    return sorted(rows, key=place)


async def tag_values(
    database: Database, org_id: str, name: str, *, cursor: str | None = None, limit: int = 100
) -> list[TagSpend]:
    """A tag's values, dearest first, after a cursor made of a cost and a value. Raises BadCursorError."""
    cost, value = position_of(cursor, tuple[_Int64, str]) if cursor else (2**63 - 1, "")
    rows = await database.tuples(
        tuple[str, int, int],
        f"SELECT tags[{{name:String}}] AS value, sum(cost) AS total, sum(calls) FROM {_SPENT}"
        " WHERE value != '' GROUP BY value"
        " HAVING total < {cost:Int64} OR total = {cost:Int64} AND value > {after:String}"
        " ORDER BY total DESC, value LIMIT {limit:UInt32}",
        EVERYTHING.parameters() | {"org_id": org_id, "name": name, "cost": cost, "after": value, "limit": limit},
    )
    return [TagSpend(*row) for row in rows]


async def tag_names(database: Database, org_id: str, scope: Scope = EVERYTHING, *, limit: int = 100) -> list[str]:
    """The commonest tag names among the latest 100,000 receipts of the scope's keys, in alphabetical order."""
    after = max(await stored_through(database, org_id) - 100_000, 0)
    rows = await database.tuples(
        tuple[str],
        "SELECT arrayJoin(mapKeys(tags)) AS name FROM runbreaker.receipt_log WHERE org_id = {org_id:String}"
        f" AND seq > {{after:UInt64}} AND {OF_KEYS} GROUP BY name ORDER BY count() DESC, name LIMIT {{limit:UInt32}}",
        scope.parameters() | {"org_id": org_id, "after": after, "limit": limit},
    )
    return sorted(name for (name,) in rows)
