"""Reading the few fields of a request body that bear on its cost, and changing them while the rest stays as sent."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Final, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw

from runbreaker.schemas.fields import MAX_NAME

ModelName = Annotated[str, Meta(max_length=MAX_NAME)]
# Some JSON writers put a point after every number.
Limit = Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0, multiple_of=1)]
# llama.cpp and LM Studio take -1 for no limit, and -2 for all that the context holds.
LimitOrNone = Annotated[int, Meta(ge=-2)] | Annotated[float, Meta(ge=-2, multiple_of=1)]
Choices = Annotated[int, Meta(ge=0, le=1000)] | Annotated[float, Meta(ge=0, le=1000, multiple_of=1)]

MOST_OUTPUT: Final = 10**9
# An object costs some 60 times more decoded than as `{}`. A prompt with more of them than this is not looked into.
MOST_OBJECTS: Final = 200_000
MOST_FIELDS: Final = 1_000_000

UNREADABLE: Final = (msgspec.MsgspecError, UnicodeError, RecursionError)

Head = TypeVar("Head")

_fields_of: Final = msgspec.json.Decoder(dict[str, Raw]).decode
_has_surrogate: Final = re.compile(rb"\\u[dD][89a-fA-F]").search


class InvalidBodyError(ValueError):
    """The request cannot be metered. The message is for the caller."""


class BodyDecoder(Generic[Head]):
    """Decodes a body as whole, which adds the prompt's outline to head; or as head, if the prompt has no known shape.

    So only our own fields can get a request refused: whether a prompt is valid is for the provider to say.
    """

    def __init__(self, head: type[Head], whole: type[Head] | None = None, *, strict: bool = True) -> None:
        self._head = msgspec.json.Decoder(head, strict=strict).decode
        self._whole = msgspec.json.Decoder(whole, strict=strict).decode if whole else None

    def __call__(self, body: bytes) -> Head:
        try:
            if self._whole and not _is_crowded(body):
                try:
                    return self._whole(body)
                except msgspec.ValidationError:
                    pass
            return self._head(body)
        except UNREADABLE as error:
            raise invalid(body, error) from None


def without_surrogates(text: bytes) -> bytes:
    """For JSON whose text is not needed. msgspec refuses half a surrogate pair, which a cut reply may end in."""
    return text.replace(b"\\ud", b"\\ue").replace(b"\\uD", b"\\uE")


def _is_crowded(body: bytes) -> bool:
    return len(body) > 3 * MOST_OBJECTS and (body.count(b"{") > MOST_OBJECTS or body.count(b":") > MOST_FIELDS)


def invalid(body: bytes, error: Exception) -> InvalidBodyError:
    """The caller's side of an error from decoding this body."""
    cause = str(error)
    if isinstance(error, RecursionError):
        return InvalidBodyError("The body is nested too deeply. Keep it within 256 levels.")
    if isinstance(error, msgspec.ValidationError):
        cause = cause.replace("$.", "").replace(" - at ", " at ")
        return InvalidBodyError(f"The body is not a request that this route takes. {cause}.")
    if not body:
        cause = "it is empty"
    elif "truncated" in cause and body.rstrip().endswith(b"}") and _has_surrogate(body):
        cause = "it is cut short, or a string in it has half a surrogate pair"
    return InvalidBodyError(f"The body must be a JSON object in UTF-8: {cause}.")


def is_set(value: Raw) -> bool:
    return len(value) > 4 or bytes(value) not in (b"", b"null", b"[]")


def limit_of(*limits: float | None) -> int | None:
    """The largest of a request's output limits, since which one binds is the provider's choice. 0 sets none."""
    given = [limit or 0 for limit in limits]
    largest = max(given) if min(given) >= 0 else 0
    return int(min(largest, MOST_OUTPUT)) or None


def fields_of(document: bytes | Raw | None) -> dict[str, Any]:
    """An object's fields with their values still as sent, ready for msgspec to encode again. null has none."""
    if document is None or (len(document) == 4 and bytes(document) == b"null"):
        return {}
    if len(document) > MOST_FIELDS and bytes(document).count(b":") > MOST_FIELDS:
        raise InvalidBodyError(f"The body has too many fields. Keep it within {MOST_FIELDS:,}.")
    return _fields_of(document)


def with_added(body: bytes, fields: Mapping[str, object]) -> bytes:
    """The body, which has some fields but none of these, with these at its end. Nothing is parsed again."""
    return b"".join((memoryview(body)[: body.rindex(b"}")], b",", msgspec.json.encode(fields)[1:]))
