"""What a request's body names besides its own content: things stored at the provider, and further models."""

import re
from itertools import chain
from typing import Final

import msgspec
from msgspec import Struct

from runbreaker.metering.wire.body import UNREADABLE

# Within a JSON string a quote is escaped, so these find fields and never a prompt's text. Each starts with a literal,
# which is searched for quickly.
_STRING: Final = rb'"((?:[^"\\]|\\.){1,1024}+)"'
_FIELDS: Final = (
    re.compile(rb'file_id"\s*:\s*' + _STRING),
    re.compile(rb'previous_(?:response|message)_id"\s*:\s*' + _STRING),
    re.compile(rb'"conversation"\s*:\s*' + _STRING),
)
_LISTS: Final = re.compile(rb'"file_ids"\s*:\s*\[([^][]*+)')
_OBJECTS: Final = re.compile(rb'"conversation"\s*:\s*\{([^{}]*+)')
_strings: Final = re.compile(_STRING).finditer
# A letter, digit, - or _ that is written as an escape. The first choice steps over an escaped backslash.
_ESCAPE: Final = re.compile(rb"\\(?:\\|u00(2[dD]|3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|5[fF]))")


def references(body: bytes, most: int) -> set[str]:
    """The ids of the responses, conversations, threads and files that JSON or JSON Lines names, at any depth."""
    if b"\\u00" in body:
        body = _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]) if match[1] else match[0], body)
    within = (inner[1] for pattern in (_LISTS, _OBJECTS) for inner in pattern.finditer(body))
    found: set[str] = set()
    for match in chain(*(pattern.finditer(body) for pattern in _FIELDS), chain.from_iterable(map(_strings, within))):
        found.add(match[1].decode(errors="replace"))
        if len(found) >= most:
            break
    return found


class _Named(Struct, gc=False):
    model: str | None = None


class _Models(Struct, gc=False):
    models: list[str] | None = None  # OpenRouter's fallbacks
    fallbacks: list[_Named | str] | str | None = None
    tools: list[_Named] | _Named | None = None  # an advisor, or a tool that draws


_decode_models: Final = msgspec.json.Decoder(_Models).decode


def further_models(body: bytes) -> list[str]:
    """The models besides its own that a request lets the provider call."""
    try:
        request = _decode_models(body)
    except UNREADABLE:
        return []
    lists = (each for each in (request.models, request.fallbacks, request.tools) if isinstance(each, list))
    return [name for each in chain(*lists) if (name := each if isinstance(each, str) else each.model)]
