"""Describes every message and row, with its literals, bounds and defaults.

`python -m tests.schemas.formats` rewrites the newest level's description and .avsc files, until it is released.
"""

import json
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import msgspec
from msgspec.structs import fields

from runbreaker.ledger.state import rows
from runbreaker.schemas import avsc
from runbreaker.schemas.answers import Answer
from runbreaker.schemas.commands import Command
from runbreaker.schemas.directory import Entry
from runbreaker.schemas.events import Events
from runbreaker.schemas.levels import LEVEL, description_path
from runbreaker.schemas.trips import Trip

# The SHA-256 of each released level's description.
RELEASED = {
    1: "69e6ba174a763c74a5fecd81a3082a0e1395b5fddb3f9d11ac2e53562634a99b",
    2: "ed4c521142371bbc242e5f7b34e5fa32e917b3b17581ca0cb0486c57d1c6f8f3",
}
_PRIMITIVES = {NoneType: "null", bool: "boolean", int: "long", str: "string"}


def describe():
    stored = [each for each in vars(rows).values() if isinstance(each, type) and issubclass(each, rows.Row)]
    _, shapes = msgspec.json.schema_components([*get_args(Command | Answer | Entry), Events, Trip, *stored])
    for shape in shapes.values():
        del shape["title"]
        shape.pop("description", None)
    for row in stored:  # an array's description has no names, and two fields of one type could change places unseen
        shapes[row.__name__]["names"] = list(row.__struct_fields__)
    return dict(sorted(shapes.items()))


def schema_of(message):
    return _avro_type(message, set()) | {"namespace": avsc.NAMESPACE}


def _avro_type(annotation, defined):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _avro_type(arguments[0], defined)
    if origin is Literal:
        return "string"  # not an enum, so that a new value breaks no subscriber
    if origin in (Union, UnionType):
        return [_avro_type(member, defined) for member in sorted(arguments, key=lambda member: member is not NoneType)]
    if origin is list:
        return {"type": "array", "items": _avro_type(arguments[0], defined)}
    if origin is dict:
        return {"type": "map", "values": _avro_type(arguments[1], defined)}
    if annotation in _PRIMITIVES:
        return _PRIMITIVES[annotation]
    if annotation in defined:
        return annotation.__name__
    defined.add(annotation)
    return {
        "type": "record",
        "name": annotation.__name__,
        "doc": " ".join(annotation.__doc__.split()),
        "fields": [{"name": field.name, "type": _avro_type(field.type, defined)} for field in fields(annotation)],
    }


def text_of(shapes):
    """One line for each type, so that a difference names it."""
    return "{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(shape)}" for name, shape in shapes.items()) + "\n}\n"


if __name__ == "__main__":
    if LEVEL in RELEASED:
        raise SystemExit(f"Level {LEVEL} is released. Raise LEVEL in schemas/levels.py first.")
    description_path(LEVEL).write_text(text_of(describe()))
    for message in avsc.VERSIONS:
        if avsc.version_of(message, LEVEL) == LEVEL:
            avsc.path_of(message, LEVEL).write_text(json.dumps(schema_of(message), indent=1) + "\n")
