"""Judges what the ledger says of itself: runs' rows, caps' figures, holds, what is owned, and the directory."""

from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Holds, Report, Stored
from runbreaker.schemas.directory import KeyEntry, row_name
from tests.simulation.auditor import access
from tests.simulation.auditor.budgets import APPROVAL_LASTS
from tests.simulation.auditor.state import DAY, SECOND, require

OWNED_FOR = 31 * DAY
FOR_EVER = float("inf")


def judge_answer(step, org, answer):
    command = step.command
    if type(answer) is Report and type(command) is c.Inspect:
        _judge_report(org, command, answer)
        for run in (org.runs[row.id] for row in answer.runs if row.state == "open" and not row.idle_at):
            require(not 0 < run.asked_at < step.now - DAY - 60 * SECOND, "run never falls idle", run)
    elif type(answer) is Holds and not command.after:
        _judge_holds(org, command, answer)
    elif type(answer) is Stored:
        owned = [name for name in command.names if step.now < org.owned.get(name, 0)]
        step.seen["owned"] += len(owned)
        require(answer.names == owned, "wrong owner", owned, answer)


def note_owned(step, org):
    command = step.command
    if type(command) is c.Own and (command.forget or not command.lapses):
        org.owned |= dict.fromkeys(command.names, 0 if command.forget else FOR_EVER)
    elif org.level > 1:
        names = command.names if type(command) is c.Own else command.owns
        org.owned |= {name: max(org.owned.get(name, 0), step.now + OWNED_FOR) for name in names}


def judge_row(org, row):
    run = org.runs.get(row.id)
    require(run, "row of an unknown run", row)
    if run.blurred:
        require((run.state, run.code, run.budget) == (row.state, row.code, row.budget), "wrong row", run, row)
        return
    ours = run.state, run.mode, run.budget, run.spent, run.own_spent, run.expires_at, [up.id for up in run.chain[1:]]
    theirs = row.state, row.mode, row.budget, row.spent, row.own_spent, row.expires_at, row.ancestors
    require(ours == theirs, "receipts do not sum to the run", run, row)
    require(row.held == run.held, "hold left behind", run, row)
    ours = run.tags, run.holds, run.on_loop, run.at_line, run.max_calls, run.calls, run.paused, run.code
    theirs = row.tags, row.holds, row.on_loop, row.at_line, row.max_calls, row.calls, bool(row.paused_at), row.code
    require(ours == theirs, "wrong row", run, row)
    if run.refusals < row.refusals <= run.refusals + run.doubtful_cuts:
        run.refusals, run.blocked_by = row.refusals, row.blocked_by
    run.doubtful_cuts = 0
    ours = run.refusals, run.blocked_by, run.output_limited, run.tripped_sub_runs, run.idle
    theirs = row.refusals, row.blocked_by, row.output_limited, row.tripped_sub_runs, bool(row.idle_at)
    require(ours == theirs, "wrong row", run, row)


def judge_directory(step, org, rows, listed):
    """`rows` are those that the command published, and `listed` all that stand."""
    command = step.command
    for entry in rows.values():
        if type(entry) is KeyEntry:
            key, fields = org.keys[entry.id], ("secret_hash", "old_secret_hash", "old_secret_until", "expires_at")
            same = all(getattr(entry, name) == getattr(key.entry, name) for name in fields)
            require(same and {cap.window: cap for cap in entry.caps} == key.caps, "wrong key", key, entry)
    if type(command) in (c.Defer, c.SettleHold) and (call := org.deferred.get(command.response_id)):
        is_listed = row_name(org.id, "batch", command.response_id) in listed
        if call.request.batch and call.state == "timed":
            require(is_listed, "batch that nobody will poll", call)
        elif type(command) is c.SettleHold:
            require(not is_listed, "batch polled for ever", call)


def judge_approvals(step, org, listed):
    for run_id, (_, given_at) in org.approvals.items():
        waits = step.now < given_at + APPROVAL_LASTS
        is_listed = row_name(org.id, "approval", run_id) in listed
        require(waits == is_listed, "approval forgotten" if waits else "approval never lapses", run_id)


def rotate(key, command, now):
    entry = key.entry
    if command.secret_hash != entry.secret_hash:
        grace = (entry.secret_hash, now + command.grace * SECOND) if command.grace else ("", 0)
        entry.secret_hash, entry.old_secret_hash, entry.old_secret_until = command.secret_hash, *grace


def _judge_report(org, command, report):
    require((report.seq, report.hash) == (org.seq, org.hash), "broken chain", report)
    shown = [name for name in command.run_ids if name in org.runs and access.reaches(command.token, org.runs[name])]
    private = [row.id for row in report.runs] == shown and not (command.token and report.caps)
    require(private, "token reached too far" if command.token else "wrong row", command, report)
    for row in report.runs:
        judge_row(org, row)
    for row in report.caps:
        account = org.account_named(row.key_id, row.tag, row.value)
        meter = account.meters[row.cap.window]
        require(row.cap == org.caps_of(account).get(row.cap.window), "wrong row", account, row)
        require((row.spent, row.held) == (meter.spent, meter.held), "receipts do not sum to the cap", meter, row)


def _judge_holds(org, command, answer):
    ours = [
        (call.id, call.hold)
        for call in sorted(org.calls.values(), key=lambda call: call.arrival)
        if call.state in ("held", "timed") and command.call_id in ("", call.id)
        if command.key_ids is None or call.request.key_id in command.key_ids
    ]
    theirs = [(row.call_id, row.hold) for row in answer.holds]
    require((theirs, answer.more) == (ours[: command.limit], len(ours) > command.limit), "wrong holds", ours, answer)
