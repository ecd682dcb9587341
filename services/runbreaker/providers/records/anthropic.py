"""Anthropic, and every service that copies its API."""

from typing import Final

from runbreaker.providers.messages import MESSAGES
from runbreaker.providers.provider import Endpoint, Provider, key_in

ANTHROPIC: Final = Provider(
    name="anthropic",
    title="Anthropic",
    address="https://api.anthropic.com",
    authorize=key_in("x-api-key"),
    price_list="anthropic",
    implied="/v1",
    signs=("anthropic-version",),
    endpoints=(
        Endpoint("POST", "/v1/messages", MESSAGES),
        Endpoint("POST", "/v1/messages/count_tokens"),
        Endpoint("GET", "/v1/models"),
        Endpoint("GET", "/v1/models/{name}"),
    ),
)
