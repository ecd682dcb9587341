"""Where calendar windows end in a time zone. Weeks begin on Monday."""

from datetime import datetime, time, timedelta
from typing import Final

from runbreaker.schemas.zones import zone

CALENDAR: Final = ("hour", "day", "week", "month")


def window_end(window: str, now: int, timezone: str) -> int:
    """The first boundary after `now`. Both are Unix milliseconds."""
    local = datetime.fromtimestamp(now // 1000, zone(timezone))
    if window == "hour":
        return (now // 1000 + 3600 - local.minute * 60 - local.second) * 1000
    today = local.date()
    if window == "day":
        day = today + timedelta(days=1)
    elif window == "week":
        day = today + timedelta(days=7 - today.weekday())
    else:
        day = (today.replace(day=1) + timedelta(days=32)).replace(day=1)
    # A midnight that clocks skip gives the moment of the jump. One that comes twice counts first, unless that is past.
    first, second = (int(datetime.combine(day, time(fold=fold), local.tzinfo).timestamp()) * 1000 for fold in (0, 1))
    return first if first > now else second
