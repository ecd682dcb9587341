"""Changes of configuration. Each is receipted with who made it, and rewrites its rows in the directory.

Entries are replaced, never changed in place: those already handed to the directory must stay as they were.
"""

from collections.abc import Iterator
from typing import Any, Final

import msgspec
from msgspec.structs import asdict, replace

from runbreaker.ledger import caps
from runbreaker.ledger.names import cap_scope, named
from runbreaker.ledger.rows import Key, Org, ZoneChange, in_order
from runbreaker.ledger.state import DirectoryChange, State
from runbreaker.ledger.windows import LONGEST_FIRST
from runbreaker.schemas import commands
from runbreaker.schemas.answers import Done
from runbreaker.schemas.directory import Entry, MemberEntry, OrgEntry, Policy, Price, PriceEntry
from runbreaker.schemas.fields import WHOLE
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.policy import SETTINGS, Setting, public_name
from runbreaker.schemas.receipts import ChangeKind
from runbreaker.schemas.zones import zone_names

_ZONES_KEPT: Final = 64


def create_org(state: State, command: commands.CreateOrg) -> Done:
    if state.orgs.peek(command.org_id):
        return Done(command.counter, "conflict", "That organization exists already.")
    org = Org(OrgEntry(command.org_id, command.name, state.head.now))
    state.orgs.put(command.org_id, org)
    _record(state, org, command, "org_created", {"name": command.name})
    return _add_member(state, org, command, replace(command.owner, role="owner"))


def create_key(state: State, org: Org, command: commands.CreateKey) -> Done:
    entry = replace(command.key, org_id=command.org_id, created_at=state.head.now, revoked_at=0, caps=[])
    entry.tags = in_order(entry.tags)
    name = named(command.org_id, entry.id)
    if state.keys.peek(name):
        return Done(command.counter, "conflict", "A key with that id exists already.")
    state.keys.put(name, Key(entry))
    detail = {"name": entry.name, "require_run": _text(entry.require_run)}
    _record(state, org, command, "key_created", detail, key_id=entry.id, tags=entry.tags)
    return _publish(state, org, command, f"key/{entry.id}", entry)


def revoke_key(state: State, org: Org, command: commands.RevokeKey) -> Done:
    key = state.keys.get(named(command.org_id, command.key_id))
    if key is None:
        return Done(command.counter, "not_found", "No key has that id.")
    if key.entry.revoked_at:
        return Done(command.counter, directory_seq=org.entry.seq)
    key.entry = replace(key.entry, revoked_at=max(state.head.now, 1))
    state.waiting.wake_all(cap_scope(command.org_id, command.key_id))
    _record(state, org, command, "key_revoked", {"name": key.entry.name}, key_id=command.key_id)
    return _publish(state, org, command, f"key/{command.key_id}", key.entry)


def set_cap(state: State, org: Org, command: commands.SetCap) -> Done:
    holder = state.keys.get(named(command.org_id, command.key_id)) if command.key_id else org
    if holder is None:
        return Done(command.counter, "not_found", "No key has that id.")
    by_window: dict[str, Any] = {cap.window: cap for cap in holder.entry.caps}
    cap = command.cap and replace(command.cap, window=command.window)
    before = by_window.get(command.window)
    if cap is None and before is None:
        return Done(command.counter, "not_found", f"No {command.window} cap is set.")
    by_window[command.window] = cap
    ordered = [by_window[window] for window in LONGEST_FIRST if by_window.get(window)]
    if isinstance(holder, Key):
        holder.entry = replace(holder.entry, caps=ordered)
    else:
        holder.entry = replace(holder.entry, caps=ordered)
    detail = {"scope": "key" if command.key_id else "org", "window": command.window}
    if cap:
        detail |= {"limit_usd": format_usd(cap.limit), "armed": _text(cap.armed), "mode": cap.mode}
    _record(state, org, command, "cap_set" if cap else "cap_removed", detail, key_id=command.key_id)
    if cap != before:
        caps.roll(state, org, holder.account)
        period = holder.account.periods[command.window]
        period.warned, period.reached = 0, False
        caps.review(state, org, holder)
        state.waiting.wake_all(cap_scope(command.org_id, command.key_id))
    if isinstance(holder, Key):
        return _publish(state, org, command, f"key/{command.key_id}", holder.entry)
    return _publish(state, org, command)


def set_policy(state: State, org: Org, command: commands.SetPolicy) -> Done:
    if unknown := sorted(set(command.fields) - set(Policy.__struct_fields__)):
        return Done(command.counter, "invalid", f"The policy has no field {unknown[0]!r}.")
    policy = replace(org.entry.policy, **{name: getattr(command.policy, name) for name in command.fields})
    policy.warn_at = sorted(set(policy.warn_at))
    if policy.timezone not in zone_names():
        return Done(command.counter, "invalid", "timezone must be an IANA name, such as Europe/Berlin.")
    if policy.timezone != org.entry.policy.timezone:
        org.zone_seq = org.chain.seq + 1
        org.zones = [*org.zones, ZoneChange(org.zone_seq, state.head.now, policy.timezone)][-_ZONES_KEPT:]
        state.waiting.wake_all(cap_scope(command.org_id))
    org.entry = replace(org.entry, policy=policy)
    detail = _describe_policy(policy, command.fields)
    _record(state, org, command, "policy_set", detail)
    return _publish(state, org, command)


