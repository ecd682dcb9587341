"""Money is an integer of nano-dollars. These functions are its only way in from text and out to text."""

import re
from functools import lru_cache
from typing import Final

DOLLAR: Final = 10**9
MAX_AMOUNT: Final = 10**6 * DOLLAR  # one call, hold or charge
MAX_LIMIT: Final = 10**9 * DOLLAR  # a budget or a cap

_DECIMAL: Final = re.compile(r"([0-9]+)(?:\.([0-9]+))?")


class TooMuchError(ValueError):
    """The text is a well-formed amount, but above the most that is allowed."""


def parse_usd(text: str, *, decimals: int = 6, most: int = MAX_LIMIT) -> int:
    """Nano-dollars from text such as `0.50`. The error's message completes a sentence that names the field."""
    match = _DECIMAL.fullmatch(text)
    if match is None or len(match[2] or "") > decimals:
        raise ValueError(f"must be dollars written as digits with at most {decimals} decimals, such as 0.50")
    whole = match[1].lstrip("0")[:20]  # anything longer is too much already, and int() is slow on long text
    nanos = int(whole + (match[2] or "").ljust(9, "0"))
    if nanos > most:
        raise TooMuchError(f"must be at most {most // DOLLAR:,} dollars")
    return nanos


@lru_cache(256)  # a run's budget and its holds recur
def format_usd(nanos: int) -> str:
    """Exact dollars with six decimals, or up to nine where they are needed."""
    whole, part = divmod(abs(nanos), DOLLAR)
    sign = "-" if nanos < 0 else ""
    return f"{sign}{whole}." + f"{part:09d}".rstrip("0").ljust(6, "0")


def price_of(count: int, rate: int) -> int:
    """What `count` units cost at `rate` nano-dollars a million, rounded up."""
    return -(-count * rate // 1_000_000)
