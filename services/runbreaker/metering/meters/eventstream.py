"""AWS's binary framing of a stream. Its frames go on as sent, and are metered as the events that they hold."""

import binascii
import re
import struct
from typing import Final
from zlib import crc32

import msgspec

from runbreaker.metering.apis.api import Api, StreamError
from runbreaker.metering.meters.streams import EventMeter
from runbreaker.metering.pricing.costing import Costing
from runbreaker.metering.wire.framing import MOST_READ_BYTES

# A frame is its whole length, the length of its headers and a checksum; then headers, payload and another checksum.
_PRELUDE: Final = struct.Struct(">III")
_CHECKSUM_BYTES: Final = 4
_STRING: Final = 7

_event_type: Final = re.compile(rb"\x0b:event-type\x07\x00(.)", re.DOTALL).search
_wrapped: Final = re.compile(rb'"bytes":\s*"([^"]*)"').search
# Bedrock pads each event to a random length, which would pass for output.
_unpadded: Final = re.compile(rb',\s*"p":\s*"\w*"|(?<=\{)"p":\s*"\w*",?').sub


class FrameMeter(EventMeter):
    __slots__ = ("_garbled", "_raised", "_rest")

    def __init__(self, api: Api, costing: Costing) -> None:
        super().__init__(api, costing)
        self._rest = bytearray()
        self._garbled = self._raised = False

    def feed(self, chunk: bytes) -> bytes:
        """Only whole frames go on, so that an error can follow the last of them."""
        if self._garbled:
            return b""
        rest = self._rest
        rest += chunk
        events, end = [], 0
        while len(rest) - end >= _PRELUDE.size:
            size, head_size, checksum = _PRELUDE.unpack_from(rest, end)
            payload = end + _PRELUDE.size + head_size
            fits = payload + _CHECKSUM_BYTES <= end + size and size <= MOST_READ_BYTES
            self._garbled = not fits or checksum != crc32(rest[end : end + 8])
            if self._garbled or end + size > len(rest):
                break
            head = bytes(rest[end + _PRELUDE.size : payload])
            end += size
            events.append(self._as_event(head, bytes(rest[payload : end - _CHECKSUM_BYTES])))
        whole = bytes(rest[:end])
        del rest[:end]
        if events:
            super().feed(b"".join(events))
        return whole

    def end(self) -> bytes:
        self.cut_off = self.cut_off or bool(self._rest)
        self._rest.clear()
        return super().end()

    @property
    def buffered(self) -> int:
        return len(self._rest)

    def _error_frame(self, error: StreamError) -> bytes:
        # Clients try again after a model's error, and not after one of validation.
        headers = {
            b":message-type": b"exception",
            b":exception-type": b"validationException" if error.status < 500 else b"modelStreamErrorException",
            b":content-type": b"application/json",
        }
        return b"" if self._raised else _frame(headers, msgspec.json.encode({"message": error.message}))

    def _as_event(self, head: bytes, payload: bytes) -> bytes:
        named = _event_type(head)
        if named is None:  # an exception, on which every SDK raises
            self._raised = True
            return b'event: error\ndata: {"type":"error","error":{"type":"api_error"}}\n\n'
        name = head[named.end() : named.end() + ord(named[1])]
        if name != b"chunk":
            data = b'{"%b":%b}' % (name, _unpadded(b"", payload))
        else:
            try:
                data = binascii.a2b_base64(wrapped[1]) if (wrapped := _wrapped(payload)) else b""
            except binascii.Error:
                data = b""
        return b"data: %b\n\n" % data.translate(None, b"\r\n")


def _frame(headers: dict[bytes, bytes], payload: bytes) -> bytes:
    head = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", _STRING, len(value)) + value for name, value in headers.items()
    )
    lengths = struct.pack(">II", _PRELUDE.size + len(head) + len(payload) + _CHECKSUM_BYTES, len(head))
    frame = lengths + crc32(lengths).to_bytes(_CHECKSUM_BYTES) + head + payload
    return frame + crc32(frame).to_bytes(_CHECKSUM_BYTES)
