"""Sub-runs rise with their parent, and however many there are, they slow neither its calls nor its raise."""

import pytest

from runbreaker.ledger.machine import Ledger
from runbreaker.ledger.runs import budgets
from runbreaker.schemas import commands as c
from tests.ledger.scripted import ORG, ScriptedLedger, run, usd


def with_sub_runs(count, level):
    ledger = ScriptedLedger(level=level)
    ledger.call(run(at_line="pause"))
    for number in range(count):
        ledger.ask(c.Check, key_id="k", run=run(f"{number:064}", None, parent_id="r"))
    ledger.adopt()
    return ledger


def apply(ledger, command):
    """Without the auditor, which expects a raise to end within its record."""
    machine = Ledger(ledger.store)
    output = machine.apply(c.Commands("console", 0, [command]), ledger.time)
    ledger.store.write(machine.checkpoint().rows)
    risen = [int(each.run_id) for each in output.receipts if each.kind == "budget_changed" and each.run_id != "r"]
    return risen, machine.next_due() == ledger.time


@pytest.mark.parametrize("level", [2, 3])
def test_a_parents_row_does_not_grow_with_its_sub_runs(level):
    def size(count):
        ledger = with_sub_runs(count, level)
        ledger.call(run())
        return len(ledger.store.get("runs", f"{ORG}/r".encode()))

    assert size(20) == size(1)


@pytest.mark.parametrize("level", [2, 3])
def test_a_raise_reaches_every_open_sub_run_a_few_at_a_time(level, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_RISEN", 3)
    ledger = with_sub_runs(10, level)
    for number in 9, 4, 0:
        ledger.change(c.Stop, run_id=f"{number:064}")
    for budget in 2, 3:
        risen, due = apply(ledger, ledger.command(c.Raise, actor="ada", run_id="r", budget=usd(budget)))
        assert (len(risen), due) == (3, True)
        more = [apply(ledger, c.Tick()) for _ in range(2)]
        assert sorted(risen + more[0][0] + more[1][0]) == [1, 2, 3, 5, 6, 7, 8]
        assert [due for _, due in more] == [True, False]
