"""Finds a provider's error inside a reply or an event whose status said that all was well."""

from typing import Final

import msgspec
from msgspec import Raw, Struct

from runbreaker.providers.body import UNREADABLE
from runbreaker.providers.prompt import is_set


class _Choice(Struct, gc=False):
    error: Raw = Raw()


class _Reply(Struct, gc=False):
    error: Raw = Raw()
    # The Responses API and vLLM send flat errors, which only these mark as such.
    type: Raw = Raw()
    object: Raw = Raw()
    choices: list[_Choice] | None = None


class _Error(Struct, gc=False):
    code: int | str | None = None


_decode_reply: Final = msgspec.json.Decoder(_Reply).decode
_decode_error: Final = msgspec.json.Decoder(_Error | str).decode


def failure_in(data: bytes, *, raised: bool = False) -> str:
    """The code for a receipt, or nothing if this is no error. With raised, only an error that SDKs raise on counts."""
    if b'"error"' not in data:
        return ""
    try:
        reply = _decode_reply(data)
        inner = [] if raised else [choice.error for choice in reply.choices or ()]
        error = next(filter(is_set, [reply.error, *inner]), None)
        if error is None:
            return "provider_error" if not raised and b'"error"' in (bytes(reply.type), bytes(reply.object)) else ""
        found = _decode_error(error)
    except UNREADABLE:
        return ""
    status = found.code if isinstance(found, _Error) else None
    return f"provider_{status}" if isinstance(status, int) and 400 <= status < 600 else "provider_error"
