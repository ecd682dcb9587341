"""Watches a reply's bytes go by, and bills it."""

import re
from collections.abc import Callable
from typing import Final

import msgspec
from msgspec import Raw, Struct

from runbreaker.providers.api import Api, Reader
from runbreaker.providers.body import UNREADABLE
from runbreaker.providers.costing import BYTES_A_TOKEN, Costing
from runbreaker.providers.framing import ArrayFrames, EventFrames, data_of, event_around, last_event
from runbreaker.schemas.commands import Bill

# So many events with text are measured, to learn how much of each event is only its wrapping.
_SAMPLES: Final = 4
_TRIES: Final = 32
_MOST_KEPT: Final = 4096
_text: Final = re.compile(rb'"(?:content|text|delta|arguments|partial_json|thinking)": ?"((?:[^"\\]++|\\.)++)"').search


class _Failure(Struct):
    error: Raw = Raw()


_decode_failure: Final = msgspec.json.Decoder(_Failure).decode


def _leniently(read: Callable[[bytes], bool | None], data: bytes) -> bool | None:
    try:
        return read(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # msgspec refuses half a surrogate pair, which a reply cut at its limit may end in. Text is not what we read.
        return read(data.replace(b"\\ud", b"\\ue").replace(b"\\uD", b"\\uE"))


class Meter:
    """The meter of a reply that is not a stream. No bytes that a provider sends make a meter raise.

    done says that a stream's closing event has been fed, after which a caller may hang up without waiting.
    """

    __slots__ = ("_api", "_costing", "_pieces", "_reader", "done", "finished")

    streamed = False

    def __init__(self, api: Api, costing: Costing) -> None:
        self._api = api
        self._costing = costing
        self._reader: Reader = api.reader(costing.ask)
        self._pieces: list[bytes] = []
        self.done = self.finished = False

    def feed(self, chunk: bytes) -> bytes:
        """Take the reply's next bytes, decompressed, and return those to send on now."""
        self._pieces.append(chunk)
        return chunk

    def end(self) -> bytes:
        """There are no more bytes, whatever the reason. Returns the last to send on, and sets finished."""
        body = b"".join(self._pieces)
        self._pieces = []
        if body:
            try:
                _leniently(self._reader.whole, body)
            except UNREADABLE as error:
                self.finished = isinstance(error, msgspec.ValidationError)
            else:
                self.finished = True
        return b""

    def error_frame(self, message: str) -> bytes:
        """What to send after an unfinished stream so that the caller's SDK raises."""
        return b""

    @property
    def pending_id(self) -> str:
        """The id of a background response that goes on at the provider, whose cost is not known yet."""
        return self._reader.pending_id

    @property
    def settles(self) -> bool:
        """Whether the reply gave its usage, for a model with a price."""
        usage = self._reader.usage
        return self._reader.counted and usage is not None and self._costing.can_price(usage)

    def bill(self, code: str = "") -> Bill:
        """What the call cost; an estimate that errs high if its usage has not come. code says what went wrong."""
        usage = self._reader.usage
        if self._reader.counted and usage is not None and (usage.input or usage.output or usage.others):
            return self._costing.bill(usage, code)
        return self._costing.estimate(usage, self._output_seen(), code)

    def _output_seen(self) -> int | None:
        return None


class _StreamMeter(Meter):
    __slots__ = ("_bytes", "_events", "_last")

    streamed = True

    def __init__(self, api: Api, costing: Costing) -> None:
        super().__init__(api, costing)
        self._bytes = self._events = 0
        self._last = b""

    def bill(self, code: str = "") -> Bill:
        self._read(self._reader.last, self._last_data())
        return super().bill(code)

    def _last_data(self) -> bytes:
        return self._last

    def _failed(self) -> bool:
        """Whether the last event is the provider's own error."""
        data = self._last_data()
        return b'"error"' in data and self._read(lambda data: len(_decode_failure(data).error) > len("null"), data)

    @staticmethod
    def _read(reader: Callable[[bytes], bool | None], data: bytes) -> bool:
        try:
            return bool(data and _leniently(reader, data))
        except UNREADABLE:
            return False


class EventMeter(_StreamMeter):
    """The meter of Server-Sent Events. It searches the bytes for the few events that matter, and parses only those."""

    __slots__ = ("_frames", "_samples", "_tries", "_wrapping")

    def __init__(self, api: Api, costing: Costing) -> None:
        super().__init__(api, costing)
        self._frames = EventFrames()
        self._samples = self._tries = self._wrapping = 0

    def feed(self, chunk: bytes) -> bytes:
        events = self._frames.cut(chunk)
        return self._take(events) if events else b""

    def end(self) -> bytes:
        rest = bytes(self._frames.rest)
        self._frames.rest.clear()
        self._read(self._reader.last, self._last_data())
        if rest:
            sent_last = self._last
            rest = self._take(rest)
            self._read(self._reader.last, self._last_data())
            self._last = sent_last
        self.finished = self._reader.finished
        # A stream may lack its last blank line. Half an event would only garble the error that follows it.
        return rest if self.finished else b""

    def error_frame(self, message: str) -> bytes:
        raises = self._reader.error_sign in self._last and self._failed()
        return b"" if raises else self._api.error_event % msgspec.json.encode(message)

    def _take(self, events: bytes) -> bytes:
        self._bytes += len(events)
        if count := events.count(b"\ndata:") + events.startswith(b"data:"):
            self._events += count
            self._last = events if count == 1 else last_event(events)
        if self._samples < _SAMPLES and self._tries < _TRIES:
            self._sample(events)
        reader = self._reader
        for marker in reader.markers:
            if marker in events:
                events = self._read_marked(events)
                break
        # Some servers send more after the closing event, so it is searched for once it is due.
        due = events if reader.counted else self._last
        if reader.closing and (position := due.rfind(reader.closing)) >= 0:
            begin, end = event_around(due, position)
            self._read(reader.last, data_of(due[begin:end]))
            self.done = reader.finished
        return events

    def _read_marked(self, events: bytes) -> bytes:
        marked: set[tuple[int, int]] = set()
        for marker in self._reader.markers:
            end = 0
            while (position := events.find(marker, end)) >= 0:
                begin, end = event_around(events, position, end)
                marked.add((begin, end))
        if len(self._last) > _MOST_KEPT and any(marker in self._last for marker in self._reader.markers):
            self._last = b""  # it is read here, and may echo a whole prompt for as long as the model thinks
        kept, start = [], 0
        for begin, end in sorted(marked):
            if self._read(self._reader.event, data_of(events[begin:end])):
                kept.append(events[start:begin])
                start = end
        return b"".join([*kept, events[start:]])

    def _sample(self, events: bytes) -> None:
        self._tries += 1
        end = 0
        while self._samples < _SAMPLES and (text := _text(events, end)):
            begin, end = event_around(events, text.start(), end)
            wrapping = end - begin - (text.end(1) - text.start(1))
            self._wrapping = min(wrapping, self._wrapping or wrapping)
            self._samples += 1

    def _last_data(self) -> bytes:
        return data_of(self._last)

    def _output_seen(self) -> int:
        return max(self._events, (self._bytes - self._events * self._wrapping) // BYTES_A_TOKEN)


class ArrayMeter(_StreamMeter):
    """The meter of Gemini's other stream, a JSON array."""

    __slots__ = ("_frames",)

    def __init__(self, api: Api, costing: Costing) -> None:
        super().__init__(api, costing)
        self._frames = ArrayFrames()

    def feed(self, chunk: bytes) -> bytes:
        whole, objects = self._frames.cut(chunk)
        for data in objects:
            self._events += 1
            self._last = data
            if text := _text(data):
                self._bytes += text.end(1) - text.start(1)
            if any(marker in data for marker in self._reader.markers):
                self._read(self._reader.event, data)
        return whole

    def end(self) -> bytes:
        rest = bytes(self._frames.rest)
        self._frames.rest.clear()
        self._read(self._reader.last, self._last)
        self.finished = self.finished or (self._reader.finished and rest.strip() == b"]")
        return rest if self.finished or (self._failed() and rest.strip() == b"]") else b""

    def error_frame(self, message: str) -> bytes:
        # The array is left open, so that a caller who never looks for an error still cannot take it as whole.
        if self._failed():
            return b""
        return (b"," if self._events else b"[") + data_of(self._api.error_event % msgspec.json.encode(message))

    def _output_seen(self) -> int:
        return max(self._events, self._bytes // BYTES_A_TOKEN)
