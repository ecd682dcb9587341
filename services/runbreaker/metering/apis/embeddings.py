"""OpenAI's embeddings: input only, and never streamed."""

import re
from typing import Final

import msgspec
from msgspec import Struct

from runbreaker.metering.apis.api import Api, Ask, Reader
from runbreaker.metering.apis.openai import error_event
from runbreaker.metering.apis.stated import Stated
from runbreaker.metering.usage import Count, Usage
from runbreaker.metering.wire.body import BodyDecoder, ModelName


class _Request(Struct, gc=False):
    model: ModelName


class _Tokens(Stated, gc=False):
    prompt_tokens: Count | None = None
    total_tokens: Count | None = None


class _Reply(Struct, gc=False):
    model: str | None = None
    usage: _Tokens | None = None


_decode_request: Final = BodyDecoder(_Request)
_decode_reply: Final = msgspec.json.Decoder(_Reply, strict=False).decode


def _read(body: bytes, _: str) -> Ask:
    return Ask(_decode_request(body).model, len(body), fixed_output=0)


class InputReader(Reader):
    output_pattern = re.compile(rb'"(?:data|embeddings?)"(?!:\s*null)')
    __slots__ = ()

    def whole(self, body: bytes) -> None:
        reply = _decode_reply(body)
        if reply.usage is not None:
            self.usage = Usage(reply.model or "", input=reply.usage.prompt_tokens or reply.usage.total_tokens or 0)
            self.usage.stated = reply.usage.stated()
            self.counted = True


EMBEDDINGS: Final = Api(_read, InputReader, error_event)
