"""A run's followers are the sub-runs whose budgets rise with its own.

They are linked through their own rows, so a parent's row stays small however many it has. Level 2 kept a list there.
"""

from runbreaker.ledger.state.names import named
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import Run


def add(state: State, parent: Run, run_id: str) -> None:
    if not state.rules.followers_are_linked:
        parent.followers += [] if run_id in parent.followers else [run_id]
    elif not (run := _run(state, parent, run_id)).follows:
        run.follows, run.previous_follower, run.next_follower = True, "", parent.first_follower
        if parent.first_follower:
            _run(state, parent, parent.first_follower).previous_follower = run_id
        parent.first_follower = run_id


def remove(state: State, parent: Run, run: Run) -> None:
    if run.id in parent.followers:
        parent.followers.remove(run.id)
    if not run.follows:
        return
    if run.previous_follower:
        _run(state, parent, run.previous_follower).next_follower = run.next_follower
    else:
        parent.first_follower = run.next_follower
    if run.next_follower:
        _run(state, parent, run.next_follower).previous_follower = run.previous_follower
    if state.rising.rows.get(named(parent.org_id, parent.id)) == run.id:
        rise_from(state, parent, run.next_follower)
    run.follows, run.previous_follower, run.next_follower = False, "", ""


def link_listed(state: State, parent: Run) -> None:
    """Take over the list of a run from level 2."""
    if parent.followers and state.rules.followers_are_linked:
        listed, parent.followers = parent.followers, []
        for run_id in listed:
            add(state, parent, run_id)


def rise_from(state: State, parent: Run, run_id: str) -> None:
    """Note the next follower that has yet to take up the parent's raise, or that none has."""
    name = named(parent.org_id, parent.id)
    if run_id:
        state.rising.put(name, run_id)
    elif name in state.rising.rows:
        state.rising.delete(name)


def _run(state: State, parent: Run, run_id: str) -> Run:
    return state.runs[named(parent.org_id, run_id)]
