import pytest

from runbreaker.ledger.machine import Ledger
from runbreaker.schemas.answers import Answers, Verdict
from runbreaker.schemas.codec import ANSWERS, EVENTS
from runbreaker.schemas.events import Events
from tests.simulation.auditor import Violation
from tests.simulation.model.worker import POISON
from tests.simulation.recording import audit_recording
from tests.simulation.simulator import Simulation
from tests.support.memory_store import MemoryStore


@pytest.fixture(scope="module")
def topics():
    """A simulation's log, and what a worker would have published for it."""
    simulation = Simulation(3)
    simulation.broker.poison()
    broker = simulation.run(1000).broker
    ledger, replies, events = Ledger(MemoryStore()), [], []
    for time, record, _ in broker.records:
        output = ledger.apply(record, time) if record else ledger.reject(POISON, time)
        for (sender, _), answers in [((record and record.sender, 0), output.answers), *output.others.items()]:
            replies += [(sender.encode(), ANSWERS.encode(Answers(0, answers)))] if answers else []
        events += [EVENTS.encode(Events(output.receipts, output.runs))] if output.receipts else []
    return broker.encoded(), replies, events


def test_repeats_in_any_order_and_lost_replies_are_no_fault(topics):
    commands, replies, events = topics
    auditor = audit_recording(commands, replies[::-2], events[::-1] + events[:50])
    auditor.finish()
    assert auditor.seen["served receipt"] > 20


def test_a_lost_receipt_is_found(topics):
    commands, replies, events = topics
    with pytest.raises(Violation, match="receipt never published"):
        audit_recording(commands, replies, events[:40] + events[41:])


def test_a_receipt_from_a_forked_worker_is_found(topics):
    commands, replies, events = topics
    forked = EVENTS.decode(events[40])
    forked.receipts[0].cost += 1
    with pytest.raises(Violation, match="replay differs"):
        audit_recording(commands, replies, [*events, EVENTS.encode(forked)])


def test_an_admission_that_the_log_does_not_give_is_found(topics):
    commands, replies, events = topics
    forked = b"edge0", ANSWERS.encode(Answers(0, [Verdict(10**6, "admitted")]))
    with pytest.raises(Violation, match="replay differs"):
        audit_recording(commands, [*replies, forked], events)
