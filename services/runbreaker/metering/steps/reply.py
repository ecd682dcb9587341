"""Reads a reply that the provider keeps: its id, and the half step that it begins, which no later request will show."""

from collections.abc import Callable
from contextlib import suppress
from typing import Final

import msgspec
from msgspec import Raw, Struct

from runbreaker.metering.apis.prompt import Part
from runbreaker.metering.steps.conversation import Message, ToolCall, text_of
from runbreaker.metering.steps.last_step import MOST_MESSAGES
from runbreaker.metering.steps.parts import read_part
from runbreaker.metering.wire.body import UNREADABLE

_MOST_BYTES: Final = 64 * 1024 * 1024


class _Reply(Struct, gc=False):
    """A response of OpenAI's or a message of Anthropic's."""

    id: str = ""
    store: bool | None = None
    output: list[Raw] | None = None
    content: list[Raw] | None = None


class _Delta(Struct, gc=False):
    text: Raw = Raw()
    partial_json: Raw = Raw()


class _Event(Struct, gc=False):
    response: _Reply | None = None
    message: _Reply | None = None
    content_block: Part | None = None
    delta: _Delta | None = None


_decode_reply: Final = msgspec.json.Decoder(_Reply).decode
_decode_event: Final = msgspec.json.Decoder(_Event).decode
_decode_part: Final = msgspec.json.Decoder(Part).decode


class KeptReply:
    """Is fed a reply's bytes, streamed or not. No bytes make it raise. `on_id` is told a stream's id as it comes.

    A stream of OpenAI's ends with the whole response. One of Anthropic's must be put together from its `deltas`.
    """

    __slots__ = ("_blocks", "_deltas", "_on_id", "_reply", "_rest", "_size", "_streamed")

    def __init__(self, on_id: Callable[[str], None], *, deltas: bool) -> None:
        self._on_id = on_id
        self._deltas = deltas
        self._reply = _Reply()
        self._blocks: list[tuple[Part, bytearray]] = []
        self._rest = bytearray()
        self._size = 0
        self._streamed: bool | None = None

    def feed(self, chunk: bytes) -> None:
        if self._reply.store is False or len(self._rest) + self._size > _MOST_BYTES:
            return
        if self._streamed is None and (start := chunk.lstrip()):
            self._streamed = not start.startswith(b"{")
        self._rest += chunk
        if self._streamed and (b"\n" in chunk or b"\r" in chunk):
            whole = max(self._rest.rfind(b"\n"), self._rest.rfind(b"\r")) + 1
            if self._deltas or b'"response":' in self._rest:
                for line in self._rest[:whole].splitlines():
                    self._take(line)
            del self._rest[:whole]

    def end(self) -> tuple[str, Message]:
        """The id, empty if nothing is kept, and what the agent did."""
        if self._streamed:
            self._take(self._rest)
        else:
            with suppress(*UNREADABLE):
                self._reply = _decode_reply(self._rest)
        self._rest = bytearray()
        reply, deed = self._reply, Message(True)
        if reply.store is False:
            return "", deed
        try:
            parts = [_decode_part(item) for item in (reply.output or reply.content or ())[:MOST_MESSAGES]]
        except UNREADABLE:
            return reply.id, Message(True, unread=True)
        for message in map(read_part, parts if reply.output else [Part(role="assistant", content=parts)]):
            deed.calls += message.calls
            deed.text += message.text
        for block, pieces in self._blocks:
            if block.type == "tool_use":
                deed.calls.append(ToolCall(text_of(block.id), text_of(block.name), bytes(pieces or block.input)))
            elif block.type == "text":
                deed.text.append(text_of(block.text) + pieces)
        return reply.id, deed

    def _take(self, line: bytearray) -> None:
        if not line.startswith(b"data:") or not (self._deltas or b'"response":' in line):
            return
        try:
            event = _decode_event(line[5:])
        except UNREADABLE:
            return
        if reply := event.response or event.message:
            if reply.id and not self._reply.id and reply.store is not False:
                self._on_id(reply.id)
            self._reply = reply
        elif event.content_block and len(self._blocks) < MOST_MESSAGES:
            self._blocks.append((event.content_block, bytearray()))
            self._size += len(line)
        elif event.delta and self._blocks:
            piece = text_of(event.delta.text or event.delta.partial_json)
            self._blocks[-1][1].extend(piece)
            self._size += len(piece)
