"""Checks, holds and charges for spend that is not a model call, and a run as its key sees it."""

from urllib.parse import quote

from runbreaker.schemas.money import DOLLAR

CHECK, HOLDS, CHARGES, RUNS = (f"/runbreaker/v1/{name}" for name in ("check", "holds", "charges", "runs"))


async def test_a_check_opens_the_run_and_gives_the_refusal_that_a_call_would_get(gateway):
    reply = await gateway.call(CHECK, b"", budget="100")
    assert reply.json == {"ok": True, "run": {"id": "r", "budget_usd": "25.000000", "spent_usd": "0.000000"}}
    assert reply.headers["x-recovea-run-clamp-reason"] == "policy_max"
    await gateway.call(CHARGES, {"amount_usd": "25"})
    check, call = await gateway.call(CHECK, {}), await gateway.call()
    assert check.refusal == (402, "budget_exceeded")
    assert check.body == call.body


async def test_a_hold_is_replaced_by_its_real_cost_once(gateway):
    hold = await gateway.call(HOLDS, {"amount_usd": "0.04", "label": "image", "ttl_seconds": 30})
    assert (await gateway.get(f"{RUNS}/r")).json["held_usd"] == "0.040000"
    settle = f"{HOLDS}/{hold.json['id']}/settle"
    for _ in range(2):
        assert (await gateway.call(settle, {"amount_usd": "0.03"})).status == 200
    assert (await gateway.call(settle, {"amount_usd": "0.05"})).refusal == (409, "conflict")
    receipt = await gateway.receipt("charged")
    assert (receipt.cost, receipt.label, receipt.run_held) == (30_000_000, "image", 0)


async def test_only_its_own_key_settles_a_hold(gateway):
    hold_id = (await gateway.call(HOLDS, {"amount_usd": "1"})).json["id"]
    other = {"authorization": f"Bearer {await gateway.new_key('other')}"}
    for name, headers in (hold_id, other), ("unknown", {}), ("", {}), ("x" * 500, {}), ("%ff", {}):
        reply = await gateway.call(f"{HOLDS}/{name}/settle", {"amount_usd": "0"}, headers=headers)
        assert reply.refusal == (404, "not_found")
    await gateway.call(f"{HOLDS}/{hold_id}/settle", {"amount_usd": 0})
    run = await gateway.run()
    assert (run.spent, run.held) == (0, 0)


async def test_a_hold_that_nobody_settles_is_charged_as_an_estimate(gateway):
    await gateway.call(HOLDS, {"amount_usd": "0.04", "ttl_seconds": 1})
    receipt = await gateway.receipt("charged")
    assert (receipt.cost, receipt.estimated) == (40_000_000, True)


async def test_a_charge_is_recorded_on_a_closed_run_where_a_hold_is_refused(gateway):
    assert (await gateway.call(HOLDS, {"amount_usd": "1"}, budget="0")).refusal == (402, "budget_exceeded")
    assert (await gateway.call(CHARGES, {"amount_usd": "1"})).json["run"]["spent_usd"] == "1.000000"


async def test_an_idempotency_key_makes_a_repeat_harmless_and_a_change_a_conflict(gateway):
    for path in HOLDS, CHARGES:
        key = {"Idempotency-Key": path}
        first = await gateway.call(path, {"amount_usd": "1", "label": "a"}, headers=key)
        again = await gateway.call(path, {"label": "a", "amount_usd": 1.0}, headers=key)
        assert first.json["id"] == again.json["id"]
        for changed in (
            await gateway.call(path, {"amount_usd": "2", "label": "a"}, headers=key),
            await gateway.call(path, {"amount_usd": "1", "label": "a"}, headers=key, run="other"),
            await gateway.call(HOLDS if path == CHARGES else CHARGES, {"amount_usd": "1", "label": "a"}, headers=key),
        ):
            assert changed.refusal == (409, "idempotency_conflict")
            assert changed.headers["x-should-retry"] == "false"
    run = await gateway.run()
    assert (run.spent, run.held) == (DOLLAR, DOLLAR)
    for bad in "", "k" * 257, "é":
        reply = await gateway.call(CHARGES, {"amount_usd": "1"}, headers={"Idempotency-Key": bad})
        assert reply.refusal == (400, "invalid_idempotency_key")


