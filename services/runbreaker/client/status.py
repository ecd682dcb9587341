"""A run as the ledger has it."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, Self


@dataclass(frozen=True, slots=True)
class RunStatus:
    """Money is in dollars. `budget` is the effective one, which may be less than declared; `spent` counts sub-runs.

    So do `calls` (model calls) and `refusals` (final ones). `code` says why a run tripped, if not at its budget.
    `blocked_by` is the limit that refused or cut its latest call: "run", "paused", or a cap such as "key day".
    `output_limited` counts the replies that ended at an output limit which `strict` had lowered.
    """

    id: str
    state: Literal["open", "tripped", "expired", "stopped", "finished"]
    mode: Literal["line", "strict", "loose"]
    parent_id: str | None
    tags: dict[str, str]
    budget: Decimal
    spent: Decimal
    held: Decimal
    opened_at: datetime
    expires_at: datetime | None
    paused_at: datetime | None = None
    calls: int = 0
    refusals: int = 0
    code: str = ""
    blocked_by: str = ""
    tripped_sub_runs: int = 0
    output_limited: int = 0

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
            expires_at=_time(run["expires_at"]),
            paused_at=_time(run.get("paused_at")),
            calls=run.get("calls", 0),
            refusals=run.get("refusals", 0),
            code=run.get("code") or "",
            blocked_by=run.get("blocked_by") or "",
            tripped_sub_runs=run.get("tripped_sub_runs", 0),
            output_limited=run.get("output_limited", 0),
        )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
