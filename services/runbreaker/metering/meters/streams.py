"""The meters of streams, which keep no more of a reply than its last event."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Final

import msgspec
from msgspec import Raw

from runbreaker.metering.apis.api import Api
from runbreaker.metering.meters.failures import failure_in, failure_in_event, without_error
from runbreaker.metering.meters.meter import HEADROOM, Meter, leniently
from runbreaker.metering.pricing.costing import Costing
from runbreaker.metering.pricing.estimates import BYTES_A_TOKEN, OUTPUT_ALLOWANCE, Seen, shown_output
from runbreaker.metering.wire.body import UNREADABLE
from runbreaker.metering.wire.framing import (
    ArrayFrames,
    EventFrames,
    data_of,
    event_around,
    last_event,
    marked,
    with_line_feeds,
)

# The first few events with text are measured, to learn how many bytes of each event are not text.
_SAMPLES: Final = 4
_TRIES: Final = 32
_MOST_KEPT: Final = 4096
_text: Final = re.compile(
    rb'"(?:content|text|generation|outputText|delta|arguments|partial_json|thinking|reasoning(?:_content)?)"'
    rb': ?"((?:[^"\\]++|\\.)++)"'
).search


class _StreamMeter(Meter):
    __slots__ = ("_events", "_forecast_for", "_had_usage", "_hidden_seconds", "_hiding", "_last", "_since")

    streamed = True

    def __init__(self, api: Api, costing: Costing) -> None:
        super().__init__(api, costing)
        self._events = 0
        self._last = b""
        self._hiding = self._reader.hidden
        self._hidden_seconds = self._since = 0.0
        self._forecast_for = OUTPUT_ALLOWANCE
        self._had_usage = False

    def forecast(self) -> int:
        cost = super().forecast()
        self._forecast_for = int(shown_output(self._seen()) * HEADROOM) + OUTPUT_ALLOWANCE
        self._had_usage = self._reader.usage is not None
        return cost

    @property
    def outgrown(self) -> bool:
        if self._reader.usage is not None and not self._had_usage:
            return True
        return self._events > self._forecast_for or self._text_bytes() > BYTES_A_TOKEN * self._forecast_for

    def _catch_up(self) -> None:
        self._read(self._reader.last, self._last_data())

    def _last_data(self) -> bytes:
        return self._last

    def _text_bytes(self) -> int:
        return self._bytes

    def _seen(self) -> Seen:
        hidden = self._hidden_seconds + (self._costing.elapsed() - self._since if self._hiding else 0)
        return Seen(self._events, max(0, self._text_bytes()), max(0, hidden))

    def _time_hiding(self) -> None:
        """Start or stop the clock that times output which no event shows."""
        now = self._costing.elapsed()
        if self._hiding:
            self._hidden_seconds += now - self._since
        self._hiding, self._since = self._reader.hidden, now

    def _failed(self) -> bool:
        """Whether the last event is the provider's own error, in the form that SDKs raise on."""
        return bool(failure_in(self._last_data(), raised=True))

    @staticmethod
    def _read(reader: Callable[[bytes], bool | None], data: bytes) -> bool:
        try:
            return bool(data and leniently(reader, data))
        except UNREADABLE:
            return False


