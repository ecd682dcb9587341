"""A large history, made inside ClickHouse. The rows have a real one's shape and size, but not its hash chain.

A receipt is written every 8 ms. Ordinary runs have ten receipts each, 200 runs at a time, and one in
twenty trips. The featured run has ten sub-runs, and 1,000 receipts among them in the middle of the history.
"""

import asyncio

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.writing.batches import write
from runbreaker.history.writing.chains import Chain

FEATURED = "nightly-7"
_FEATURED_RECEIPTS = 1000
_STEP = 500_000
_COST = 12_500_000
_PRICING = (
    '{"prices":"genai-prices 0.4.0","units":{"input":{"count":1000,"per_mtok":"5.000000"},'
    '"output":{"count":500,"per_mtok":"15.000000"}}}'
)

_RECEIPTS = f"""
INSERT INTO runbreaker.receipt_log (org_id, seq, kind, recorded_at, run_id, key_id, call_id, tags, model,
    input_tokens, output_tokens, cost, run_spent, run_budget, event, pricing, hash)
WITH
    toInt64(number) - {{middle:Int64}} AS offset,
    offset >= 0 AND offset % {{spacing:Int64}} = 0 AND offset < {{spacing:Int64}} * {_FEATURED_RECEIPTS} AS featured,
    intDiv(offset, {{spacing:Int64}}) AS nth,
    intDiv(number, 2000) * 200 + number % 200 AS run,
    if(featured, intDiv(nth, 11), intDiv(number % 2000, 200)) AS turn,
    multiIf(turn = 0, 'opened', NOT featured AND turn = 9 AND run % 20 = 7, 'tripped', 'served') AS kind,
    kind = 'served' AS call
SELECT 'default', {{after:UInt64}} + number + 1, kind, {{start:Int64}} + number * 8,
    multiIf(NOT featured, lower(hex(sipHash128(run))), nth % 11 = 0, '{FEATURED}', concat('part-', nth % 11)),
    concat('key_', run % 20), if(call, concat('5c1f0e6a9b3d7c42-', number), ''),
    map('team', concat('team-', run % 8), 'customer', concat('customer-', run % 500)), if(call, 'gpt-5-mini', ''),
    1000 * call, 500 * call, {_COST} * call, {_COST} * turn, 25000000000, if(kind = 'tripped', 'run.tripped', ''),
    if(call, '{_PRICING}', ''), lower(hex(SHA256(toString(number))))
FROM numbers({{first:UInt64}}, {{count:UInt64}})
"""
_RUNS = f"""
INSERT INTO runbreaker.run_states (org_id, id, seq, key_id, state, mode, ancestors, tags, budget, declared, spent,
    own_spent, opened_at, expires_at)
SELECT 'default', run_id, max(seq), any(key_id), if(countIf(kind = 'tripped') > 0, 'tripped', 'open'), 'line',
    if(startsWith(run_id, 'part-'), ['{FEATURED}'], []), any(tags), max(run_budget), max(run_budget), sum(cost),
    sum(cost), min(recorded_at), min(recorded_at) + 86400000
FROM runbreaker.receipt_log WHERE run_id != '' GROUP BY run_id
"""
_TREE = """
INSERT INTO runbreaker.run_tree
SELECT org_id, root_id, depth - 1, newest_first, id FROM runbreaker.run_states
ARRAY JOIN arrayPushFront(ancestors, id) AS root_id, arrayEnumerate(arrayPushFront(ancestors, id)) AS depth
"""
_MARKS = """
INSERT INTO runbreaker.receipt_marks (org_id, mark, seq, run_id, event)
SELECT org_id, 'event', seq, run_id, event FROM runbreaker.receipt_log WHERE event != ''
"""


async def fill(database: Database, receipts: int, after: int, opened_at: int, span: int) -> None:
    """Add receipts after seq `after`. The featured run opens at opened_at, and lasts for `span` of them."""
    middle = (receipts - span) // 2
    shape = {
        "after": after,
        "start": opened_at - middle * 8,
        "middle": middle,
        "spacing": span // _FEATURED_RECEIPTS,
    }
    for first in range(0, receipts, _STEP):
        await database.command(_RECEIPTS, shape | {"first": first, "count": min(_STEP, receipts - first)})
    for statement in _RUNS, _TREE, _MARKS:
        await database.command(statement)
    await write(database, [], [], {"default": Chain(after + receipts)})
    while await database.value(int, "SELECT count() FROM system.merges"):
        await asyncio.sleep(0.5)
