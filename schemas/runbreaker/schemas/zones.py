"""Time zones from the pinned tzdata package. The host's may differ between workers, which would fork the ledger."""

from functools import cache
from importlib.resources import files
from io import BytesIO
from zoneinfo import ZoneInfo


@cache
def zone_files() -> dict[str, bytes]:
    """All of them at once, about 350 KB, so that a process which has begun to serve never needs to open one."""
    folder = files("tzdata.zoneinfo")
    names = files("tzdata").joinpath("zones").read_text(encoding="ascii").split()
    return {name: folder.joinpath(name).read_bytes() for name in names}


@cache
def zone_names() -> frozenset[str]:
    return frozenset(zone_files())


@cache
def zone(name: str) -> ZoneInfo:
    """The zone of a name in `zone_names()`."""
    return ZoneInfo.from_file(BytesIO(zone_files()[name]), key=name)