class EventMeter(_StreamMeter):
    """The meter of Server-Sent Events. It searches the bytes for the few events that matter, and parses only those."""

    __slots__ = ("_frames", "_samples", "_steady", "_tries", "_wrapping")

    def __init__(self, api: Api, costing: Costing) -> None:
        super().__init__(api, costing)
        self._frames = EventFrames()
        self._samples = self._tries = self._wrapping = 0
        self._steady = False  # whether a delta needs only to be counted

    def feed(self, chunk: bytes) -> bytes:
        # A live model sends one delta at a time, so this is nearly every chunk.
        if self._steady and chunk.find(b"\n\n") == len(chunk) - 2 and self._reader.is_delta(chunk):
            self._bytes += len(chunk)
            self._events += 1
            self._last = chunk
            return chunk
        if events := self._frames.cut(chunk):
            events = self._take(events)
        sampled = self._samples >= _SAMPLES or self._tries >= _TRIES
        wanted = self.kept_reply is not None and self.kept_reply.needs_deltas
        self._steady = sampled and self._reader.begun and not (self._frames.rest or wanted)
        return events

    def end(self) -> bytes:
        rest = bytes(self._frames.rest)
        self._frames.rest.clear()
        self._catch_up()
        whole = not self.cut_off
        if rest:
            whole = whole and _is_whole(data_of(with_line_feeds(rest)))
            self._failure = self._failure or failure_in(rest)  # an error's plain body, under a stream's content type
            sent_last = self._last
            rest = self._take(rest)
            self._catch_up()
            self._last = sent_last
        if whole:
            self._reader.ended()
        self.finished = self._reader.finished
        # A stream may lack its last blank line. Half an event would only garble the error that follows it.
        return rest if self.finished else b""

    def error_frame(self, message: str) -> bytes:
        raises = self._reader.error_marker in self._last and self._failed()
        return b"" if raises else self._api.error_event % msgspec.json.encode(message)

    def _take(self, sent: bytes) -> bytes:
        events = with_line_feeds(sent)
        if not self._bytes and events.startswith(BOM_UTF8):
            events = events.replace(BOM_UTF8, b"\n" * len(BOM_UTF8), 1)
        self._bytes += len(events)
        if self.kept_reply:
            self.kept_reply.events(events)
        if count := events.count(b"\ndata:") + events.startswith(b"data:"):
            self._events += count
            self._last = events if count == 1 else last_event(events)
        if self._samples < _SAMPLES and self._tries < _TRIES:
            self._sample(events)
        reader = self._reader
        if not reader.begun:
            self._look_for_output(self._without_failures(events) if b"error" in events else events)
        for marker in reader.markers:
            if marker in events:
                sent = self._read_marked(sent, events)
                break
        else:
            reader.watch(events)
        if reader.hidden is not self._hiding:
            self._time_hiding()
        # Some servers send more after the closing event, so it is searched for once it is due.
        due = events if reader.counted else self._last
        if reader.closing and (position := due.rfind(reader.closing)) >= 0:
            begin, end = event_around(due, position)
            self._read(reader.last, data_of(due[begin:end]))
            self.done = reader.finished
        return sent

    def _without_failures(self, events: bytes) -> bytes:
        """Note the first error among these events, and return what else they say."""
        kept: list[bytes] = []
        start = 0
        for begin, end in marked(events, (b"error",)):
            if failure := failure_in_event(events[begin:end]):
                self._failure = self._failure or failure
                kept += events[start:begin], without_error(data_of(events[begin:end]))
                start = end
        return b"".join([*kept, events[start:]])

    def _read_marked(self, sent: bytes, events: bytes) -> bytes:
        reader = self._reader
        if len(self._last) > _MOST_KEPT and any(marker in self._last for marker in reader.markers):
            self._last = b""  # it is read here, and may echo a whole prompt for as long as the model thinks
        kept: list[bytes] = []
        start = watched = 0
        for begin, end in marked(events, reader.markers):
            reader.watch(events[watched:end])
            watched, data = end, data_of(events[begin:end])
            if self._read(reader.event, data):
                kept += sent[start:begin], reader.residue(data)
                start = end
        if watched < len(events):
            reader.watch(events[watched:])
        return b"".join([*kept, sent[start:]])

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

    def _text_bytes(self) -> int:
        return self._bytes - self._events * self._wrapping


def _is_whole(data: bytes) -> bool:
    try:
        msgspec.json.decode(data or b"0", type=Raw)
    except UNREADABLE:
        return False
    return True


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
            if not self._reader.begun:
                self._look_for_output(data)
                self._failure = self._failure or failure_in(data)
            self._reader.watch(data)
            if any(marker in data for marker in self._reader.markers):
                self._read(self._reader.event, data)
        if self._reader.hidden is not self._hiding:
            self._time_hiding()
        return whole

    def end(self) -> bytes:
        rest = bytes(self._frames.rest)
        self._frames.rest.clear()
        self._catch_up()
        self.finished = self.finished or (self._reader.finished and rest.strip() == b"]")
        return rest if self.finished or (self._failed() and rest.strip() == b"]") else b""

    def error_frame(self, message: str) -> bytes:
        # The array is left open, so that a caller who never looks for an error still cannot take it as whole.
        if self._failed():
            return b""
        return (b"," if self._events else b"[") + data_of(self._api.error_event % msgspec.json.encode(message))
