"""Replays past top-level runs, call by call, under other budgets."""

from collections.abc import Sequence
from typing import Final

from msgspec import Struct, structs

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.queries.receipts import MONEY, RECORDED
from runbreaker.history.queries.runs import NEWEST_FIRST, RunFilter, conditions
from runbreaker.history.queries.seals import latest_seal

MAX_REPLAYED: Final = 50_000

# Follows `WITH chosen AS (...),`. A request is refused if those before it had reached the budget. One that really was
# refused is replayed at no cost, and a correction counts in its call's place. No budget refuses a charge.
_REPLAY: Final = f"""
    family AS (
        SELECT DISTINCT root_id, id FROM runbreaker.run_tree
        WHERE org_id = {{org_id:String}} AND root_id IN (SELECT id FROM chosen)),
    calls AS (
        SELECT run_id, min(seq) AS place, sum(cost) AS amount, max(kind IN ('served', 'refused') OR hold > 0) AS asked,
            maxIf(run_budget, kind = 'refused' AND code = 'budget_exceeded' AND detail['scope'] = 'run'
                AND detail['ancestor'] = '') AS refused_under
        FROM runbreaker.receipt_log FINAL
        WHERE org_id = {{org_id:String}} AND ({MONEY} OR kind = 'refused') AND run_id IN (SELECT id FROM family)
            AND {RECORDED} >= fromUnixTimestamp64Milli({{start:Int64}}, 'UTC')
        GROUP BY run_id, if(kind = 'refused', toString(seq), call_id)),
    histories AS (
        SELECT root_id IN (SELECT id FROM chosen WHERE state = 'finished') AS finished,
            arraySort(groupArray((place, amount, asked))) AS requests,
            arrayPushFront(arrayPopBack(arrayCumSum(requests.2)), 0) AS before,
            maxIf(refused_under, run_id = root_id) AS really_cut_at
        FROM calls JOIN family ON calls.run_id = family.id GROUP BY root_id)
SELECT budget, countIf(refused) AS cut, countIf(refused AND finished) AS finished_cut, sum(unspent) AS saved
FROM (
    SELECT budget, finished, arrayMap((request, spent) -> request.3 AND spent >= budget, requests, before) AS over,
        has(over, 1) OR (really_cut_at > 0 AND budget <= really_cut_at) AS refused,
        arraySum((request, is_over) -> if(is_over, request.2, 0), requests, over) AS unspent
    FROM histories ARRAY JOIN {{budgets:Array(Int64)}} AS budget)
GROUP BY budget
"""


class PastRun(Struct, array_like=True):
    spent: int
    state: str
    looped: bool
    opened_at: int


class Outcome(Struct):
    """The runs that would have had a call refused, those of them that in fact finished, and what was not spent."""

    budget: int
    cut: int = 0
    finished_cut: int = 0
    saved: int = 0


async def past_runs(database: Database, org_id: str, where: RunFilter) -> list[PastRun]:
    """The newest MAX_REPLAYED top-level runs that match, have ended or fallen idle, and have all their receipts."""
    sealed_at = (await latest_seal(database, org_id)).recorded_at
    scope = structs.replace(where.scope, start=max(where.scope.start or 0, sealed_at + 1))
    matching, parameters = conditions(structs.replace(where, top_level=True, scope=scope))
    return await database.tuples(
        PastRun,
        f"SELECT spent, state, toBool(looping_at), opened_at {_chosen(matching)}",
        parameters | {"org_id": org_id, "limit": MAX_REPLAYED},
    )


async def replay(
    database: Database, org_id: str, where: RunFilter, runs: Sequence[PastRun], budgets: Sequence[int]
) -> list[Outcome]:
    """An outcome for each of these different budgets, over the runs that past_runs gave."""
    if not runs:
        return [Outcome(budget) for budget in budgets]
    # Runs that opened meanwhile are left out, so that both answers are about the same ones.
    scope = structs.replace(where.scope, start=runs[-1].opened_at, end=runs[0].opened_at + 1)
    matching, parameters = conditions(structs.replace(where, top_level=True, scope=scope))
    rows = await database.rows(
        Outcome,
        f"WITH chosen AS (SELECT id, state {_chosen(matching)}), {_REPLAY}",
        parameters | {"org_id": org_id, "limit": MAX_REPLAYED, "budgets": list(budgets)},
    )
    outcomes = {row.budget: row for row in rows}
    return [outcomes.get(budget, Outcome(budget)) for budget in budgets]


def _chosen(matching: str) -> str:
    return (
        f"FROM runbreaker.run_states FINAL WHERE org_id = {{org_id:String}} AND {matching}"
        f" AND (closed_at != 0 OR idle_at != 0) {NEWEST_FIRST} LIMIT {{limit:UInt32}}"
    )