async def test_a_charge_made_while_the_ledger_is_away_is_counted_once_after_its_repeat(gateway):
    gateway.log.cut = True
    refused = await gateway.call(CHARGES, {"amount_usd": "1"}, headers={"Idempotency-Key": "a"})
    assert refused.refusal == (503, "budget_unverifiable")
    assert "may still be recorded" in refused.message
    gateway.log.cut = False
    again = await gateway.call(CHARGES, {"amount_usd": "1"}, headers={"Idempotency-Key": "a"})
    assert again.json["run"]["spent_usd"] == "1.000000"


async def test_an_amount_is_exact_however_it_is_written(gateway):
    for written, amount in {
        b'"0.000000001"': "0.000000001",
        b"0.04": "0.040000",
        b"0.30000000000000004": "0.300000",
        b"1e-05": "0.000010",
        b"1e-10": "0.000000001",
        b"0": "0.000000",
        b"1000000": "1000000.000000",
    }.items():
        reply = await gateway.call(CHARGES, b'\xef\xbb\xbf{"amount_usd": %s }\r\n' % written)
        assert reply.json["amount_usd"] == amount


async def test_a_bad_body_is_refused_and_nothing_is_recorded(gateway):
    amounts = (
        b'"-1"',
        b"-1",
        b"-1e-20",
        b'"1e3"',
        b'"$5"',
        b'""',
        b"null",
        b"true",
        b"[]",
        b"1000001",
        b"1e999999999999",
    )
    bodies = [b'{"amount_usd": %s}' % amount for amount in (*amounts, b"NaN", b"1e" + b"9" * 99, b"[" * 9999)]
    bodies += [b"", b"[]", b"{}", b'{"amount_usd": 1, "label": "\\ud800"}', b'{"amount_usd": 1, "label": "\xff"}']
    fields = {"label": 7}, {"label": "x" * 257}, {"ttl_seconds": 0}, {"ttl_seconds": 86401}, {"ttl": 5}
    for body in [*bodies, *({"amount_usd": "1"} | field for field in fields)]:
        assert (await gateway.call(HOLDS, body)).refusal == (400, "invalid_body"), body
    assert (await gateway.call(HOLDS, {"amount_usd": "1", "label": "x" * 70_000})).refusal == (413, "body_too_large")
    assert await gateway.run() is None


async def test_a_run_is_read_and_finished_whatever_its_id_holds(gateway):
    for run_id in "plain", "a/b", "..", "50%25", "x/finish", "<b>?#":
        await gateway.call(CHECK, run=run_id, budget="2", headers={"x-runbreaker-tags": "a=1"})
        path = f"{RUNS}/{quote(run_id, safe='').replace('.', '%2E')}"
        run = (await gateway.get(path)).json
        assert (run["id"], run["state"], run["budget_usd"], run["tags"]) == (run_id, "open", "2.000000", {"a": "1"})
        for _ in range(2):
            assert (await gateway.call(f"{path}/finish", b"")).json["state"] == "finished"
        assert (await gateway.call(run=run_id)).refusal == (402, "run_stopped")
    assert (await gateway.get(f"{RUNS}/a/b")).json["id"] == "a/b"


async def test_only_the_key_that_opened_a_run_finishes_it(gateway):
    await gateway.call(CHECK)
    other = {"authorization": f"Bearer {await gateway.new_key('other')}"}
    assert (await gateway.call(f"{RUNS}/r/finish", headers=other)).refusal == (403, "forbidden")
    for run_id in "unknown", "%20", "x" * 129, "":
        assert (await gateway.get(f"{RUNS}/{run_id}")).refusal == (404, "not_found")
        assert (await gateway.call(f"{RUNS}/{run_id}/finish")).refusal == (404, "not_found")
