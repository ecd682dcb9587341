"""OpenAI's moderations. They are free there, and some compatible services bill their input."""

import re
from typing import Final

from msgspec import Struct

from runbreaker.metering.apis.api import Api, Ask
from runbreaker.metering.apis.embeddings import InputReader
from runbreaker.metering.apis.openai import error_event
from runbreaker.metering.usage import Usage
from runbreaker.metering.wire.body import BodyDecoder, ModelName

_DEFAULT_MODEL: Final = "omni-moderation-latest"


class _Request(Struct, gc=False):
    model: ModelName | None = None


_decode_request: Final = BodyDecoder(_Request)


def _read(body: bytes, _: str) -> Ask:
    return Ask(_decode_request(body).model or _DEFAULT_MODEL, len(body), fixed_output=0)


class _Reader(InputReader):
    output_pattern = re.compile(rb'"results"')
    __slots__ = ()

    def whole(self, body: bytes) -> None:
        super().whole(body)
        self.usage, self.counted = self.usage or Usage(), True  # only a free model's zeros will be believed


MODERATIONS: Final = Api(_read, _Reader, error_event)
