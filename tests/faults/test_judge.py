"""Every check can fail: each is shown the evidence of a real run, with one thing in it made false."""

import pickle
from dataclasses import replace

import pytest
from msgspec import structs

from runbreaker.schemas.codec import ANSWERS, EVENTS
from runbreaker.schemas.events import Events
from tests.faults import judge
from tests.faults.evidence import Billed

pytestmark = pytest.mark.timeout(1200)

LATE = 10**9  # a seq beyond all others


@pytest.fixture
def doctored(evidence):
    """A copy, without what the original has decoded and cached."""
    return pickle.loads(pickle.dumps(replace(evidence)))


def caught(check, doctored, words):
    [violation] = check(replace(doctored))
    assert words in violation


def served(evidence):
    """A plain call on a healthy run that went well, and its receipt."""
    receipts = {each.tags["call"]: each for each in evidence.receipts if each.kind == "served" and not each.estimated}
    return next(
        (attempt, receipts[attempt.tag])
        for attempt in evidence.attempts
        if attempt.tag in receipts and attempt.kind == "plain" and attempt.run_id in evidence.healthy
    )


def publish(evidence, *receipts, runs=()):
    """Of two receipts with one seq, the judge reads the later."""
    evidence.partitions[-1].events.append(EVENTS.encode(Events(list(receipts), list(runs))))


def serve_again(evidence, attempt, **changes):
    last = max(each.ended for each in evidence.attempts)
    evidence.attempts.append(replace(attempt, tag="again", began=last + 1, status=200, refusal="", **changes))


def test_a_command_missing_from_the_log(doctored):
    commands = doctored.partitions[0].commands
    del commands[len(commands) // 2 :]
    caught(judge.the_auditor_agrees, doctored, "replay differs")


def test_a_call_that_the_ledger_never_admitted(doctored):
    call_id = served(doctored)[1].call_id
    for index, (time, key, value) in enumerate(doctored.replies):
        reply = ANSWERS.decode(value)
        reply.answers = [answer for answer in reply.answers if getattr(answer, "call_id", "") != call_id]
        doctored.replies[index] = time, key, ANSWERS.encode(reply)
    caught(judge.nothing_served_without_admission, doctored, "no time")


def test_a_call_served_before_its_admission(doctored):
    attempt, _ = served(doctored)
    doctored.bill[attempt.tag][0].at = attempt.began - 0.01
    caught(judge.nothing_served_without_admission, doctored, attempt.tag)


@pytest.mark.parametrize("error", [1, -1])
def test_a_charge_that_is_a_nano_dollar_off(doctored, error):
    doctored.bill[served(doctored)[0].tag][0].cost += error
    caught(judge.each_bill_charged_once, doctored, "for a bill of")


def test_a_call_charged_twice(doctored):
    publish(doctored, structs.replace(served(doctored)[1], seq=LATE))
    caught(judge.each_bill_charged_once, doctored, "not charged once")


def test_a_call_sent_twice(doctored):
    doctored.bill[served(doctored)[0].tag] *= 2
    caught(judge.each_bill_charged_once, doctored, "to the provider twice")


def test_a_charge_with_no_bill(doctored):
    del doctored.bill[served(doctored)[0].tag]
    caught(judge.each_bill_charged_once, doctored, "for a bill of 0")


def test_an_estimate_below_the_bill(doctored):
    _, receipt = served(doctored)
    publish(doctored, structs.replace(receipt, estimated=True, cost=receipt.cost - 1))
    caught(judge.each_bill_charged_once, doctored, "below the bill")


@pytest.mark.parametrize("limited", [True, False])
def test_a_call_never_charged_though_its_edge_was_killed(doctored, limited):
    attempt, _ = served(doctored)
    doctored.killed.add(attempt.life)
    doctored.attempts.append(replace(attempt, tag="free", limited=limited))
    doctored.bill["free"] = [Billed(attempt.began + 10_000, 1)]
    caught(judge.each_bill_charged_once, doctored, "charged 0")


def test_an_answered_call_left_as_an_estimate_by_a_killed_edge(doctored):
    attempt, receipt = served(doctored)
    doctored.killed.add(attempt.life)
    attempt.status, attempt.ended = 200, doctored.bill[attempt.tag][0].at + doctored.ledger_wait / 2
    publish(doctored, structs.replace(receipt, estimated=True))
    caught(judge.each_answered_call_is_exact, doctored, attempt.tag)


def test_an_estimate_from_an_edge_that_came_to_no_harm(doctored):
    attempt, receipt = served(doctored)
    attempt.life = 0
    publish(doctored, structs.replace(receipt, estimated=True))
    caught(judge.each_estimate_has_a_cause, doctored, attempt.tag)


def test_a_call_served_on_a_closed_run(doctored):
    serve_again(doctored, next(filter(judge.says_closed, doctored.attempts)), kind="plain", scope="")
    caught(judge.no_run_rearmed, doctored, "served on a closed run")


def test_a_run_opened_anew(doctored):
    opened = next(receipt for receipt in doctored.receipts if receipt.kind == "opened")
    publish(doctored, structs.replace(opened, seq=LATE))
    caught(judge.no_run_rearmed, doctored, "opened 2 times")


def test_a_tripped_run_whose_row_is_open_again(doctored):
    row = next(row for events in doctored.events for row in events.runs if row.state == "tripped")
    publish(doctored, runs=[structs.replace(row, seq=LATE, state="open")])
    caught(judge.no_run_rearmed, doctored, "and later")


@pytest.mark.parametrize("limited", [True, False])
def test_a_call_served_with_a_revoked_key(doctored, limited):
    serve_again(doctored, next(each for each in doctored.attempts if (each.status, each.limited) == (401, limited)))
    caught(judge.no_key_revived, doctored, "revoked key")


def test_a_healthy_run_tripped(doctored):
    publish(doctored, structs.replace(served(doctored)[1], seq=LATE, kind="tripped"))
    caught(judge.no_healthy_run_tripped, doctored, "tripped")


@pytest.mark.parametrize("status", [401, 500])
def test_an_outage_that_looks_like_something_else(doctored, status):
    doctored.attempts.append(replace(doctored.attempts[0], key_id="working", status=status))
    caught(judge.outages_are_plain_refusals, doctored, f"answered {status}")


def test_a_trip_never_published(doctored):
    trip = next(event for event in doctored.published if event[2] == "run.tripped")
    doctored.published = [event for event in doctored.published if event != trip]
    caught(judge.every_trip_published, doctored, "never published")


def test_a_trip_published_out_of_order(doctored):
    first = doctored.published[0]
    doctored.published = [*(event for event in doctored.published if event != first), first]
    caught(judge.every_trip_published, doctored, "came first after")


def test_a_history_that_fails_verify_or_counts_a_receipt_twice(doctored):
    caught(judge.the_history_is_sound, replace(doctored, verified=(1, "a gap")), "a gap")
    count, cost = doctored.history
    caught(judge.the_history_is_sound, replace(doctored, history=(count + 1, cost)), "count and cost")
