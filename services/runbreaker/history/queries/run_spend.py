"""Where one run's money and time went, sub-runs included. Each query reads that run's receipts only."""

from typing import Any, Final

from msgspec import Struct

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.queries.receipts import MONEY, RECORDED
from runbreaker.history.queries.spend import UNDATED_MODEL
from runbreaker.schemas.events import Receipt, RunRow
from runbreaker.schemas.receipts import Looping

LEAST_REPEATS: Final = 3

_TREE: Final = "FROM runbreaker.run_tree WHERE org_id = {org_id:String}"
_IN_RUN: Final = (
    "FROM runbreaker.receipt_log FINAL WHERE org_id = {org_id:String}"
    " AND run_id IN (SELECT id FROM runbreaker.run_tree WHERE org_id = {org_id:String} AND root_id = {id:String})"
    f" AND {RECORDED} >= fromUnixTimestamp64Milli({{opened_at:Int64}}, 'UTC')"
)
# Each call once, at its own time, with its corrections added to its cost.
_CALLS: Final = (
    "FROM (SELECT *, sum(cost) OVER same_call AS cost_now"
    f" {_IN_RUN} AND {MONEY} WINDOW same_call AS (PARTITION BY run_id, call_id))"
    " WHERE kind != 'corrected'"
)
_TOTALS: Final = "sum(cost) AS spent, countIf(kind != 'corrected') AS calls"


class SpendPoint(Struct):
    """What a run had spent at a time in Unix milliseconds."""

    at: int
    spent: int


class Item(Struct):
    """A model, or a tool's label."""

    name: str
    spent: int
    calls: int


class Agent(Struct):
    """An agent that named itself, or else a sub-run with all under it, or with neither the run itself."""

    agent_id: str
    sub_run_id: str
    spent: int
    calls: int
    waited_ms: int


class Waiting(Struct):
    """Sums over the requests that one limit kept waiting, and over those that did not wait where limit is empty."""

    limit: str
    calls: int
    waited_ms: int
    duration_ms: int
    held: int
    spent: int


class Repeat(Struct):
    """Calls of one agent that carried the same step."""

    tools: list[str]
    spent: int
    calls: int


class Conversation(Struct):
    """One agent's calls to one model. The misses are those since the last call that was mostly read from the cache."""

    model: str
    calls: int
    first_input: int
    last_input: int
    hits: int
    misses: int
    misses_spent: int


async def spend_over_time(database: Database, run: RunRow, *, points: int = 240) -> list[SpendPoint]:
    """0 at the run's opening, then at most `points` steps."""
    steps = await database.tuples(
        tuple[int, int],
        "SELECT max(at), sum(cost) FROM (SELECT recorded_at AS at, sum(cost_now) AS cost, max(at) OVER () AS last"
        f" {_CALLS} GROUP BY at)"
        " GROUP BY intDiv((at - {opened_at:Int64}) * {points:Int64}, last - {opened_at:Int64} + 1) ORDER BY 1",
        _of(run, points=points),
    )
    curve = [SpendPoint(run.opened_at, 0)]
    for at, cost in steps:
        curve.append(SpendPoint(at, curve[-1].spent + cost))
    return curve


async def by_item(database: Database, run: RunRow, *, limit: int = 50) -> list[Item]:
    """Dearest first."""
    return await database.rows(
        Item,
        f"SELECT if(model = '', label, {UNDATED_MODEL}) AS name, {_TOTALS}"
        f" {_IN_RUN} AND {MONEY} GROUP BY name ORDER BY spent DESC, name LIMIT {{limit:UInt32}}",
        _of(run, limit=limit),
    )


