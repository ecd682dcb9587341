"""Finds the base64 in a reply. Its length says nothing of its tokens, so an estimate must not take it for text."""

import re
from typing import Final, NamedTuple

_blob: Final = re.compile(
    rb'"(data|url|result|(?:partial_image_)?b64(?:_json)?|bytes|(?:thoughtS|s)ignature|encrypted_\w+|redactedContent)"'
    rb': ?"[\w+/=:;,\\-]{256}'
).search
_NEAR: Final = 120


class Media(NamedTuple):
    size: int = 0  # the bytes of all base64
    images: int = 0
    audio: int = 0  # the bytes of it that are sound


def media_in(data: bytes) -> Media:
    size = images = audio = end = 0
    while found := _blob(data, end):
        end = data.find(b'"', found.end()) + 1 or len(data)
        size += end - found.start()
        around = data[max(0, found.start() - _NEAR) : found.start() + 32] + data[end : end + _NEAR]
        if b"audio" in around:
            audio += end - found.start()
        elif b"image" in around and not found[1].endswith(b"ignature"):
            images += 1
    return Media(size, images, audio)
