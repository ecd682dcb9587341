"""Every module's endpoints in one table. The server and the OpenAPI description are both made from it."""

from typing import Final

from runbreaker.console.actions import (
    Endpoint,
    audit,
    budgets,
    caps,
    corrections,
    keys,
    members,
    policy,
    prices,
    receipts,
    runs,
    spend,
    tags,
    webhooks,
    what_if,
)
from runbreaker.console.api import stream

PREFIX: Final = "/api/v1"

ROUTES: Final[tuple[Endpoint, ...]] = (
    *members.ENDPOINTS,
    *keys.ENDPOINTS,
    *caps.ENDPOINTS,
    *tags.ENDPOINTS,
    *policy.ENDPOINTS,
    *prices.ENDPOINTS,
    *receipts.ENDPOINTS,  # before the run itself, whose id may hold a slash
    *runs.ENDPOINTS,
    *budgets.ENDPOINTS,
    *corrections.ENDPOINTS,
    *what_if.ENDPOINTS,
    *spend.ENDPOINTS,
    *audit.ENDPOINTS,
    *stream.ENDPOINTS,
    *webhooks.ENDPOINTS,
)
