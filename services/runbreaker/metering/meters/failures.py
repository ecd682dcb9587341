"""Finds a provider's error inside a reply or an event whose status said that all was well."""

import re
from typing import Final

import msgspec
from msgspec import Raw, Struct

from runbreaker.metering.wire.body import UNREADABLE, is_set
from runbreaker.metering.wire.framing import data_of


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
_names_error: Final = re.compile(rb'"error"(?!: ?null)').search  # every response has the field
# An event may be marked as an error by its name alone, or by a field of llama.cpp's own.
_is_error_event: Final = re.compile(rb"(?m)^(?:event: ?error\r?$|error:)").search


def failure_in(data: bytes, *, raised: bool = False) -> str:
    """The code for a receipt, or nothing if this is no error. With raised, only an error that SDKs raise on counts."""
    if not _names_error(data):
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


def failure_in_event(event: bytes) -> str:
    return failure_in(data_of(event)) or ("provider_error" if _is_error_event(event) else "")


def without_error(data: bytes) -> bytes:
    """An error may quote the request or another service's reply, which is no output."""
    try:
        return data.replace(bytes(_decode_reply(data).error), b"", 1)
    except UNREADABLE:
        return data
