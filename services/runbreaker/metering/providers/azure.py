"""Azure OpenAI and Microsoft Foundry: OpenAI's routes, those that name a deployment, and Anthropic's messages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from runbreaker.metering.apis.messages import MESSAGES
from runbreaker.metering.apis.path_model import with_model_in_path
from runbreaker.metering.providers.openai import OPENAI
from runbreaker.metering.providers.provider import CREDENTIALS_SECONDS, Cloud, Endpoint, Provider, SignRequest, key_in

_BY_DEPLOYMENT: Final = ("/chat/completions", "/completions", "/embeddings", "/images/", "/audio/")


def _make_signer(region: str) -> SignRequest:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    credential = DefaultAzureCredential(connection_timeout=CREDENTIALS_SECONDS, read_timeout=CREDENTIALS_SECONDS)
    resource, project = (
        get_bearer_token_provider(credential, f"https://{host}.azure.com/.default")
        for host in ("cognitiveservices", "ai")
    )
    # A Foundry project's address takes only a token of its own scope.
    return lambda method, url, body: {"authorization": f"Bearer {project() if '/api/projects/' in url else resource()}"}


def _endpoints() -> Iterator[Endpoint]:
    for endpoint in OPENAI.endpoints:
        path = endpoint.path.removeprefix(OPENAI.prefix)
        yield replace(endpoint, path="/openai{v1}" + path)
        if endpoint.api and path.startswith(_BY_DEPLOYMENT):
            yield replace(endpoint, path="/openai/deployments/{model}" + path, api=with_model_in_path(endpoint.api))
    yield Endpoint("POST", "/anthropic/v1/messages", MESSAGES)
    yield Endpoint("POST", "/anthropic/v1/messages/count_tokens")


AZURE: Final = Provider(
    name="azure",
    title="Azure",
    address="",
    authorize=key_in("api-key"),
    price_list="azure",
    cloud=Cloud(_make_signer),
    parts={**OPENAI.parts, "v1": "(?:/v1)?"},
    caches_unasked=True,
    endpoints=tuple(_endpoints()),
)
