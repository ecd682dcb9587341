"""The geometry of the charts, in percentages of the plot. The templates draw it as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, tzinfo
from typing import Final

from runbreaker.console.pages.display import exact, local, usd
from runbreaker.schemas.money import DOLLAR

# A line this many times the spend would flatten the curve into the axis, so it is named and not drawn.
_FARTHEST_LINE: Final = 20


@dataclass(frozen=True)
class Tick:
    at: float
    label: str
    minor: bool = False  # left out at phone width


@dataclass(frozen=True)
class SpendChart:
    path: str
    amounts: list[Tick]
    times: list[Tick]
    line: float | None
    closed: tuple[float, float] | None


@dataclass(frozen=True)
class Column:
    x: float
    width: float
    height: float
    label: str


@dataclass(frozen=True)
class DayChart:
    columns: list[Column]
    amounts: list[Tick]
    times: list[Tick]


def spend_chart(
    points: Sequence[tuple[int, int]], *, budget: int, start: int, end: int, closed_at: int, zone: tzinfo
) -> SpendChart:
    """A run's spend as steps. `points` are (time, spend so far), in order; `closed_at` is 0 for an open run."""
    end = max(end, closed_at, start + 1, *(time for time, _ in points))
    end += (end - start) // 20 if closed_at else 0  # room to see that nothing follows the mark
    most = max((spent for _, spent in points), default=0)
    with_line = not most or budget <= most * _FARTHEST_LINE
    top, amounts = _scale(max(most, budget) if with_line else most)

    def x(time: int) -> float:
        return round(100 * max(time - start, 0) / (end - start), 2)

    def y(spent: int) -> float:
        return round(100 - 100 * spent / top, 2)

    path = "M0 100" + "".join(f"H{x(time):g}V{y(spent):g}" for time, spent in points) + "H100"
    at_close = next((spent for time, spent in reversed(points) if time <= closed_at), 0)
    closed = (x(closed_at), y(at_close)) if closed_at else None
    return SpendChart(path, amounts, _times(start, end, zone), y(budget) if with_line else None, closed)


def day_chart(days: Sequence[tuple[date, int]]) -> DayChart:
    """A column for each of these consecutive days."""
    top, amounts = _scale(max(cost for _, cost in days))
    slot = 100 / len(days)
    thick = min(slot * 0.7, 8)
    columns = [
        Column(
            round((n + 0.5) * slot - thick / 2, 3), round(thick, 3), round(100 * cost / top, 2), f"{day}: {usd(cost)}"
        )
        for n, (day, cost) in enumerate(days)
        if cost > 0
    ]
    labelled = list(enumerate(days))[:: -(-len(days) // 7)]
    times = [
        Tick(round((n + 0.5) * slot, 2), f"{day:%b} {day.day}", minor=bool(place % 2))
        for place, (n, (day, _)) in enumerate(labelled)
    ]
    return DayChart(columns, amounts, times)


def _scale(most: int) -> tuple[int, list[Tick]]:
    """The top of the axis, a little above `most`, and round amounts up to it."""
    most = most if most > 0 else DOLLAR
    step = next(s for power in range(20) for s in (10**power, 2 * 10**power, 5 * 10**power) if s * 5 >= most)
    top = most + most // 8
    labels = [(amount, exact(amount)) for amount in range(0, top + 1, step)]
    if step >= DOLLAR:
        labels = [(amount, label.removesuffix(".00")) for amount, label in labels]
    return top, [Tick(round(100 - 100 * amount / top, 2), label) for amount, label in labels]


def _times(start: int, end: int, zone: tzinfo) -> list[Tick]:
    span = end - start
    pattern = "%H:%M:%S" if span < 1_200_000 else "%H:%M" if span < 86_400_000 else "%b %d %H:%M"
    quarters = range(5) if span >= 4000 else (0, 4)
    return [Tick(25 * n, local(start + span * n // 4, zone).strftime(pattern), minor=bool(n % 2)) for n in quarters]