def set_price(state: State, org: Org, command: commands.SetPrice) -> Done:
    name, price = named(command.org_id, command.model), command.price
    if price is None and state.prices.peek(name) is None:
        return Done(command.counter, "not_found", "The organization has no price of its own for that model.")
    entry = PriceEntry(command.org_id, command.model, price) if price else None
    state.prices.put(name, entry)
    _record(
        state,
        org,
        command,
        "price_set" if price else "price_removed",
        _describe_price(price) if price else {},
        model=command.model,
    )
    return _publish(state, org, command, f"price/{command.model}", entry)


def add_member(state: State, org: Org, command: commands.AddMember) -> Done:
    return _add_member(state, org, command, command.member)


def remove_member(state: State, org: Org, command: commands.RemoveMember) -> Done:
    name = named(command.org_id, command.member_id)
    member = state.members.peek(name)
    if member is None or member.removed_at:
        return Done(command.counter, "not_found", "No member has that id.")
    if member.role == "owner":
        if org.owners == 1:
            return Done(command.counter, "conflict", "The last Owner cannot be removed. Add another Owner first.")
        org.owners -= 1
    return _put_member(state, org, command, "member_removed", replace(member, removed_at=max(state.head.now, 1)))


def add_webhook(state: State, org: Org, command: commands.AddWebhook) -> Done:
    entry = replace(command.webhook, org_id=command.org_id, created_at=state.head.now, after_seq=org.chain.seq)
    name = named(command.org_id, entry.id)
    if state.webhooks.peek(name):
        return Done(command.counter, "conflict", "A webhook with that id exists already.")
    state.webhooks.put(name, entry)
    # Not its URL: that often holds a secret, and receipts cannot be deleted.
    _record(state, org, command, "webhook_added", {"webhook_id": entry.id, "types": ",".join(entry.types)})
    return _publish(state, org, command, f"webhook/{entry.id}", entry)


def remove_webhook(state: State, org: Org, command: commands.RemoveWebhook) -> Done:
    name = named(command.org_id, command.webhook_id)
    if state.webhooks.peek(name) is None:
        return Done(command.counter, "not_found", "No webhook has that id.")
    state.webhooks.put(name, None)
    _record(state, org, command, "webhook_removed", {"webhook_id": command.webhook_id})
    return _publish(state, org, command, f"webhook/{command.webhook_id}", None)


def directory(state: State) -> Iterator[DirectoryChange]:
    for _, key in state.keys.items():
        yield f"{key.entry.org_id}/key/{key.entry.id}", key.entry
    for _, member in state.members.items():
        yield f"{member.org_id}/member/{member.id}", member
    for _, price in state.prices.items():
        yield f"{price.org_id}/price/{price.model}", price
    for _, webhook in state.webhooks.items():
        yield f"{webhook.org_id}/webhook/{webhook.id}", webhook
    for org_id, org in state.orgs.items():
        yield f"{org_id}/org/{org_id}", org.entry


def _add_member(state: State, org: Org, command: commands.Change, member: MemberEntry) -> Done:
    if state.members.peek(named(command.org_id, member.id)):
        return Done(command.counter, "conflict", "A member with that id exists already.")
    org.owners += member.role == "owner"
    member = replace(member, org_id=command.org_id, created_at=state.head.now, removed_at=0)
    return _put_member(state, org, command, "member_added", member)


def _put_member(state: State, org: Org, command: commands.Change, kind: ChangeKind, member: MemberEntry) -> Done:
    state.members.put(named(command.org_id, member.id), member)
    _record(state, org, command, kind, {"member_id": member.id, "name": member.name, "role": member.role})
    return _publish(state, org, command, f"member/{member.id}", member)


def _record(
    state: State, org: Org, command: commands.Change, kind: ChangeKind, detail: dict[str, str], **fields: Any
) -> None:
    state.record(org, kind, [], actor=command.actor, detail=detail, **fields)


def _publish(state: State, org: Org, command: commands.Change, name: str = "", entry: Entry | None = None) -> Done:
    org.entry = replace(org.entry, seq=org.chain.seq)
    if name:
        state.output.directory.append((named(command.org_id, name), entry))
    state.output.directory.append((f"{command.org_id}/org/{command.org_id}", org.entry))
    return Done(command.counter, directory_seq=org.entry.seq)


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _describe_price(price: Price) -> dict[str, str]:
    return {f"{name}_per_mtok": format_usd(rate) for name, rate in asdict(price).items() if rate is not None}


def _describe_policy(policy: Policy, fields: list[str]) -> dict[str, str]:
    return {public_name(name): _describe(SETTINGS[name], getattr(policy, name)) for name in SETTINGS if name in fields}


def _describe(setting: Setting, value: Any) -> str:
    match setting.kind:
        case "usd":
            return format_usd(value)
        case "price":
            return _text(value and _describe_price(value))
        case "shares":
            return _text([fraction / WHOLE for fraction in value])
    return str(value)
