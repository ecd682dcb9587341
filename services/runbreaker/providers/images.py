"""OpenAI's image generation, billed by the tokens that the reply reports."""

from typing import Final

import msgspec
from msgspec import Struct

from runbreaker.providers.api import Api, Ask, Reader
from runbreaker.providers.body import BodyDecoder, Choices, ModelName
from runbreaker.providers.openai import ERROR_EVENT, Tokens

UNKNOWN_IMAGE_TOKENS: Final = 8_000

# The gpt-image-1 family has three sizes, so its largest image at each quality is known. Later models take any size.
_MOST_TOKENS: Final = {"low": 1_000, "medium": 2_500}
_PARTIAL_IMAGE_TOKENS: Final = 100


class _Request(Struct, gc=False):
    model: ModelName | None = None
    stream: bool | None = None
    n: Choices | None = None
    partial_images: Choices | None = None
    quality: str | None = None


class _Reply(Struct, gc=False):
    usage: Tokens | None = None


_decode_request: Final = BodyDecoder(_Request)
_decode_reply: Final = msgspec.json.Decoder(_Reply, strict=False).decode


def _read(body: bytes, _: str) -> Ask:
    request = _decode_request(body)
    ask = Ask(request.model or "", len(body), bool(request.stream), choices=int(request.n or 1))
    ask.fixed_output = UNKNOWN_IMAGE_TOKENS
    if ask.model.startswith("gpt-image-1"):
        ask.fixed_output = _MOST_TOKENS.get(request.quality or "", UNKNOWN_IMAGE_TOKENS)
    else:
        ask.unbounded = "size"
    ask.fixed_output += int(request.partial_images or 0) * _PARTIAL_IMAGE_TOKENS
    return ask


class _Reader(Reader):
    markers = (b'"image_generation.completed"',)
    closing = markers[0]
    __slots__ = ("_images",)

    def __init__(self, ask: Ask) -> None:
        super().__init__(ask)
        self._images = 0

    def whole(self, body: bytes) -> None:
        if tokens := _decode_reply(body).usage:
            self.usage = tokens.usage("")
            self.counted = True

    def event(self, data: bytes) -> bool:
        tokens = _decode_reply(data).usage
        self._images += 1
        self.finished = self._images >= self.ask.choices
        if tokens:
            if self.usage is None:
                self.usage = tokens.usage("")
            else:
                self.usage.input += tokens.input_tokens
                self.usage.output += tokens.output_tokens
            self.counted = self.finished
        return False


IMAGES: Final = Api(_read, _Reader, b"event: error\n" + ERROR_EVENT)
