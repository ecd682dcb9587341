"""Each process marks its records and its group membership with the highest level that it knows, for `migrate`."""

import socket
from collections.abc import Sequence
from typing import Final

from runbreaker.schemas.levels import LEVEL

_HEADER: Final = "runbreaker"
HEADERS: Final = [(_HEADER, f"{LEVEL} {socket.gethostname()}".encode(errors="replace"))]  # on each record of commands
MEMBER_ID: Final = f"runbreaker-{LEVEL}"  # the client id of each member of a consumer group


def writer_of(headers: Sequence[tuple[str, bytes | None]]) -> tuple[int, str]:
    """The level and the host of a record's writer. One that does not say is at level 1."""
    level, _, host = (dict(headers).get(_HEADER) or b"").decode(errors="replace").partition(" ")
    return _level(level), host


def level_of_member(client_id: str) -> int:
    return _level(client_id.removeprefix("runbreaker-"))


def _level(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 10 else 1
