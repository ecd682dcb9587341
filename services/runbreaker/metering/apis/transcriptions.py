"""OpenAI's transcriptions and translations of audio, billed by tokens or by the second."""

import math
import re
from contextlib import suppress
from io import BytesIO
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct
from tinytag import TinyTag, TinyTagException

from runbreaker.metering.apis.api import Api, Ask, Reader
from runbreaker.metering.apis.openai import Details, error_event
from runbreaker.metering.apis.stated import Stated
from runbreaker.metering.usage import Count, Usage
from runbreaker.metering.wire.body import ModelName
from runbreaker.metering.wire.forms import read_form

AUDIO_TOKENS_A_SECOND: Final = 17
TEXT_TOKENS_A_SECOND: Final = 6

# Low for each format, so that the length errs high. The rest are mostly Opus or AAC, at 24 kbit/s or more.
_BYTES_A_SECOND: Final = {b"RIFF": 8_000, b"fLaC": 12_000, b"ID3": 6_000, b"\xff\xfb": 6_000}
_OTHER_BYTES_A_SECOND: Final = 3_000
_LEAST_BYTES_A_SECOND: Final = 750  # Opus at its lowest rate
_MOST_READS: Final = 30_000
_PADDING_SECONDS: Final = 0.1  # which encoders add

Seconds = Annotated[float, Meta(ge=0, le=10**7)]


class _Request(Struct, gc=False):
    model: ModelName = ""
    stream: bool = False


def _read(body: bytes, _: str) -> Ask:
    form = read_form(body)
    request = form.fields(_Request)
    sounds = form.named("file") + form.named("known_speaker_references")
    ask = Ask(request.model, len(body) - sum(map(len, sounds)), request.stream, content_type=form.content_type)
    ask.seconds = max(1, sum(map(_seconds, sounds)))
    ask.media = ask.audio = ask.seconds * AUDIO_TOKENS_A_SECOND
    ask.fixed_output = ask.seconds * TEXT_TOKENS_A_SECOND
    ask.unbounded, ask.watchable = "file", False
    ask.margin = max(2, sum(map(len, sounds)) // (_LEAST_BYTES_A_SECOND * ask.seconds) if _is_compressed(sounds) else 0)
    ask.media_most = ask.media
    return ask


def _is_compressed(sounds: list[memoryview]) -> bool:
    return any(bytes(sound[:4]) != b"RIFF" for sound in sounds)


class _Limited(BytesIO):
    """A file that gives out after so many reads, since a parser may crawl through a damaged one byte by byte."""

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > _MOST_READS:
            raise OSError("too many reads")
        return super().read(size)


def _seconds(sound: memoryview) -> int:
    """The length that the file gives, or else a guess from its size."""
    with suppress(TinyTagException, OSError):
        if 0 < (seconds := TinyTag.get(file_obj=_Limited(sound), tags=False).duration or 0) <= len(sound):
            return math.ceil(seconds - _PADDING_SECONDS)
    head = bytes(sound[:256])
    pace = next((pace for magic, pace in _BYTES_A_SECOND.items() if head.startswith(magic)), _OTHER_BYTES_A_SECOND)
    return -(-len(sound) // pace)


class _Used(Stated, gc=False):
    seconds: Seconds | None = None
    input_tokens: Count = 0
    output_tokens: Count = 0
    input_token_details: Details | None = None


class _Reply(Struct, gc=False):
    usage: _Used | None = None
    duration: Seconds | None = None


_decode_reply: Final = msgspec.json.Decoder(_Reply, strict=False).decode


class _Reader(Reader):
    markers = (b'"transcript.text.done"',)
    closing = markers[0]
    output_pattern = re.compile(rb'"(?:text|delta)":')
    __slots__ = ()

    def whole(self, body: bytes) -> None:
        reply = _decode_reply(body)
        used = reply.usage or _Used()
        if used.input_tokens:
            details = used.input_token_details
            audio = used.input_tokens if details is None or details.audio_tokens is None else details.audio_tokens
            self.usage = Usage(input=used.input_tokens, output=used.output_tokens, modal={"input_audio": audio})
        elif (seconds := reply.duration if used.seconds is None else used.seconds) is not None:
            self.usage = Usage(fees={"audio_second": math.ceil(seconds)})
        if self.usage is not None:
            self.usage.stated, self.counted = used.stated(), True

    def event(self, data: bytes) -> bool:
        self.finished = True
        self.whole(data)
        return False


TRANSCRIPTIONS: Final = Api(_read, _Reader, error_event)
