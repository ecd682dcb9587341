import pytest

from tests.faults.judge import CHECKS, says_closed
from tests.faults.plans import LONG, STAGES

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_through_every_fault(evidence, check):
    assert list(check(evidence)) == []


def test_the_load_met_the_faults_and_gave_every_check_something_to_judge(evidence):
    kinds = {receipt.kind for receipt in evidence.receipts}
    assert kinds >= {"served", "charged", "held", "refused", "tripped", "key_revoked"}
    assert {attempt.status for attempt in evidence.attempts} >= {0, 200, 401, 402, 503}
    assert {attempt.refusal for attempt in evidence.attempts} >= {"max_calls", "loop_detected", "run_paused"}
    assert any(attempt.tag in evidence.bill and not attempt.limited for attempt in evidence.attempts)
    assert any(attempt.cut == "budget_exceeded" for attempt in evidence.attempts)
    assert any(map(says_closed, evidence.attempts))


def test_the_long_set_has_300_faults_and_every_kind():
    assert sum(sum(plan.values()) for plan in LONG.values()) >= 300
    kinds = {name for stage in STAGES.values() for name, method in vars(stage).items() if hasattr(method, "needs")}
    assert kinds == {name for plan in LONG.values() for name in plan}
