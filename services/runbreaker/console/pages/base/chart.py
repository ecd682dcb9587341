"""The geometry of the charts, in percentages of the plot. The templates draw it as SVG."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, tzinfo
from math import log
from typing import Final

from runbreaker.console.display import count, exact, local, usd
from runbreaker.schemas.money import DOLLAR

# A line this many times the spend would flatten the curve into the axis, so it is named and not drawn.
_FARTHEST_LINE: Final = 20


@dataclass(frozen=True)
class Tick:
    at: float
    label: str
    minor: bool = False  # left out at phone width


@dataclass(frozen=True)
class Column:
    x: float
    width: float
    height: float
    label: str


@dataclass(frozen=True)
class Chart:
    """`budget` is where the budget is drawn, and `closed` the point at which a run closed."""

    y_ticks: list[Tick]
    x_ticks: list[Tick]
    path: str = ""
    columns: Sequence[Column] = ()
    budget: float | None = None
    closed: tuple[float, float] | None = None


def spend_chart(
    points: Sequence[tuple[int, int]], *, budget: int, start: int, end: int, closed_at: int, zone: tzinfo
) -> Chart:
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
    return Chart(amounts, _times(start, end, zone), path, budget=y(budget) if with_line else None, closed=closed)


def day_chart(days: Sequence[tuple[date, int]]) -> Chart:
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
    return Chart(amounts, times, columns=columns)


def budget_steps(least: int, most: int) -> list[int]:
    """Round budgets, about evenly spaced by ratio, from below `least` up to at least `most`."""
    steps = [tenths * 10**power for power in range(18) for tenths in (10, 15, 20, 30, 50, 70)]
    first = max(bisect_left(steps, least) - 1, 0)
    return steps[first : max(bisect_left(steps, most), first + 1) + 1]


def budget_chart(steps: Sequence[int], costs: Sequence[int], saved: Sequence[int], budget: int | None) -> Chart:
    """Budgets run along it by their logarithm. The columns count runs by cost, and the path is what each step saves."""
    top, amounts = _scale(max(saved))

    def x(amount: int) -> float:
        return round(100 * log(max(amount, steps[0]) / steps[0]) / log(steps[-1] / steps[0]), 2)

    spread = Counter(min(max(bisect_left(steps, cost), 1), len(steps) - 1) for cost in costs)
    columns = [
        Column(
            x(steps[n - 1]),
            round((x(steps[n]) - x(steps[n - 1])) * 0.96, 2),
            max(round(80 * runs / max(spread.values()), 2), 1),
            f"{count(runs, 'run')} cost over {exact(steps[n - 1])}, up to {exact(steps[n])}",
        )
        for n, runs in sorted(spread.items())
    ]
    path = "M" + "L".join(f"{x(at):g} {100 - 100 * it / top:.2f}" for at, it in zip(steps, saved, strict=True))
    labelled = steps[:: -(-len(steps) // 7)]
    times = [Tick(x(step), exact(step), minor=bool(place % 2)) for place, step in enumerate(labelled)]
    return Chart(amounts, times, path, columns, x(budget) if budget else None)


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
