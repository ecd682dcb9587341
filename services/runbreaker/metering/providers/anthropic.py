"""Anthropic, and every service that copies its API."""

from typing import Final

from runbreaker.metering.apis.messages import MESSAGES
from runbreaker.metering.providers.provider import FILES, Endpoint, Provider, batches_at, key_in

ANTHROPIC: Final = Provider(
    name="anthropic",
    title="Anthropic",
    address="https://api.anthropic.com",
    authorize=key_in("x-api-key"),
    price_list="anthropic",
    own_headers={"anthropic-version": "2023-06-01"},
    cursor="after_id",
    implied="/v1",
    sdk_marks=("anthropic-version",),
    endpoints=(
        Endpoint("POST", "/v1/messages", MESSAGES),
        Endpoint("POST", "/v1/messages/count_tokens"),
        *batches_at("/v1/messages/batches"),
        Endpoint("GET", "/v1/messages/batches/{id}/results", role="download"),
        Endpoint("DELETE", "/v1/messages/batches/{id}", role="delete"),
        *FILES,
        Endpoint("GET", "/v1/models"),
        Endpoint("GET", "/v1/models/{name}"),
    ),
)