async def by_agent(database: Database, run: RunRow, *, limit: int = 50) -> list[Agent]:
    """Dearest first."""
    return await database.rows(
        Agent,
        f"WITH (SELECT (groupArray(id), groupArray(root_id)) {_TREE} AND root_id IN"
        f" (SELECT id {_TREE} AND root_id = {{id:String}} AND depth = 1)) AS under"
        f" SELECT agent_id, if(agent_id = '', transform(run_id, under.1, under.2, ''), '') AS sub_run_id, {_TOTALS},"
        f" sum(waited_ms) AS waited_ms {_IN_RUN} AND {MONEY} GROUP BY agent_id, sub_run_id"
        " ORDER BY spent DESC, agent_id, sub_run_id LIMIT {limit:UInt32}",
        _of(run, limit=limit),
    )


async def waiting(database: Database, run: RunRow) -> list[Waiting]:
    """The longest first."""
    rows = await database.tuples(
        tuple[str, int, int, int, int, int],
        "SELECT if(waited_ms = 0, '', coalesce(nullIf(detail['waited_for'], ''), 'run')) AS waited_for, count(),"
        " sum(waited_ms), sum(duration_ms), sumIf(hold, kind = 'served'), sumIf(cost, kind = 'served')"
        f" {_IN_RUN} AND (kind IN ('served', 'charged') OR kind IN ('refused', 'cancelled') AND waited_ms > 0)"
        " GROUP BY waited_for ORDER BY 3 DESC",
        _of(run),
    )
    return [Waiting(*row) for row in rows]


async def repeats(database: Database, run: RunRow, *, limit: int = 4) -> list[Repeat]:
    """Dearest first. A call that the provider failed is no repeat: it has to be sent again."""
    return await database.rows(
        Repeat,
        f"SELECT any(tools) AS tools, sum(cost_now) AS spent, count() AS calls {_CALLS} AND step != ''"
        f" AND NOT startsWith(code, 'provider_') GROUP BY run_id, agent_id, step HAVING calls >= {LEAST_REPEATS}"
        " ORDER BY spent DESC, calls DESC, min(seq) LIMIT {limit:UInt32}",
        _of(run, limit=limit),
    )


async def looped(database: Database, run: RunRow, looping: Receipt) -> Repeat:
    """The calls that carried the steps of the cycle that a `looping` receipt reports, with those steps' tools."""
    ours = "run_id = {id:String} AND agent_id = {agent_id:String} AND step != ''"
    [row] = await database.tuples(
        tuple[list[str], int, int],
        "SELECT arrayDistinct(arrayFlatten(arraySort(groupArray((seq, tools))).2)),"
        f" sum(cost_now) AS spent, count() AS calls {_CALLS} AND {ours} AND (step = {{step:String}} OR step IN ("
        f"SELECT step {_IN_RUN} AND kind = 'served' AND {ours} AND step != {{step:String}} AND seq < {{seq:UInt64}}"
        " GROUP BY step ORDER BY max(seq) DESC LIMIT {others:UInt32}))",
        _of(run, agent_id=looping.agent_id, step=looping.step, seq=looping.seq, others=Looping.of(looping).period - 1),
    )
    return Repeat(*row)


async def dearest_conversation(database: Database, run: RunRow) -> Conversation | None:
    rows = await database.rows(
        Conversation,
        "WITH cache_read_tokens * 2 >= input_tokens AS hit, maxIf(seq, hit) AS last_hit,"
        " arrayFilter(call -> call.1 > last_hit, groupArray((seq, cost_now))) AS since"
        " SELECT model, count() AS calls, argMin(input_tokens, seq) AS first_input,"
        " argMax(input_tokens, seq) AS last_input, countIf(hit) AS hits, length(since) AS misses,"
        f" arraySum(since.2) AS misses_spent {_CALLS} AND kind = 'served' AND input_tokens > 0 AND NOT estimated"
        " GROUP BY run_id, agent_id, model ORDER BY sum(cost_now) DESC LIMIT 1",
        _of(run),
    )
    return next(iter(rows), None)


def _of(run: RunRow, **more: object) -> dict[str, Any]:
    return {"org_id": run.org_id, "id": run.id, "opened_at": run.opened_at, **more}
