"""The host's end of the Unix socket by which the console and operators' commands reach the embedded ledger."""

import asyncio
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from runbreaker.log.embedded.frames import read_frame, socket_link, write_frame
from runbreaker.log.interface import LogUnavailableError, OnAnswers
from runbreaker.schemas.answers import Answer, Answers
from runbreaker.schemas.codec import ANSWERS, COMMANDS, DIRECTORY
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.directory import DirectoryRow, Entry


class Gate:
    """Only the user who runs the host can connect: the socket is in a directory of theirs alone."""

    def __init__(
        self,
        data: Path,
        append: Callable[[Commands], None],
        listeners: dict[str, OnAnswers],
        directory: Callable[[], Iterable[tuple[str, Entry | None]]],
    ) -> None:
        self._link = socket_link(data)
        self._append = append
        self._listeners = listeners
        self._directory = directory
        self._writers: set[asyncio.StreamWriter] = set()

    async def open(self) -> None:
        # A link found here may have been copied with the directory, from a host that still runs. Its target stays.
        self._link.unlink(missing_ok=True)
        self._folder = tempfile.TemporaryDirectory(prefix="runbreaker-")
        path = Path(self._folder.name) / "ledger"
        self._server = await asyncio.start_unix_server(self._serve, path)
        self._link.symlink_to(path)

    async def close(self) -> None:
        self._link.unlink(missing_ok=True)
        self._server.close()
        for writer in self._writers:
            writer.close()
        self._folder.cleanup()

    def publish(self, name: str, entry: Entry | None) -> None:
        for writer in self._writers:
            _send_row(writer, name, entry)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        sender = ""
        for row in self._directory():
            _send_row(writer, *row)
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    kind, _, payload = await read_frame(reader)
                    problem = ""
                    if kind == "append":
                        record = COMMANDS.decode(payload)
                        sender = record.sender
                        self._listeners[sender] = partial(_send_answers, writer)
                        try:
                            self._append(record)
                        except LogUnavailableError as error:
                            problem = str(error)
                    write_frame(writer, "logged", problem)
                    await writer.drain()
        finally:
            self._listeners.pop(sender, None)
            self._writers.discard(writer)
            writer.close()


def _send_row(writer: asyncio.StreamWriter, name: str, entry: Entry | None) -> None:
    write_frame(writer, "row", name, DIRECTORY.encode(DirectoryRow(entry)) if entry else b"")


def _send_answers(writer: asyncio.StreamWriter, partition: int, answers: Sequence[Answer]) -> None:
    write_frame(writer, "answers", payload=ANSWERS.encode(Answers(partition, list(answers))))
