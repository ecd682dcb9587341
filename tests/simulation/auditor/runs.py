"""Judges a run's life: the budget it opens with, how that changes, and how it closes."""

from runbreaker.schemas.commands import Finish, Stop
from tests.simulation.auditor import admission
from tests.simulation.auditor.books import SECOND, Run, require


def read(step, org, receipt):
    kind, run, command = receipt.kind, org.runs.get(receipt.run_id), step.command
    if kind == "opened":
        open_run(org, step.asking, receipt, step.now)
    elif kind == "tripped":
        trip(org, run, step.asking, receipt)
    elif kind == "expired":
        require(run.state == "open" and step.now >= run.expires_at, "wrong expiry", run, receipt)
        run.state = "expired" if org.policy.on_expiry == "refuse" else "open"
    elif kind in ("stopped", "finished"):
        by_right = type(command) is Stop or (type(command) is Finish and command.key_id == run.key_id)
        require(by_right and step.fresh and command.run_id == run.id, "closed without cause", receipt)
        require(run.state == "open", "closed twice", receipt)
        run.state = kind
    elif step.raised == (run, receipt.run_budget):
        run.budget, run.top_budget = receipt.run_budget, max(run.top_budget, receipt.run_budget)
        step.raised = None
    else:
        return
    org.changed = True


def clamps(org, key, run_id, parent):
    """The most that a run may be given, by the reason that would be named."""
    found = {"policy_max": max(org.policy.self_declare_threshold, org.approvals.get(run_id, 0))}
    for account in (key, org.account):
        cap = account.caps.get("total")
        if cap and cap.armed and cap.limit:
            found[f"{account.scope}_cap"] = cap.limit
    if parent:
        found["parent_run"] = parent.budget
    return found


def open_run(org, call, receipt, now):
    require(call and call.request.run.id == receipt.run_id, "run opened by nobody", receipt)
    require(receipt.run_id not in org.runs, "run opened twice", receipt)
    require(call.key and not call.key.revoked, "run opened with a revoked key", receipt)
    terms = call.request.run
    parent = org.runs.get(terms.parent_id)
    require(not terms.parent_id or (parent and len(parent.chain) < 8), "run opened under a bad parent", receipt)
    declared = org.policy.default_budget if terms.budget is None else terms.budget
    most = clamps(org, call.key, terms.id, parent)
    budget = min(declared, *most.values())
    run = org.runs[terms.id] = Run(
        id=terms.id,
        key_id=call.request.key_id,
        mode=terms.mode or org.policy.default_mode,
        budget=budget,
        top_budget=budget,
        declared=declared,
        cut_by_policy=declared > budget == most["policy_max"],
        tags={name: call.key.tags.get(name, value) for name, value in call.request.tags.items()},
        expires_at=now + terms.ttl * SECOND,
    )
    call.chain = run.chain = [run, *(parent.chain if parent else ())]


def tighten(org, call):
    """A later, smaller budget from the key that opened the run lowers it."""
    run, declared = call.chain[0], call.request.run.budget
    if declared is not None and run.key_id == call.request.key_id and run.state == "open":
        org.changed |= declared < run.budget
        run.budget, run.declared = min(run.budget, declared), min(run.declared, declared)
        run.cut_by_policy &= run.declared > run.budget


def approve(org, command):
    """The run and its new budget, if the approval must raise it."""
    org.approvals[command.run_id] = command.budget
    run = org.runs.get(command.run_id)
    if run and run.state == "open" and run.cut_by_policy:
        most = clamps(org, org.keys[run.key_id], run.id, run.chain[1] if run.chain[1:] else None)
        budget = min(run.declared, *most.values())
        if budget > run.budget:
            run.cut_by_policy = run.declared > budget == most["policy_max"]
            return run, budget
    return None


def trip(org, run, asking, receipt):
    """`asking` is the request being decided, if any."""
    require(run.state == "open" and not run.tripping, "closed run tripped", receipt)
    if run.certain >= run.budget:
        run.state = "tripped"
    else:
        calls = [call for call in (asking, *org.waiters.values()) if call and run in call.chain]
        no_room = run.mode == "strict" and any(run.certain + admission.least_hold(call) > run.budget for call in calls)
        require(no_room, "trip below the line", run, receipt)
        run.tripping = True
