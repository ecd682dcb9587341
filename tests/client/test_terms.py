"""What the client does before anything is sent."""

import decimal
import pickle
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import pytest

from runbreaker.client import BudgetExceeded, Run, RunStopped, guard, refusal_of
from runbreaker.edge.auth.run_headers import read_run_headers
from runbreaker.schemas.commands import RunTerms


def test_the_edge_reads_the_headers_as_they_were_meant():
    tags = {"team": "search", "query": "a=b c"}
    run = Run("a/b", budget=0.5, ttl=timedelta(minutes=2), mode="strict", parent="..", tags=tags)
    assert read_run_headers(run.headers.items()) == (RunTerms("a/b", 500_000_000, 120, "strict", ".."), tags)


def test_terms_left_out_are_left_to_the_policy_and_each_run_has_its_own_id():
    assert list(Run().headers) == ["x-recovea-run-id"]
    assert Run().id != Run().id


@pytest.mark.parametrize(
    ("budget", "header"),
    [
        ("0.50", "0.500000"),
        (0, "0.000000"),
        (-0.0, "0.000000"),
        (0.1 + 0.2, "0.300000"),
        (0.3 - 0.1, "0.200000"),
        (2 / 3, "0.666666"),
        (1e-5, "0.000010"),
        (Decimal("1E+3"), "1000.000000"),
    ],
)
def test_a_budget_is_written_as_plain_digits_and_never_rounded_up(budget, header):
    with decimal.localcontext(prec=2):
        assert Run(budget=budget).headers["x-recovea-run-budget"] == header


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        *(({"budget": bad}, "budget") for bad in (-1, "$5", "0,50", "", float("nan"), float("inf"), True, 1e300)),
        *(({"id": bad}, "id") for bad in ("", "two words", "é", "x" * 129, "a\r\nx-recovea-run-budget: 99")),
        *(({"tags": bad}, "tag") for bad in ({"a": "b,c=d"}, {"a=b": "c"}, {"a": ""}, {"": "b"}, {"a": "b\n"})),
        ({"mode": "hard"}, "mode"),
        ({"parent": ""}, "parent"),
        ({"url": "localhost:8400"}, "url"),
        ({"url": "http://localhost:8400/v1/"}, "without /v1"),
    ],
)
def test_a_bad_term_is_named(terms, named):
    with pytest.raises(ValueError, match=named):
        Run(**terms)


def test_address_and_key_come_from_the_environment_and_the_key_is_not_shown(monkeypatch):
    monkeypatch.setenv("RUNBREAKER_EDGE_URL", "https://edge.example/\n")
    monkeypatch.setenv("RUNBREAKER_KEY", "secret\n")
    run = Run("a")
    assert (run.url, run.key) == ("https://edge.example", "secret")
    assert "secret" not in f"{run!r} {run.headers}"
    monkeypatch.delenv("RUNBREAKER_KEY")
    with pytest.raises(ValueError, match="RUNBREAKER_KEY"):
        Run("a").check()


def test_runs_and_refusals_can_cross_to_another_process():
    run, refusal = pickle.loads(pickle.dumps((Run("a", budget=1), BudgetExceeded("Spent.", scope="key", window="day"))))
    assert run.headers == Run("a", budget=1).headers
    assert (str(refusal), refusal.code, refusal.scope, refusal.window) == ("Spent.", "budget_exceeded", "key", "day")


def test_a_group_is_a_refusal_only_if_it_holds_nothing_else():
    stopped = RunStopped("Stopped.")
    assert refusal_of(ExceptionGroup("", [ExceptionGroup("", [stopped]), BudgetExceeded("Spent.")])) is stopped
    assert refusal_of(ExceptionGroup("", [stopped, KeyError()])) is None


def test_a_bug_in_the_handler_of_a_refusal_is_not_hidden():
    with pytest.raises(KeyError), guard():
        try:
            raise RunStopped("Stopped.")
        except RunStopped:
            {}["typo"]


def test_it_imports_the_standard_library_alone():
    code = "import sys; before = set(sys.modules); import runbreaker.client; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    foreign = {name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names}
    assert {name for name in foreign if not name.startswith("runbreaker.client")} <= {"runbreaker"}
