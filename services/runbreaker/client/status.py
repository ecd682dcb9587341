"""A run as the ledger has it."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, Self


@dataclass(frozen=True, slots=True)
class RunStatus:
    """Money is in dollars. `budget` is the effective one, which may be less than declared; `spent` counts sub-runs."""

    id: str
    state: Literal["open", "tripped", "expired", "stopped", "finished"]
    mode: Literal["line", "strict", "loose"]
    parent_id: str | None
    tags: dict[str, str]
    budget: Decimal
    spent: Decimal
    held: Decimal
    opened_at: datetime
    expires_at: datetime

    @property
    def remaining(self) -> Decimal:
        return max(self.budget - self.spent, Decimal(0))

    @classmethod
    def from_json(cls, run: dict[str, Any]) -> Self:
        return cls(
            id=run["id"],
            state=run["state"],
            mode=run["mode"],
            parent_id=run["parent_id"] or None,
            tags=run["tags"],
            budget=Decimal(run["budget_usd"]),
            spent=Decimal(run["spent_usd"]),
            held=Decimal(run["held_usd"]),
            opened_at=datetime.fromisoformat(run["opened_at"]),
            expires_at=datetime.fromisoformat(run["expires_at"]),
        )
