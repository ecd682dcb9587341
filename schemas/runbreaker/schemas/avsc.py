"""Derives each Avro schema from its typed message, and says which version each level writes.

A released file never changes. The codec goes on reading it, and fields that it lacks take the message's defaults.
"""

from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Final, Literal, Union, get_args, get_origin

from msgspec import Struct
from msgspec.structs import fields

from runbreaker.schemas.answers import Answers
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.directory import DirectoryRow
from runbreaker.schemas.events import Events
from runbreaker.schemas.trips import Trip

NAMESPACE: Final = "runbreaker"
FOLDER: Final = Path(__file__).parent
# Each message's file, and the levels at which it changed. A version has the number of its level.
VERSIONS: Final[dict[type[Struct], tuple[str, tuple[int, ...]]]] = {
    Commands: ("commands", (1, 2, 3)),
    Answers: ("answers", (1, 2, 3)),
    Events: ("events", (1, 2, 3)),
    DirectoryRow: ("directory", (1, 2, 3)),
    Trip: ("trip", (1,)),  # subscribers hold this schema, so it stays as it is
}
_PRIMITIVES: Final = {NoneType: "null", bool: "boolean", int: "long", str: "string"}


def version_of(message: type[Struct], level: int) -> int:
    return max(version for version in VERSIONS[message][1] if version <= level)


def path_of(message: type[Struct], level: int) -> Path:
    folder = FOLDER if message is Trip else FOLDER / "formats"  # subscribers are told where the trip's file is
    return folder / f"{VERSIONS[message][0]}.v{version_of(message, level)}.avsc"


def schema_of(message: type[Struct]) -> Any:
    return _describe(message, set()) | {"namespace": NAMESPACE}


def _describe(annotation: Any, defined: set[type]) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _describe(arguments[0], defined)
    if origin is Literal:
        return "string"  # not an enum, so that a new value breaks no subscriber
    if origin in (Union, UnionType):
        return [_describe(member, defined) for member in sorted(arguments, key=lambda member: member is not NoneType)]
    if origin is list:
        return {"type": "array", "items": _describe(arguments[0], defined)}
    if origin is dict:
        return {"type": "map", "values": _describe(arguments[1], defined)}
    if annotation in _PRIMITIVES:
        return _PRIMITIVES[annotation]
    if annotation in defined:
        return annotation.__name__
    defined.add(annotation)
    return {
        "type": "record",
        "name": annotation.__name__,
        "doc": " ".join(annotation.__doc__.split()),
        "fields": [{"name": field.name, "type": _describe(field.type, defined)} for field in fields(annotation)],
    }
