"""A provider's bill beside the receipts, by day and model, with the cause of each difference. Money is nano-dollars."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Final, Literal

from runbreaker.cli.remote.bills.reports import Cost, Usage
from runbreaker.metering.pricing.prices import undated

Finding = Literal["", "bypassed", "price_differs", "estimated", "not_billed", "differs"]

_ROUNDING: Final = Decimal(1000)  # a millionth of a dollar


@dataclass
class Row:
    """`billed_tokens` is None where the usage report does not tell."""

    day: date
    name: str
    is_model: bool = True
    billed: int = 0
    recorded: int = 0
    estimated: int = 0
    billed_tokens: int | None = None
    recorded_tokens: int = 0

    @property
    def difference(self) -> int:
        return self.billed - self.recorded

    def finding(self, tolerance: Decimal) -> Finding:
        if abs(self.difference) <= max(tolerance * self.billed, _ROUNDING):
            return ""
        if not self.billed:
            return "not_billed"
        if not self.recorded and not self.recorded_tokens:
            return "bypassed"
        if abs(self.difference) <= self.estimated:
            return "estimated"
        if self.billed_tokens is None:
            return "differs"
        # Tokens account for a difference if they differ by at least half as large a share.
        tokens = Decimal(self.billed_tokens - self.recorded_tokens) / max(self.billed_tokens, 1)
        if tokens / (Decimal(self.difference) / self.billed) < Decimal("0.5"):
            return "price_differs"
        return "bypassed" if tokens > 0 else "not_billed"


def compare(
    costs: Iterable[tuple[date, Cost]], usage: Iterable[tuple[date, Usage]], receipts: Iterable[Row]
) -> list[Row]:
    days: defaultdict[date, dict[str, Row]] = defaultdict(dict)

    def row_of(day: date, name: str, is_model: bool = True) -> Row:
        name = undated(name)  # a bill names the snapshot, and a call perhaps its alias
        return days[day].setdefault(name, Row(day, name, is_model))

    for day, cost in costs:
        row_of(day, cost.name, cost.is_model).billed += cost.cost
    for recorded in receipts:
        row = row_of(recorded.day, recorded.name)
        row.recorded += recorded.recorded
        row.estimated += recorded.estimated
        row.recorded_tokens += recorded.recorded_tokens
    for day, used in usage:
        row = row_of(day, used.model)
        row.billed_tokens = (row.billed_tokens or 0) + used.tokens
    for rows in days.values():
        _move_tool_costs(list(rows.values()))
    return [row for day in sorted(days) for _, row in sorted(days[day].items()) if row.billed or row.recorded]


def _move_tool_costs(rows: list[Row]) -> None:
    """A receipt has its call's web searches within the model's cost, while a bill lists them apart."""
    for tool in (row for row in rows if not row.is_model):
        for model in (row for row in rows if row.is_model and row.billed):
            moved = max(min(tool.difference, -model.difference), 0)
            tool.recorded += moved
            model.recorded -= moved
