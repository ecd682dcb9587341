"""Time zones from the pinned tzdata package. The host's may differ between workers, which would fork the ledger."""

from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo


@cache
def zone_names() -> frozenset[str]:
    return frozenset(files("tzdata").joinpath("zones").read_text(encoding="ascii").split())


@cache
def zone(name: str) -> ZoneInfo:
    """The zone of a name in `zone_names()`."""
    with files("tzdata.zoneinfo").joinpath(name).open("rb") as file:
        return ZoneInfo.from_file(file, key=name)


def load_zones() -> None:
    """For a process that runs the ledger, which must not fail in mid-command for want of an open file."""
    for name in zone_names():
        zone(name)
