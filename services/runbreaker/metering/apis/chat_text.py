"""Spares a long chat the decoding of its text, which is a third of the cost of reading it, and bears on no price."""

import re
from typing import Final

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from runbreaker.metering.steps.conversation import Message
from runbreaker.metering.steps.parts import read_part
from runbreaker.metering.wire.parts import Part

_SAMPLE_BYTES: Final = 8192

_has_blocks: Final = re.compile(rb'"content": ?\[').search
_decode_content: Final = msgspec.json.Decoder(str | list[Part] | Part | None).decode


class Undecoded(Part, gc=False):
    """A message whose content is still as it was sent."""

    content: Raw = Raw()  # type: ignore[assignment]


def is_long_text(body: bytes) -> bool:
    """Whether skipping the text saves time. It does not for blocks, which are then parsed twice, or for non-ASCII."""
    middle = len(body) // 2
    return middle >= _SAMPLE_BYTES and not _has_blocks(body, middle, middle + _SAMPLE_BYTES) and body.isascii()


def more_than_text(messages: list[Undecoded]) -> list[Part]:
    """The messages in which `prompt.survey` may find something."""
    return [
        _decoded(each)
        for each in messages
        if (each.content and memoryview(each.content)[0] not in b'"n')  # neither a string nor null
        or each.role is None
        or each.type is not None
        or each.output is not None
        or each.cache_control is not None
        or each.audio
    ]


def read_undecoded(message: Undecoded) -> Message:
    return read_part(_decoded(message))


def _decoded(message: Undecoded) -> Part:
    return replace(message, content=_decode_content(message.content) if message.content else None)
