"""What counts as a loop. The ledger applies it to the steps that it has linked, and the edge to a request's own."""

from typing import Final, get_args

from runbreaker.schemas.fields import OnLoop

STRICTNESS: Final = ("", *get_args(OnLoop))  # from the mildest
REPEATS: Final = 5  # of one step, among the last WINDOW
WINDOW: Final = 8
LONGEST_PERIOD: Final = 4
ROUNDS: Final = 3  # of a cycle, which must also fill WINDOW
MOST_STEPS: Final = ROUNDS * LONGEST_PERIOD  # that the rule looks at


def period_of(steps: list[int]) -> int:
    """The period of the loop that these steps end in, or 0."""
    if steps[-WINDOW:].count(steps[-1]) >= REPEATS:
        return 1
    for period in range(2, LONGEST_PERIOD + 1):
        length = length_of(period)
        if len(steps) >= length and steps[period - length :] == steps[-length:-period]:
            return period
    return 0


def length_of(period: int) -> int:
    """How many steps make a loop of that period."""
    return REPEATS if period == 1 else max(period * ROUNDS, WINDOW)
