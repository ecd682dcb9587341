"""Bugs to plant, each with the rule by which the auditor must catch it."""

from msgspec.structs import replace

from runbreaker.log.sender import Sender
from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Done, Report, Verdict
from runbreaker.schemas.events import Receipt
from tests.simulation.auditor import access, admission
from tests.simulation.auditor.state import SECOND
from tests.simulation.model.broker import Broker
from tests.simulation.model.worker import Disk
from tests.simulation.model.world import ZONES
from tests.simulation.planted import overspending
from tests.simulation.planted.faults import (
    Bug,
    admits,
    answers,
    misreads,
    queued_on,
    receipts,
    refused,
    run_of,
    unlists,
)


def of_a_dead_edge(receipt, _):
    return receipt.code == "edge_lost"


def loses_corrections(test):
    def when(command, scene):
        call = scene.call(command.call_id)
        return call and command.original is None and test(call, scene.auditor.clock.now)

    return Bug("correction refused", misreads(c.Correct, when, call_id="unknown"))


def with_a_true_token(command, scene):
    return command.token and access.is_genuine(scene.org, command.token, getattr(command, "key_id", None))


def any_true_token(command, scene):
    run = scene.org.runs.get(command.token.run_id)
    return replace(command.token, hash=min(run.tokens)) if run and run.tokens else command.token


def trips_for_a_dead_edge(scene):
    for receipt in scene.receipts("served"):
        if of_a_dead_edge(receipt, scene) and receipt.run_id and receipt.run_spent >= receipt.run_budget:
            tripped = replace(receipt, kind="tripped", cost=0, code="", event="run.tripped")
            scene.effects.insert(scene.effects.index(receipt) + 1, tripped)


def takes_a_repeat_as_new(scene):
    if type(scene.command) is c.Charge:
        scene.effects = scene.memory.setdefault((scene.sender, scene.command.counter), scene.effects)


def lapses_after_an_outage(scene):
    now = scene.auditor.clock.now
    before, scene.memory["now"] = scene.memory.get("now", now), now
    for org in scene.auditor.orgs.values() if now - before > 30 * SECOND else ():
        for call in org.calls.values():
            if call.state == "held":
                scene.effects.insert(0, Receipt(org.id, 0, "served", now, call_id=call.id, code="edge_lost"))


def counts_where_it_settles(scene):
    for receipt in scene.receipts("served"):
        if "admitted_at" in receipt.detail:
            scene.memory[receipt.org_id] = scene.memory.get(receipt.org_id, 0) + receipt.cost

    def with_late_costs(report, _):
        late = scene.memory.get(scene.command.org_id, 0)
        return [replace(row, spent=row.spent + late * (row.cap.window == "hour")) for row in report.caps]

    answers(Report, caps=with_late_costs)(scene)


def stores_no_calls(monkeypatch):
    write = Disk.write
    monkeypatch.setattr(
        Disk, "write", lambda disk, rows: write(disk, [row for row in rows if (row[0], row[1][:1]) != ("live", b"c")])
    )


def closes_before_logging(monkeypatch):
    end = Sender.end

    def end_and_close(sender, command):
        end(sender, command)
        sender.channels[0].close(command.counter)

    monkeypatch.setattr(Sender, "end", end_and_close)


def sends_no_cancel(monkeypatch):
    append = Broker.append

    def append_the_rest(broker, sender, record, *more):
        rest = [command for command in record.commands if type(command) is not c.Cancel]
        append(broker, sender, replace(record, commands=rest), *more)

    monkeypatch.setattr(Broker, "append", append_the_rest)


def stands_still(memory, record, time):
    memory["latest"] = max(memory.get("latest", 0), time)
    return record, memory.setdefault("fell to", time) if time < memory["latest"] - 3600 * SECOND else time


def lengthens_by_a_retry(command, scene):
    """A retry is linked after the try before it."""
    step, latest = command.step, scene.memory
    previous = latest.get(step.turn) or latest.get(step.previous, step.previous)
    latest[step.turn] = latest.get(step.turn, step.turn) + 2**32
    return replace(step, turn=latest[step.turn], previous=previous)


