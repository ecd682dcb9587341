"""What travels over the embedded log's Unix socket, and where that socket is."""

from asyncio import StreamReader, StreamWriter
from pathlib import Path
from typing import Literal

from msgspec import msgpack

# To the host: `append` a record, or `sync`. It answers each with `logged`, in order, whose text is empty or says why
# not. It also sends `answers`, and each directory `row` under its name, with no payload if the row is deleted.
Kind = Literal["append", "sync", "logged", "answers", "row"]


def socket_link(data: Path) -> Path:
    """A symbolic link to the socket, which lives elsewhere because a socket's path may have only about 100 bytes."""
    return data / "ledger.socket"


def write_frame(writer: StreamWriter, kind: Kind, text: str = "", payload: bytes = b"") -> None:
    if not writer.is_closing():
        frame = msgpack.encode((kind, text, payload))
        writer.write(len(frame).to_bytes(4) + frame)


async def read_frame(reader: StreamReader) -> tuple[Kind, str, bytes]:
    size = int.from_bytes(await reader.readexactly(4))
    return msgpack.decode(await reader.readexactly(size), type=tuple[Kind, str, bytes])
