"""Every module's endpoints in one table. The server and the OpenAPI description are both made from it."""

from typing import Final

from runbreaker.console.actions import Endpoint, audit, caps, keys, members, policy, prices, runs, spend, webhooks
from runbreaker.console.api import stream

PREFIX: Final = "/api/v1"

ROUTES: Final[tuple[Endpoint, ...]] = (
    *members.ENDPOINTS,
    *keys.ENDPOINTS,
    *caps.ENDPOINTS,
    *policy.ENDPOINTS,
    *prices.ENDPOINTS,
    *runs.ENDPOINTS,
    *spend.ENDPOINTS,
    *audit.ENDPOINTS,
    *stream.ENDPOINTS,
    *webhooks.ENDPOINTS,
)