def counts_a_cancelled_call(scene):
    cancelled = {receipt.run_id for receipt in scene.receipts("cancelled") if receipt.hold}
    scene.rows = [replace(row, calls=row.calls + (row.id in cancelled)) for row in scene.rows]


def behind_another_value(verdict, scene):
    command = scene.command
    if type(command) is not c.Admit or (verdict.outcome, verdict.counter) != ("admitted", command.counter):
        return False
    waiters = scene.org.waiters.values()
    return scene.org.tag_caps and any(call.request.key_id == command.key_id for call in waiters)


def shrinks_under_an_open_parent(scene):
    for run in filter(None, map(scene.org.runs.get, scene.command.run_ids)) if type(scene.command) is c.Shrink else ():
        if run.state != "open" and run.parent and run.parent.state == "open":
            scene.memory[scene.org.id, run.id] = True
    scene.rows = [replace(row, ancestors=[]) if (row.org_id, row.id) in scene.memory else row for row in scene.rows]


BUGS = {
    "holds are left out of a run's room": Bug(
        "admitted without room", says=admits(queued_on(lambda run: run.mode == "line" and not run.paused))
    ),
    "strict forgets the call's own hold": Bug(
        "admitted without room",
        says=admits(queued_on(lambda run: run.mode == "strict" and run.spent + run.held < run.budget)),
    ),
    "a run at exactly its line stays open": Bug(
        "no trip at the line", says=receipts("tripped", lambda receipt, _: receipt.run_spent == receipt.run_budget > 0)
    ),
    "a dead edge's holds trip a run": Bug("trip below the line", says=trips_for_a_dead_edge),
    "children outlive a closed parent": Bug(
        "call on a closed run",
        says=admits(lambda verdict, scene: (run := run_of(scene)) and run.state == "open" and not run.usable),
    ),
    "a call that waited is not checked again": Bug(
        "call on a closed run", says=admits(lambda verdict, scene: type(scene.command) is c.Confirm and verdict.scope)
    ),
    "a repeated command counts twice": Bug("repeat had an effect", says=takes_a_repeat_as_new),
    "a dead edge's waiting calls are charged": Bug(
        "charged twice, or never admitted", says=receipts("cancelled", of_a_dead_edge, kind="served")
    ),
    "a waiter is not woken": Bug(
        "waiter starved", says=answers(Verdict, lambda verdict, _: verdict.outcome == "offered")
    ),
    "an outage lapses leases": Bug("hold lapsed early", says=lapses_after_an_outage),
    "a call counts in the window of its settlement": Bug(
        "receipts do not sum to the cap", says=counts_where_it_settles
    ),
    "windows ignore the time zone": Bug(
        "receipts do not sum to the cap",
        misreads(
            c.SetPolicy,
            lambda command, _: command.policy.timezone in ZONES,
            policy=lambda command, _: replace(command.policy, timezone="UTC"),
        ),
    ),
    "a checkpoint misses a hold": Bug("replay differs", wraps=stores_no_calls),
    "a counter is called over before its settlement is logged": Bug("hold lapsed early", wraps=closes_before_logging),
    "a request that is given up is not cancelled": Bug("hold lapsed early", wraps=sends_no_cancel),
    "a leap of the log's clock is believed": Bug(
        "a leap of the clock was believed", times=lambda _, record, time: (replace(record, clock=0), time)
    ),
    "time stands still once the clock falls back": Bug("time stood still", times=stands_still),
    "the adoption forgets approvals": Bug("approval forgotten", says=unlists("approval", removals=False)),
    "an approval waits for ever": Bug("approval never lapses", says=unlists("approval", removals=True)),
    "a dead edge's estimates block for longer than they can be corrected": loses_corrections(
        lambda call, now: call.doubtful and now > call.remembered_until
    ),
    "a charge cannot be corrected": loses_corrections(lambda call, _: type(call.request) is c.Charge),
    "a live hold cannot be corrected": loses_corrections(lambda call, _: call.state == "timed"),
    "a tool may hold more than a cap's whole limit": Bug(
        "hold above a cap's whole limit", says=admits(refused("budget_exceeded", "above_limit")), level=2
    ),
    "a sub-run's large request trips its strict parent": Bug(
        "trip below the line",
        says=receipts(
            "tripped",
            lambda receipt, scene: receipt.code == "no_room" and (run := run_of(scene)) and run.parent,
            run_id=lambda _, scene: run_of(scene).parent.id,
        ),
    ),
    "a settled hold is a go-ahead when repeated": Bug(
        "go-ahead for a settled hold", says=admits(refused("hold_settled"))
    ),
    "a repeated hold is a go-ahead on a closed run": Bug(
        "call on a closed run",
        says=admits(
            lambda verdict, scene: (
                verdict.scope == "run"
                and type(scene.command) is c.Hold
                and (first := scene.org.idempotent.get((scene.command.key_id, scene.command.idempotency_key)))
                and first[0].state == "timed"
            )
        ),
    ),
    "a correction counts on the day that it is made": Bug(
        "correction on the wrong day", says=receipts("corrected", spent_at=0)
    ),
    "a correction from the history misses the call's tags": Bug(
        "receipts do not sum to the cap",
        misreads(c.Correct, original=lambda command, _: command.original and replace(command.original, capped=[])),
    ),
    "a lost call is charged its hold, whatever its progress": Bug(
        "wrong cost of a lapse", says=receipts("served", of_a_dead_edge, cost=lambda receipt, _: receipt.hold)
    ),
    "progress lowers what a lost strict call is charged": Bug(
        "wrong cost of a lapse",
        says=receipts(
            "served",
            lambda receipt, scene: receipt.code == "edge_lost" and admission.is_strict(scene.call(receipt.call_id)),
            cost=lambda receipt, _: receipt.cost // 2,
        ),
    ),
    "a stream past its hold does not enlarge it": Bug(
        "hold left behind",
        misreads(c.Heartbeat, progress=lambda command, _: [replace(each, hold=0) for each in command.progress]),
    ),
    "a dead edge is not announced": Bug("wrong news of a dead edge", says=receipts("edge_lost")),
    "an unpriced model is announced every time": Bug(
        "wrong event",
        says=receipts("refused", lambda receipt, _: receipt.code == "model_not_priced", event="model.unpriced"),
    ),
    "a learned hold is too small for the last call": Bug(
        "wrong learned hold",
        says=answers(
            Verdict,
            lambda verdict, scene: (run := run_of(scene)) and run.holds == "learned" and run.shares,
            hold=lambda verdict, _: verdict.hold // 2,
        ),
    ),
    "holds learn from errors": Bug(
        "wrong learned hold", misreads(c.Settle, bill=lambda command, _: replace(command.bill, code=""))
    ),
    "any token is genuine": Bug(
        "wrong right to ask", misreads(c.Request, lambda command, _: command.token, token=any_true_token)
    ),
    "a token reaches other runs": Bug("wrong right to ask", says=admits(refused("forbidden", "outside_token"))),
    "a token reads other runs": Bug("token reached too far", misreads(c.Inspect, with_a_true_token, token=None)),
    "a token outlives its run": Bug(
        "charged though refused",
        misreads(
            c.Charge,
            lambda command, scene: with_a_true_token(command, scene) and not command.run.id,
            run=lambda command, _: c.RunTerms(command.token.run_id),
            token=None,
        ),
    ),
    "a developer's key reaches others' runs": Bug(
        "wrong right to ask", misreads(c.CreateKey, key=lambda command, _: replace(command.key, member_id=""))
    ),
    "a repeated action is a loop, whatever its result": Bug(
        "loop without cause", misreads(c.Admit, step=lambda admit, _: admit.step and replace(admit.step, result=0))
    ),
    "a retry counts as a step": Bug(
        "loop without cause", misreads(c.Admit, lambda admit, _: admit.step, step=lengthens_by_a_retry)
    ),
    "cycles go unnoticed": Bug(
        "loop not found",
        says=receipts("looping", lambda receipt, _: receipt.detail["period"] != "1"),
    ),
    "a header makes on_loop milder": Bug(
        "loop not found", misreads(c.Admit, lambda admit, _: admit.run.on_loop == "off", step=None)
    ),
    "max_calls lets one more through": Bug("call past max_calls", says=admits(refused("max_calls"))),
    "a cancelled call counts towards max_calls": Bug("wrong row", says=counts_a_cancelled_call),
    "a raise passes the parent's budget": Bug(
        "wrong raise", says=answers(Done, lambda done, _: done.error and done.reason == "parent_run", error="")
    ),
    "a sub-run stays cut when its parent is raised": Bug(
        "approval or raise without effect",
        says=receipts(
            "budget_changed", lambda receipt, scene: getattr(scene.command, "run_id", receipt.run_id) != receipt.run_id
        ),
    ),
    "an approval claims an effect that it did not have": Bug(
        "wrong effect of an approval",
        says=answers(Done, lambda done, _: (done.effect, done.reason) == ("pending", "parent_run"), effect="raised"),
    ),
    "a paused run serves calls": Bug("call on a paused run", says=admits(queued_on(lambda run: run.paused))),
    "a raise leaves a run paused": Bug("paused with room", says=receipts("resumed")),
    "a tag's cap is not held": Bug(
        "receipts do not sum to the cap",
        says=answers(Report, caps=lambda report, _: [replace(row, held=0) if row.tag else row for row in report.caps]),
    ),
    "one value at its cap holds up the others": Bug(
        "waiter starved",
        says=answers(
            Verdict,
            behind_another_value,
            outcome="queued",
            wait_seconds=lambda _, scene: scene.org.policy.max_wait_seconds,
        ),
    ),
    "a call changes its run's capped tag": Bug(
        "wrong tags",
        says=receipts(
            "served",
            lambda receipt, scene: scene.call(receipt.call_id),
            tags=lambda receipt, scene: (
                receipt.tags | (call := scene.call(receipt.call_id)).request.tags | call.key.entry.tags
            ),
        ),
    ),
    "a required tag may be left out": Bug("wrong right to ask", says=admits(refused("tag_required"))),
    "a key works after it expires": Bug("wrong right to ask", says=admits(refused("invalid_api_key", "key_expired"))),
    "a rotated secret has no end": Bug("wrong key", misreads(c.RotateKey, grace=10**9)),
    "a batch need not fit whole": Bug("admitted without room", says=admits(refused("batch_too_large"))),
    "a settled batch stays listed": Bug("batch polled for ever", says=unlists("batch", removals=True)),
    "a deleted file stays owned": Bug("wrong owner", misreads(c.Own, lambda command, _: command.forget, names=[])),
    "a run shrinks under an open parent": Bug(
        "receipts do not sum to the run", says=shrinks_under_an_open_parent, level=2
    ),
    "a new cap on a tag starts from nothing": Bug(
        "receipts do not sum to the cap",
        says=answers(Report, caps=lambda report, _: [replace(row, spent=0) if row.tag else row for row in report.caps]),
    ),
    "an approval gives all that was declared": Bug(
        "budget changed without cause",
        misreads(
            c.Approve,
            lambda command, scene: (
                command.run_id in scene.org.runs and 0 < scene.org.runs[command.run_id].budget < command.budget
            ),
            budget=10**12,
        ),
    ),
    "a sub-run of a closed run expires": Bug(
        "news of a run that had ended with its parent", says=receipts("ended", kind="expired", event="run.expired")
    ),
    "a run falls idle and nobody is told": Bug("wrong row", says=receipts("idle")),
    "a shortened reply is not counted": Bug(
        "wrong row",
        misreads(
            c.Settle,
            lambda settle, _: settle.bill.code == "output_limited",
            bill=lambda settle, _: replace(settle.bill, code="other"),
        ),
    ),
    **overspending.BUGS,
}
