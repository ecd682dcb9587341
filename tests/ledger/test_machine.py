"""What may not fork the log, and changes of configuration."""

import pytest

from runbreaker.ledger.machine import Ledger
from runbreaker.schemas import commands as c
from runbreaker.schemas.codec import NewerSchemaError
from runbreaker.schemas.directory import MemberEntry
from runbreaker.schemas.levels import LEVEL
from tests.ledger.scripted import ORG, run, why


def test_bytes_that_are_no_command_name_their_offset_and_change_nothing_else(ledger):
    ledger.admit(run(ttl=60))
    restored = Ledger(ledger.store)
    offset, due = restored.next, restored.next_due()
    [receipt] = restored.reject("noise", ledger.time + 10**9).receipts
    assert (receipt.org_id, receipt.kind, receipt.detail["offset"]) == ("partition:0", "rejected", str(offset))
    assert (restored.next, restored.next_due()) == (offset + 1, due)


def test_unknown_rules_stop_the_worker(ledger):
    ledger.send(c.AdoptRules(LEVEL))
    with pytest.raises(NewerSchemaError, match="Upgrade"):
        ledger.send(c.AdoptRules(LEVEL + 1))


def test_time_never_runs_backwards(ledger):
    ledger.time -= 5000
    ledger.call(run())
    assert {receipt.recorded_at for receipt in ledger.receipts} == {ledger.time + 5000}


def test_a_tick_is_due_only_while_time_can_change_something(ledger):
    assert Ledger(ledger.store).next_due() is None
    call = ledger.admit(run(ttl=60))
    assert Ledger(ledger.store).next_due() == ledger.time + 1000
    ledger.settle(call, 0)
    assert Ledger(ledger.store).next_due() == ledger.time + 60_000


def test_a_revoked_key_loses_its_waiters_but_still_pays_for_its_calls(ledger):
    holder, waiter = ledger.admit(run(), 1), ledger.admit(run(), 1)
    ledger.change(c.RevokeKey, key_id="k")
    ledger.settle(holder, 0.1)
    assert why(ledger.now_of(waiter)) == why(ledger.call()) == "invalid_api_key"
    assert [receipt.actor for receipt in ledger.of_kind("key_revoked")] == ["ada"]
    assert len(ledger.of_kind("served")) == 1


def test_the_last_owner_stays(ledger):
    assert ledger.change(c.RemoveMember, member_id="ada").error == "conflict"
    ledger.change(c.AddMember, member=MemberEntry(ORG, "bo", "Bo", "owner", "bo's"))
    assert [ledger.change(c.RemoveMember, member_id=name).error for name in ("ada", "bo")] == ["", "conflict"]


def test_an_unknown_time_zone_changes_no_part_of_the_policy(ledger):
    assert ledger.policy(timezone="Mars/Olympus", default_budget=0).error == "invalid"
    assert why(ledger.call(run(budget=None))) == "admitted"
