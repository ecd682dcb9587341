"""What organizations have stored at providers. Names are the edge's, and mean nothing here."""

from runbreaker.ledger.state.names import named
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import ExpiringRow, Org
from runbreaker.schemas.answers import Done, Stored
from runbreaker.schemas.commands import LookUp, Own


def own_for_a_time(state: State, org_id: str, names: list[str]) -> None:
    if state.rules.objects_have_owners and state.orgs.peek(org_id):
        for name in names:
            state.owned_for_a_time.put(named(org_id, name), ExpiringRow(0))


def own(state: State, org: Org, command: Own) -> Done:
    if command.lapses and not command.forget:
        own_for_a_time(state, command.org_id, command.names)
        return Done(command.counter)
    for name in (named(command.org_id, name) for name in command.names):
        state.owned.put(name, None if command.forget else True)
        state.owned_for_a_time.delete(name)
    return Done(command.counter)


def look_up(state: State, org: Org, command: LookUp) -> Stored:
    def owns(name: str) -> bool:
        return bool(state.owned.peek(name) or state.owned_for_a_time.peek(name))

    found = Stored(command.counter, [name for name in command.names if owns(named(command.org_id, name))])
    if reference := state.responses.peek(named(command.org_id, command.response_id)):
        found.model, found.tier = reference.model, reference.tier
    return found
