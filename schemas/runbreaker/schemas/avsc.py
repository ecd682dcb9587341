"""Where each message's Avro schemas are, and which version each level writes.

A released file never changes. The codec goes on reading it, and fields that it lacks take the message's defaults.
"""

from pathlib import Path
from typing import Final

from msgspec import Struct

from runbreaker.schemas.answers import Answers
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.directory import DirectoryRow
from runbreaker.schemas.events import Events
from runbreaker.schemas.trips import Trip

NAMESPACE: Final = "runbreaker"
FOLDER: Final = Path(__file__).parent
# Each message's file, and the levels at which it changed. A version has the number of its level.
VERSIONS: Final[dict[type[Struct], tuple[str, tuple[int, ...]]]] = {
    Commands: ("commands", (1, 2, 3)),
    Answers: ("answers", (1, 2, 3)),
    Events: ("events", (1, 2, 3)),
    DirectoryRow: ("directory", (1, 2, 3)),
    Trip: ("trip", (1,)),  # subscribers hold this schema, so it stays as it is
}


def version_of(message: type[Struct], level: int) -> int:
    return max(version for version in VERSIONS[message][1] if version <= level)


def path_of(message: type[Struct], level: int) -> Path:
    folder = FOLDER if message is Trip else FOLDER / "formats"  # subscribers are told where the trip's file is
    return folder / f"{VERSIONS[message][0]}.v{version_of(message, level)}.avsc"
