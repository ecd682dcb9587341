"""Making, editing, rotating and revoking keys."""

from collections.abc import Iterable
from typing import Any, Final

from msgspec.structs import asdict, replace

from runbreaker.ledger.config.caps import set_cap
from runbreaker.ledger.config.recording import Settings, as_json, publish, record
from runbreaker.ledger.state.names import named
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import Key, Org, in_order
from runbreaker.schemas.answers import Done
from runbreaker.schemas.commands import Change, CreateKey, EditKey, RevokeKey, RotateKey, SetCap
from runbreaker.schemas.directory import KeyEntry
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.trips import format_time

_OPTIONAL: Final = ("runs", "require_tags", "models", "expires_at")
_EDITABLE: Final = ("name", "tags", "require_run", *_OPTIONAL)
_RUNS_NAMES: Final = {"source": "from", "budget": "budget_usd", "ttl": "ttl_seconds"}


def create(state: State, org: Org, command: CreateKey) -> Done:
    entry = replace(command.key, org_id=command.org_id, created_at=state.head.now, revoked_at=0, caps=[])
    entry.tags, entry.old_secret_hash, entry.old_secret_until = in_order(entry.tags), "", 0
    name = named(command.org_id, entry.id)
    if state.keys.peek(name):
        return Done(command.counter, "conflict", "A key with that id exists already.")
    state.keys.put(name, Key(entry))
    made = _describe(entry, ["name", "require_run", *(field for field in _OPTIONAL if getattr(entry, field))])
    record(state, org, command, "key_created", made, key_id=entry.id, tags=entry.tags)
    done = publish(state, org, command, "key", entry.id, entry)
    for cap in command.caps:
        fields: dict[str, Any] = {"counter": command.counter, "org_id": command.org_id, "actor": command.actor}
        done = set_cap(state, org, SetCap(**fields, key_id=entry.id, window=cap.window, cap=cap))
    return done


def edit(state: State, org: Org, command: EditKey) -> Done:
    key = _working(state, command, command.key.id)
    if isinstance(key, Done):
        return key
    if unknown := sorted(set(command.fields) - set(_EDITABLE)):
        return Done(command.counter, "invalid", f"A key's {unknown[0]!r} cannot be changed.")
    before = key.entry
    fields = [
        name for name in _EDITABLE if name in command.fields and getattr(command.key, name) != getattr(before, name)
    ]
    if not fields:
        return Done(command.counter, directory_seq=org.entry.seq)
    key.entry = entry = replace(before, **{name: getattr(command.key, name) for name in fields})
    entry.tags = in_order(entry.tags)
    state.waiting.wake_all(key.scope)
    record(state, org, command, "key_edited", _describe(entry, fields), _describe(before, fields), key_id=entry.id)
    return publish(state, org, command, "key", entry.id, entry)


def rotate(state: State, org: Org, command: RotateKey) -> Done:
    key = _working(state, command, command.key_id)
    if isinstance(key, Done):
        return key
    if command.secret_hash == key.entry.secret_hash:  # a repeat, which must not end the old secret's grace
        return Done(command.counter, directory_seq=org.entry.seq)
    if command.replaces not in ("", key.entry.secret_hash):
        return Done(command.counter, "conflict", "The key was rotated meanwhile, so this rotation was not made.")
    key.entry = replace(
        key.entry,
        rotated_at=state.head.now if state.rules.changes_keep_their_origin else 0,
        secret_hash=command.secret_hash,
        hint=command.hint,
        old_secret_hash=key.entry.secret_hash if command.grace else "",
        old_secret_until=state.head.now + command.grace * 1000 if command.grace else 0,
    )
    made = {"name": key.entry.name, "grace_seconds": str(command.grace)}
    record(state, org, command, "key_rotated", made, key_id=command.key_id)
    return publish(state, org, command, "key", command.key_id, key.entry)


def revoke(state: State, org: Org, command: RevokeKey) -> Done:
    key = state.keys.get(named(command.org_id, command.key_id))
    if key is None:
        return Done(command.counter, "not_found", "No key has that id.")
    if key.entry.revoked_at:
        return Done(command.counter, directory_seq=org.entry.seq)
    key.entry = replace(key.entry, revoked_at=max(state.head.now, 1))
    state.waiting.wake_all(key.scope)
    record(state, org, command, "key_revoked", {"name": key.entry.name}, key_id=command.key_id)
    return publish(state, org, command, "key", command.key_id, key.entry)


def _working(state: State, command: Change, key_id: str) -> Key | Done:
    key = state.keys.get(named(command.org_id, key_id))
    if key is None:
        return Done(command.counter, "not_found", "No key has that id.")
    return Done(command.counter, "conflict", "That key is revoked, for good.") if key.entry.revoked_at else key


def _describe(entry: KeyEntry, fields: Iterable[str]) -> Settings:
    runs = entry.runs and {
        _RUNS_NAMES.get(name, name): format_usd(value) if name == "budget" else value
        for name, value in asdict(entry.runs).items()
        if value or (value == 0 and name == "budget")
    }
    texts = {
        "name": entry.name,
        "runs": as_json(runs),
        "expires_at": entry.expires_at and format_time(entry.expires_at),
    }
    return {name: str(texts[name] or "") if name in texts else as_json(getattr(entry, name)) for name in fields}
