"""The tables and the two public views."""

from decimal import Decimal

import msgspec
import pytest

from runbreaker.history import access
from runbreaker.history.migrations import LATEST, migrate, require_migrated, version
from runbreaker.history.queries.receipts import run_receipts
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.events import Receipt, RunRow, chain_hash
from tests.history.story import AWKWARD


async def select(database, sql):
    return [row async for block in access.query(database.settings, sql, 60) for row in block.rows]


@pytest.fixture
async def merges_stopped(database):
    tables = ["runbreaker.receipt_log", "runbreaker.run_states"]
    for table in tables:
        await database.command(f"SYSTEM STOP MERGES {table}")
    yield
    for table in tables:
        await database.command(f"SYSTEM START MERGES {table}")


async def test_a_plain_sum_is_right_whatever_was_inserted_twice(database, story, merges_stopped):
    story.open("r")
    for _ in range(3):
        story.add("served", "r", cost=12_500_001)
        await story.store(database)
    story.add("corrected", "r", cost=-4)
    await story.store(database)
    await story.store(database)

    ours = f"WHERE org_id = '{story.org_id}'"
    assert await database.value(int, f"SELECT count() FROM runbreaker.receipt_log {ours}") == 19
    assert await select(database, f"SELECT sum(cost_usd), count() FROM receipts {ours}") == [["0.037499999", 5]]
    assert await select(database, f"SELECT sum(spent_usd), count() FROM runs {ours}") == [["0.037499999", 1]]


async def test_an_old_state_of_a_run_that_comes_late_does_not_win(database, story, merges_stopped):
    story.open("r")
    story.close("r", "tripped")
    await story.store(database)
    await database.insert("run_states", story.records[0].runs)

    assert await select(database, f"SELECT state FROM runs WHERE org_id = '{story.org_id}'") == [["tripped"]]
    assert await select(database, f"SELECT id FROM runs WHERE org_id = '{story.org_id}' AND state = 'open'") == []


async def test_the_largest_amount_is_exact(database, story):
    story.add("charged", cost=4 * 10**18 + 1)
    await story.store(database)
    [[cost]] = await select(database, f"SELECT cost_usd FROM receipts WHERE org_id = '{story.org_id}'")
    assert Decimal(cost) == Decimal("4000000000.000000001")


async def test_the_views_have_the_public_names_and_money_is_decimal(database):
    receipts = {row[0]: row[1] for row in await select(database, "DESCRIBE receipts")}
    runs = {row[0]: row[1] for row in await select(database, "DESCRIBE runs")}
    assert receipts.keys() >= {
        *("org_id", "run_id", "seq", "kind", "recorded_at", "key_id", "tags", "call_id", "model", "input_tokens"),
        *("output_tokens", "cache_read_tokens", "cache_write_tokens", "cost_usd", "estimated", "code"),
        *("run_spent_usd", "run_budget_usd"),
    }
    assert runs.keys() >= {
        *("org_id", "run_id", "id", "key_id", "state", "mode", "parent_id", "tags", "budget_usd", "spent_usd"),
        *("opened_at", "expires_at"),
    }
    assert {kind for name, kind in (receipts | runs).items() if name.endswith("_usd")} == {"Decimal(38, 9)"}


@pytest.mark.parametrize(("message", "table"), [(Receipt, "receipt_log"), (RunRow, "run_states")])
async def test_every_field_has_a_column(database, message, table):
    """ClickHouse drops an unknown field in silence, so a field added without a migration must fail here."""
    columns = {row[0] for row in await select(database, f"DESCRIBE {table}")}
    assert columns >= set(message.__struct_fields__)


async def test_a_receipt_comes_back_exactly_and_its_hash_can_be_recomputed(database, story):
    text = "".join(AWKWARD) + "\0\n\r\t\x1b\x7f\u2028é𝄞\ufeff"
    values = {
        str: text,
        int: 2**63 - 1,
        bool: True,
        list[str]: [text, ""],
        dict[str, str]: {"z": "", text: text, "a": "1"},
    }
    given = {"org_id", "seq", "kind", "recorded_at", "run_id", "hash"}
    fields = {each.name: values[each.type] for each in msgspec.structs.fields(Receipt) if each.name not in given}
    story.open("r")
    story.add("served", "r", **fields)
    await story.store(database)

    first, second = (await run_receipts(database, story.org_id, "r")).data
    assert [first, second] == story.receipts
    assert chain_hash(first.hash, second) == second.hash


async def test_a_migration_that_was_cut_short_is_run_again_and_loses_nothing(database, story):
    story.add("charged", cost=1)
    await story.store(database)
    assert await migrate(database) == []

    await database.command("TRUNCATE TABLE runbreaker.migrations")
    with pytest.raises(SetupError, match="runbreaker migrate"):
        await require_migrated(database)
    assert len(await migrate(database)) == await version(database) == LATEST
    assert await select(database, f"SELECT count() FROM receipts WHERE org_id = '{story.org_id}'") == [[1]]
