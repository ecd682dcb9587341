"""Runs that repeat themselves, and runs that only seem to."""

from itertools import count, cycle, islice

import pytest

from runbreaker.schemas import commands as c
from tests.ledger.scripted import ScriptedLedger, run, why

TURNS = count(1)
ACTION = 2**40  # as large as a real hash: a small number could equal what stands in for an unknown action


def conversation(actions, results=None):
    """The step that each request of one conversation carries."""
    previous = 0
    for depth, action in enumerate(actions):
        turn = next(TURNS)
        yield c.Step(action, next(results) if results else 7, turn, previous, 2 * depth + 3, ["bash"])
        previous = turn


def outcomes(ledger, steps, **terms):
    return [why(ledger.call(run(budget=20, **terms), step=step)) for step in steps]


@pytest.mark.parametrize(("period", "stopped_at"), [(1, 5), (2, 8), (3, 9), (4, 12)])
def test_a_cycle_is_stopped(newest, period, stopped_at):
    steps = conversation(islice(cycle(range(1, period + 1)), 13))
    assert outcomes(newest, steps, on_loop="stop").index("loop_detected") + 1 == stopped_at
    assert (newest.row().code, newest.events()) == ("loop", ["run.looping", "run.tripped", "run.refused"])


@pytest.mark.parametrize(
    ("policy", "header", "events"),
    [("warn", "", 1), ("warn", "off", 1), ("off", "", 0), ("off", "warn", 1), ("stop", "off", 3), ("off", "stop", 3)],
)
def test_a_header_only_makes_the_policy_stricter(newest, policy, header, events):
    newest.policy(on_loop=policy)
    outcomes(newest, conversation([1] * 9), on_loop=header)
    assert len(newest.events()) == events


def test_new_results_retries_and_agents_side_by_side_are_no_loop(newest):
    retried = [step for step in conversation([1, 2, 3]) for _ in range(10)]
    side_by_side = [step for steps in zip(*(conversation([1, 2, 1]) for _ in range(12)), strict=True) for step in steps]
    steps = [*conversation([1] * 20, count()), *retried, *side_by_side]
    assert set(outcomes(newest, steps, on_loop="stop")) == {"admitted"}


def test_one_agent_that_loops_is_found_among_others(newest):
    agents = [conversation([9] * 5), *(conversation(range(1, 6)) for _ in range(7))]
    steps = [step for steps in zip(*agents, strict=True) for step in steps]
    assert outcomes(newest, steps, on_loop="stop").index("loop_detected") == 32


@pytest.mark.parametrize(("actions", "loops"), [([ACTION] * 7, True), (range(ACTION, ACTION + 7), False)])
def test_a_conversation_kept_at_the_provider_takes_its_actions_from_the_replies(newest, actions, loops):
    for number, action in enumerate(actions, 1):
        verdict = newest.admit(run(budget=20, on_loop="stop"), step=c.Step(0, 7, number, 99 + number, 1))
        newest.settle(verdict, 0.01, reply=c.Step(action, turn=100 + number, tools=["bash"]))
    assert (newest.row().state == "tripped") is loops
    assert newest.of_kind("served")[1].tools == ["bash"]


def test_max_calls_counts_free_models_and_sub_runs_and_trips_at_the_next(newest):
    free = c.Quote(0, free=True)
    cancelled = newest.admit(run(max_calls=3), quote=free)
    newest.follow(c.Cancel, cancelled)
    verdicts = [newest.admit(terms, quote=free) for terms in (run(), run("child", parent_id="r"), run(max_calls=9))]
    assert ([*map(why, verdicts)], newest.row().state) == (["admitted"] * 3, "open")
    assert (why(newest.admit(run("child"), quote=free)), newest.row().code) == ("max_calls", "max_calls")


def test_a_later_call_can_only_tighten(newest):
    for terms in {"max_calls": 9}, {"max_calls": 5, "on_loop": "stop"}, {"max_calls": 7, "on_loop": "warn"}:
        newest.call(run(**terms))
    assert (newest.row().max_calls, newest.row().on_loop, len(newest.of_kind("tightened"))) == (5, "stop", 1)


def test_tries_that_overlap_do_not_break_a_conversation_kept_at_the_provider(newest):
    for number in range(1, 8):
        step = c.Step(0, 7, number, 99 + number, 1)
        for verdict in [newest.admit(run(budget=20), step=step) for _ in range(2)]:
            newest.settle(verdict, 0.01, reply=c.Step(ACTION, turn=100 + number, tools=["bash"]))
    assert newest.events() == ["run.looping"]


def test_a_request_that_overtakes_the_reply_it_follows_is_no_repeat_even_when_retried():
    ledger = ScriptedLedger()
    steps = [c.Step(0, 7, number, 99 + number) for number in range(1, 8)]
    replies = [c.Step(1, turn=100 + number, tools=["bash"]) for number in range(1, 8)]
    early = [ledger.admit(run(budget=20), step=step) for step in steps[:2]]
    for verdict, reply in zip(early, replies, strict=False):
        ledger.settle(verdict, 0.01, reply=reply)
    for step, reply in zip(steps[1:], replies[1:], strict=True):
        assert ledger.events() == []
        ledger.settle(ledger.admit(run(budget=20), step=step), 0.01, reply=reply)
    assert ledger.events() == ["run.looping"]
