"""Queries about an organization's runs. Money is in nano-dollars and time in Unix milliseconds."""

from collections.abc import Mapping
from typing import Final

from msgspec import Struct

from runbreaker.history.database import Database
from runbreaker.history.paging import Page, Position, page_of, position_of
from runbreaker.schemas.events import RunRow

MAX_COUNTED: Final = 10_000

_RUNS: Final = "SELECT * FROM runbreaker.run_states FINAL WHERE org_id = {org_id:String}"
_TREE: Final = "FROM runbreaker.run_tree WHERE org_id = {org_id:String}"
_AFTER: Final = "(newest_first > {after:Int64} OR newest_first = {after:Int64} AND id > {after_id:String})"


class RunFilter(Struct, frozen=True):
    """A run must match every field that is set. search is any part of its id or of a tag's value, in any case."""

    state: str = ""
    key_id: str = ""
    tags: Mapping[str, str] = {}
    parent_id: str = ""
    top_level: bool = False
    search: str = ""


class RunCounts(Struct):
    """The runs opened since a time, by state, and what they spent. With capped, the newest MAX_COUNTED only."""

    by_state: dict[str, int]
    spent: int
    capped: bool


async def list_runs(
    database: Database, org_id: str, where: RunFilter | None = None, *, cursor: str | None = None, limit: int = 50
) -> Page[RunRow]:
    """Newest first. Raises BadCursorError."""
    where = where or RunFilter()
    opened_at, after_id = position_of(cursor, tuple[Position, str]) if cursor else (0, "")
    after = _AFTER if cursor else "true"
    conditions = {
        after: True,
        "state = {state:String}": where.state,
        "key_id = {key_id:String}": where.key_id,
        "empty(ancestors)": where.top_level,
        "arrayAll((name, value) -> mapContains(tags, name) AND tags[name] = value,"
        " {names:Array(String)}, {values:Array(String)})": where.tags,
        "arrayExists(text -> positionCaseInsensitiveUTF8(text, {search:String}) > 0,"
        " arrayPushFront(mapValues(tags), id))": where.search,
        f"(newest_first, id) IN (SELECT newest_first, id {_TREE} AND root_id = {{parent_id:String}} AND depth = 1"
        f" AND {after})": where.parent_id,
    }
    matching = " AND ".join(condition for condition, wanted in conditions.items() if wanted)
    rows = await database.rows(
        RunRow,
        f"{_RUNS} AND {matching} ORDER BY org_id, newest_first, id LIMIT {{limit:UInt32}}",
        {
            "org_id": org_id,
            "after": -opened_at,
            "after_id": after_id,
            "state": where.state,
            "key_id": where.key_id,
            "names": list(where.tags),
            "values": list(where.tags.values()),
            "search": where.search,
            "parent_id": where.parent_id,
            "limit": limit + 1,
        },
    )
    return page_of(rows, limit, lambda run: (run.opened_at, run.id))


async def get_runs(database: Database, org_id: str, run_ids: list[str]) -> list[RunRow]:
    """Those of these runs that exist, in no order. A server takes a few hundred ids at a time."""
    return await database.rows(
        RunRow,
        f"{_RUNS} AND (newest_first, id) IN"
        f" (SELECT newest_first, id {_TREE} AND root_id IN {{run_ids:Array(String)}} AND depth = 0)",
        {"org_id": org_id, "run_ids": run_ids},
    )


async def get_run(database: Database, org_id: str, run_id: str) -> RunRow | None:
    return next(iter(await get_runs(database, org_id, [run_id])), None)


async def sub_runs(
    database: Database, org_id: str, run_id: str, *, cursor: str | None = None, limit: int = 50
) -> Page[RunRow]:
    """A run's own children, newest first."""
    return await list_runs(database, org_id, RunFilter(parent_id=run_id), cursor=cursor, limit=limit)


async def count_runs(database: Database, org_id: str, since: int = 0) -> RunCounts:
    rows = await database.tuples(
        tuple[str, int, int],
        "SELECT state, count(), sum(own_spent) FROM (SELECT state, own_spent FROM runbreaker.run_states FINAL"
        " WHERE org_id = {org_id:String} AND newest_first <= {until:Int64}"
        " ORDER BY org_id, newest_first, id LIMIT {limit:UInt32}) GROUP BY state",
        {"org_id": org_id, "until": -since, "limit": MAX_COUNTED},
    )
    by_state = {state: count for state, count, _ in rows}
    return RunCounts(by_state, sum(spent for _, _, spent in rows), sum(by_state.values()) == MAX_COUNTED)
