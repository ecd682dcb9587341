"""Cuts a stream's bytes, however they arrive, into runs of whole events. Only an unfinished event is kept."""

import re
from typing import Final

# An event larger than this is passed on in pieces, unread.
MOST_EVENT_BYTES: Final = 64 * 2**20

_blank_line: Final = re.compile(rb"\n\r?\n").search
_bare_return: Final = re.compile(rb"\r(?!\n)")
_to_next_mark: Final = re.compile(rb'(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL).match
_to_end_of_string: Final = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL).match


class EventFrames:
    """Server-Sent Events, with lines that end in LF, CRLF or CR."""

    __slots__ = ("rest",)

    def __init__(self) -> None:
        self.rest = bytearray()

    def cut(self, chunk: bytes) -> bytes:
        """The events that this chunk completes, exactly as sent."""
        rest = self.rest
        if not rest and chunk.endswith((b"\n\n", b"\n\r\n")):
            return chunk
        searched = max(0, len(rest) - 2)
        rest += chunk
        end = _after_blank_line(rest, searched, len(rest))
        if rest.find(b"\r", max(end, searched)) >= 0:
            # A return that ends the chunk may be half a CRLF. It closes an event now only if another is before it.
            tail = with_line_feeds(bytes(rest[searched:]))
            whole = len(tail) - (rest.endswith(b"\r") and not rest.endswith(b"\r\r"))
            if after := _after_blank_line(tail, 0, whole):
                end = searched + after
        if not end and len(rest) > MOST_EVENT_BYTES:
            end = len(rest)
        if not end:
            return b""
        self.rest = rest[end:]
        return bytes(memoryview(rest)[:end])


def with_line_feeds(events: bytes) -> bytes:
    """The same events, of the same length, with LF for each CR that ends a line by itself."""
    return _bare_return.sub(b"\n", events) if b"\r" in events else events


def _after_blank_line(events: bytes | bytearray, start: int, end: int) -> int:
    """The position after the last blank line in this range, or 0."""
    bare = events.rfind(b"\n\n", start, end)
    with_return = events.rfind(b"\n\r\n", max(start, bare), end)
    if with_return >= 0:
        return with_return + 3
    return bare + 2 if bare >= 0 else 0


def event_around(events: bytes, position: int, start: int = 0) -> tuple[int, int]:
    """The bounds of the event that holds this position, which is at or after the start of an event."""
    # Most events are short, and looking far back for a kind of line end that a stream never uses is slow.
    near = max(start, position - 1024)
    begin = _after_blank_line(events, near, position) or _after_blank_line(events, start, position) or start
    blank = _blank_line(events, position)
    return begin, blank.end() if blank else len(events)


def marked(events: bytes, markers: tuple[bytes, ...]) -> list[tuple[int, int]]:
    """The bounds of each event that holds one of the markers, in order."""
    found: set[tuple[int, int]] = set()
    for marker in markers:
        end = 0
        while (position := events.find(marker, end)) >= 0:
            begin, end = event_around(events, position, end)
            found.add((begin, end))
    return sorted(found)


def last_event(events: bytes) -> bytes:
    """The last event that has data, or nothing."""
    position = events.rfind(b"\ndata:") + 1
    if not position and not events.startswith(b"data:"):
        return b""
    begin, end = event_around(events, position)
    return events[begin:end]


def data_of(event: bytes, field: bytes = b"data:") -> bytes:
    return b"\n".join([line[len(field) :] for line in event.split(b"\n") if line.startswith(field)]).strip()


class ArrayFrames:
    """A JSON array of objects that arrives a little at a time."""

    __slots__ = ("_begin", "_depth", "_in_string", "_scanned", "rest")

    def __init__(self) -> None:
        self.rest = bytearray()
        self._scanned = self._begin = self._depth = 0
        self._in_string = False

    def cut(self, chunk: bytes) -> tuple[bytes, list[bytes]]:
        """The bytes up to the end of the last whole object, exactly as sent, and the objects among them."""
        rest = self.rest
        rest += chunk
        objects: list[bytes] = []
        at, end = self._scanned, 0
        while skipped := (_to_end_of_string if self._in_string else _to_next_mark)(rest, at):
            at = skipped.end()
            mark = rest[at : at + 1]
            if mark == b'"':
                self._in_string = not self._in_string
            elif mark == b"{":
                self._begin = self._begin if self._depth else at
                self._depth += 1
            elif mark == b"}":
                if self._depth == 1:
                    end = at + 1
                    objects.append(bytes(rest[self._begin : end]))
                self._depth = max(0, self._depth - 1)
            else:  # the end, or a backslash whose pair is yet to come
                break
            at += 1
        if len(rest) - end > MOST_EVENT_BYTES:
            end = at
        self._scanned, self._begin = at - end, max(0, self._begin - end)
        if not end:
            return b"", objects
        self.rest = rest[end:]
        return bytes(memoryview(rest)[:end]), objects
