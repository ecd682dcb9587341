"""Who made what is stored at providers. Names are the edge's, and mean nothing here.

The ledger only tells who made an object. Whether a caller may reach it is decided by `schemas/reach.py`.
"""

from typing import Final

from runbreaker.ledger.state.names import named
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import ExpiringRow, Maker, Makers, Org
from runbreaker.schemas.answers import Done, Owner, Stored
from runbreaker.schemas.commands import LookUp, Own

# An object has one maker, unless two services happen to give out the same id. Then the latest are kept.
_MOST_MAKERS: Final = 16


def record(state: State, maker: Maker, names: list[str], *, lapses: bool = True) -> None:
    if not (state.rules.objects_have_owners and state.orgs.peek(maker.org_id)):
        return
    for name in names:
        if state.rules.objects_have_makers:
            row = state.makers.peek(name) or Makers(0)
            others = [each for each in row.makers if each != maker]
            state.makers.put(name, Makers(0, [*others[1 - _MOST_MAKERS :], maker], row.lasting or not lapses))
        elif lapses:
            state.owned_for_a_time.put(named(maker.org_id, name), ExpiringRow(0))
        else:
            state.owned.put(named(maker.org_id, name), True)
            state.owned_for_a_time.delete(named(maker.org_id, name))


def own(state: State, org: Org, command: Own) -> Done:
    if command.forget:
        for name in command.names:
            _forget(state, command.org_id, name)
    elif command.like and state.rules.objects_have_makers:
        for maker in _makers_of(state, command.org_id, command.like):
            record(state, maker, command.names, lapses=command.lapses)
    else:
        record(state, Maker(command.org_id, command.key_id, command.run_id), command.names, lapses=command.lapses)
    return Done(command.counter)


def look_up(state: State, org: Org, command: LookUp) -> Stored:
    found = Stored(command.counter, [], partition_wide=state.rules.objects_have_makers)
    earlier = state.earlier_orgs.peek("") or () if command.names else ()
    for name in command.names:
        if makers := _makers_of(state, command.org_id, name):
            found.names.append(name)
            found.owners += filter(None, (_owner(state, name, maker) for maker in makers))
        elif state.makers.peek(name) or any(_owned_earlier(state, org_id, name) for org_id in earlier):
            found.others.append(name)
    if reference := state.responses.peek(named(command.org_id, command.response_id)):
        found.model, found.tier = reference.model, reference.tier
    return found


def note_earlier_orgs(state: State) -> None:
    """Until now each object was filed under its organization, so a look-up must know under which to search."""
    state.earlier_orgs.put("", [org_id for org_id, _ in state.orgs.items()] or None)


def _makers_of(state: State, org_id: str, name: str) -> list[Maker]:
    row = state.makers.peek(name)
    makers = [maker for maker in row.makers if maker.org_id == org_id] if row else []
    return makers or ([Maker(org_id)] if _owned_earlier(state, org_id, name) else [])


def _owned_earlier(state: State, org_id: str, name: str) -> bool:
    return bool(state.owned.peek(named(org_id, name)) or state.owned_for_a_time.peek(named(org_id, name)))


def _owner(state: State, name: str, maker: Maker) -> Owner | None:
    key = state.keys.peek(named(maker.org_id, maker.key_id))
    if key is None:
        return None
    run = state.runs.peek(named(maker.org_id, maker.run_id))  # a free route may name a run that has yet to open
    runs = [maker.run_id, *(run.ancestors if run else ())] if maker.run_id else []
    return Owner(name, key.entry.member_id, runs)


def _forget(state: State, org_id: str, name: str) -> None:
    state.owned.put(named(org_id, name), None)
    state.owned_for_a_time.delete(named(org_id, name))
    if row := state.makers.get(name):
        row.makers = [maker for maker in row.makers if maker.org_id != org_id]
        if not row.makers:
            state.makers.delete(name)
