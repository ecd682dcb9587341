"""Money, time and shares as people read them. The arithmetic is on integers, as everywhere else."""

import re
from datetime import datetime, tzinfo
from typing import Final

from runbreaker.schemas.money import DOLLAR, format_usd

BIDI_CONTROL: Final = re.compile("[\u202a-\u202e\u2066-\u2069]")
_UNITS: Final = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
_LEAST_SHOWN: Final = DOLLAR // 10_000


def plain(nanos: int) -> str:
    """Exact dollars as a form takes them: `25.00`, `0.0125`."""
    whole, part = format_usd(nanos).split(".")
    return f"{whole}.{part.rstrip('0').ljust(2, '0')}"


def exact(nanos: int) -> str:
    """Exact dollars: `$1,250.00`, `$0.0125`."""
    whole, part = plain(abs(nanos)).split(".")
    return f"{'-' if nanos < 0 else ''}${int(whole):,}.{part}"


def column(nanos: int, decimals: int = 4) -> str:
    """Dollars rounded to line up in a column. What would round to nothing is exact, so as not to look free."""
    unit = DOLLAR // 10**decimals
    if 0 < abs(nanos) < unit:
        return exact(nanos)
    whole, part = divmod((abs(nanos) + unit // 2) // unit, 10**decimals)
    return f"{'-' if nanos < 0 else ''}${whole:,}.{part:0{decimals}d}"


def usd(nanos: int, against: int = 0) -> str:
    """Dollars for a sentence: to a hundredth of a cent, or to the cent from $100.

    Exact where rounding could put it on the wrong side of the limit that it stands `against`, or of nothing.
    """
    unit = DOLLAR // 100 if abs(nanos) >= 100 * DOLLAR else _LEAST_SHOWN
    return exact(nanos if min(abs(nanos), abs(nanos - against)) < unit else (nanos + unit // 2) // unit * unit)


def total(nanos: int) -> str:
    """Dollars for a headline: to the cent, once there is a dollar."""
    return column(nanos, 2) if nanos >= DOLLAR else usd(nanos)


def percent(part: int, whole: int) -> str:
    """Rounded down, so that only a line that was reached reads 100%."""
    if whole <= 0:
        return ""
    return "<1%" if 0 < part * 100 < whole else f"{part * 100 // whole:,}%"


def width(part: int, whole: int) -> str:
    """`part` as an SVG length within `whole`. A line of 0 is already reached."""
    return "100%" if part >= whole else f"{max(part, 0) * 1000 // whole / 10:g}%"


def duration(milliseconds: int, units: int = 2) -> str:
    """`45 s`, `3 min 20 s`, `2 d 4 h`."""
    seconds = max(milliseconds, 0) // 1000
    if not seconds:
        return "under 1 s"
    parts: list[tuple[int, str]] = []
    for name, size in _UNITS:
        number, seconds = divmod(seconds, size)
        if number or parts:
            parts.append((number, name))
    return " ".join(f"{number} {name}" for number, name in parts[:units] if number)


def relative(milliseconds: int, now: int) -> str:
    """`4 min ago`, `in 2 h 10 min`."""
    if abs(now - milliseconds) < 5000:
        return "just now"
    return f"{duration(now - milliseconds, 1)} ago" if milliseconds < now else f"in {duration(milliseconds - now)}"


def local(milliseconds: int, zone: tzinfo) -> datetime:
    return datetime.fromtimestamp(milliseconds // 1000, zone)


def count(number: int, noun: str) -> str:
    """`1 call`, `1,200 calls`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def escape_bidi(text: str) -> str:
    """Spells out the characters that reverse the text after them, and so can make one name read as another."""
    return BIDI_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
