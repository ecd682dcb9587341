"""A partition's level chooses the ledger's rules, its rows' format and the schema versions that everyone writes.

`level.N.json` describes each level's messages and rows. A released process cannot be changed, so until a newer level is
adopted, everything that is written must fit the older description, values included.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any, Final

from msgspec import Struct, defstruct
from msgspec.structs import fields

from runbreaker.schemas.commands import SetPolicy
from runbreaker.schemas.errors import UpgradeNotAdoptedError

LEVEL: Final = 2

# A lower level may drop these, since no caller asked for them and no limit rests on them.
_ONLY_INFORMING: Final = {
    "Admit": {"provider", "agent_id", "trace_id", "step"},
    "Bill": {"provider_request_id", "duration_ms", "reply"},
    "Settle": {"owns"},
    "Defer": {"model", "owns"},
    "Heartbeat": {"progress"},
}


def description_path(level: int) -> Path:
    return Path(__file__).with_name(f"level.{level}.json")


def require_level(command: Struct, level: int) -> None:
    """Raise UpgradeNotAdoptedError if the command says something that the level cannot."""
    if level >= LEVEL:
        return
    names_new_field = isinstance(command, SetPolicy) and not set(command.fields) <= {*fields_at("Policy", level)}
    if names_new_field or not _fits(command, level):
        raise UpgradeNotAdoptedError


def fields_at(kind: str, level: int) -> list[str]:
    shape = _description(level)[kind]
    return list(shape.get("names") or shape.get("properties", ()))


def as_at(value: Any, level: int) -> Any:
    """A copy with only the fields that the level has, which msgspec encodes as that level's release did."""
    if isinstance(value, Struct):
        older = _type_at(type(value), level)
        return older(*(as_at(getattr(value, name), level) for name in older.__struct_fields__))
    if isinstance(value, list):
        return [as_at(each, level) for each in value]
    if isinstance(value, dict):
        return {name: as_at(each, level) for name, each in value.items()}
    return value


@cache
def _description(level: int) -> dict[str, Any]:
    return dict(json.loads(description_path(level).read_bytes()))


@cache
def _type_at(kind: type[Struct], level: int) -> type[Struct]:
    return defstruct(kind.__name__, fields_at(kind.__name__, level), array_like=kind.__struct_config__.array_like)


@cache
def _added(kind: type[Struct], level: int) -> dict[str, Any]:
    """The fields that the level lacks and may not drop, with their defaults."""
    known = {*fields_at(kind.__name__, level), *_ONLY_INFORMING.get(kind.__name__, ())}
    return {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in fields(kind)
        if each.name not in known
    }


def _fits(message: Struct, level: int) -> bool:
    shape = _description(level).get(type(message).__name__)
    if shape is None or any(getattr(message, name) != usual for name, usual in _added(type(message), level).items()):
        return False
    for name, field in shape.get("properties", {}).items():
        value, allowed = getattr(message, name), field.get("items", field).get("enum")
        for each in value if isinstance(value, list) else (value,):
            if (allowed and each not in allowed) or (isinstance(each, Struct) and not _fits(each, level)):
                return False
    return True


# Read now: a process that is out of file descriptors must still be able to write.
for _level in range(1, LEVEL):
    _description(_level)
