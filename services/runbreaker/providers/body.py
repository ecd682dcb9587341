"""Reading the few fields of a request body that bear on its cost, and changing them while the rest stays as sent."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw

from runbreaker.schemas.fields import MAX_NAME

ModelName = Annotated[str, Meta(max_length=MAX_NAME)]
# Some JSON writers put a point after every number.
Limit = Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0, multiple_of=1)]
Choices = Annotated[int, Meta(ge=0, le=1000)] | Annotated[float, Meta(ge=0, le=1000, multiple_of=1)]

MOST_OUTPUT: Final = 10**9
# An object costs some 60 times more decoded than as `{}`. A prompt with more of them than this is not looked into.
MOST_OBJECTS: Final = 200_000

Head = TypeVar("Head")

_fields_of: Final = msgspec.json.Decoder(dict[str, Raw]).decode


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
            if self._whole and (len(body) < 3 * MOST_OBJECTS or body.count(b"{") <= MOST_OBJECTS):
                try:
                    return self._whole(body)
                except msgspec.ValidationError:
                    pass
            return self._head(body)
        except msgspec.ValidationError as error:
            cause = str(error).replace("$.", "").replace(" - at ", " at ")
            raise InvalidBodyError(f"The body is not a request that this route takes. {cause}.") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            cause = "it starts with a byte order mark" if body.startswith(b"\xef\xbb\xbf") else str(error)
            raise InvalidBodyError(f"The body must be a JSON object in UTF-8: {cause}.") from None
        except RecursionError:
            raise InvalidBodyError("The body is nested too deeply. Keep it within 256 levels.") from None


def limit_of(*limits: float | None) -> int | None:
    """The largest of a request's output limits, since which one binds is the provider's choice. 0 sets none."""
    largest = max([limit or 0 for limit in limits])
    return int(min(largest, MOST_OUTPUT)) or None


def fields_of(document: bytes | Raw | None) -> dict[str, Any]:
    """An object's fields with their values still as sent, ready for msgspec to encode again. null has none."""
    if document is None or (len(document) == 4 and bytes(document) == b"null"):
        return {}
    return _fields_of(document)


def with_added(body: bytes, fields: Mapping[str, object]) -> bytes:
    """The body, which has some fields but none of these, with these at its end. Nothing is parsed again."""
    return b"".join((memoryview(body)[: body.rindex(b"}")], b",", msgspec.json.encode(fields)[1:]))
