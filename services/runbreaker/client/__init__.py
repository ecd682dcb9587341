"""A client for agent code. It needs the standard library only.

with Run("nightly-7", budget="0.50") as run:
    openai.chat.completions.create(..., extra_headers=run.headers)
    with run.hold("0.04", "image"):
        draw()
"""

from runbreaker.client.async_run import AsyncHold, AsyncRun
from runbreaker.client.errors import (
    BudgetExceeded,
    BudgetUnverifiable,
    InvalidRequest,
    Refusal,
    RunbreakerError,
    RunClosed,
    RunExpired,
    RunStopped,
    guard,
    refusal_of,
)
from runbreaker.client.run import Hold, Run
from runbreaker.client.status import RunStatus

__all__ = [
    "AsyncHold",
    "AsyncRun",
    "BudgetExceeded",
    "BudgetUnverifiable",
    "Hold",
    "InvalidRequest",
    "Refusal",
    "Run",
    "RunClosed",
    "RunExpired",
    "RunStatus",
    "RunStopped",
    "RunbreakerError",
    "guard",
    "refusal_of",
]
