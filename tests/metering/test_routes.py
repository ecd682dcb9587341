"""Which requests may reach a provider, and which provider."""

import pytest

from runbreaker.metering.providers.routes import find_route
from tests.metering.route_table import PAGE, table


@pytest.mark.parametrize(
    ("request_line", "provider", "path", "metered"),
    [
        ("POST /v1/chat/completions", "openai", "/chat/completions", True),
        ("POST /v1/responses/compact", "openai", "/responses/compact", True),
        ("POST /v1/responses/input_tokens", "openai", "/responses/input_tokens", False),
        ("GET /v1/responses/resp_1/input_items", "openai", "/responses/resp_1/input_items", False),
        ("GET /v1/models/ft:gpt-4o:acme::x1", "openai", "/models/ft:gpt-4o:acme::x1", False),
        ("POST /v1/messages", "anthropic", "/v1/messages", True),
        ("POST /v1/messages/count_tokens", "anthropic", "/v1/messages/count_tokens", False),
        ("POST /v1/models/gemini-2.5-pro:generateContent", "gemini", "/v1/models/gemini-2.5-pro:generateContent", True),
        ("POST /v1beta/models/g:countTokens", "gemini", "/v1beta/models/g:countTokens", False),
        ("GET /v1beta/models", "gemini", "/v1beta/models", False),
        ("POST /upstreams/local/v1/embeddings", "openai", "/embeddings", True),
        ("GET /upstreams/local/v1/models/qwen/qwen3", "openai", "/models/qwen/qwen3", False),
    ],
)
def test_routes(request_line, provider, path, metered):
    route = find_route(*request_line.split())
    assert (route.provider.name, route.path, route.metered) == (provider, path, metered)
    assert route.upstream == ("local" if "upstreams" in request_line else "")


@pytest.mark.parametrize(
    "request_line",
    [
        "POST /v1/audio/speech",
        "POST /v1/uploads",
        "POST /files",
        "POST /v1/images/variations",
        "GET /v1/chat/completions",
        "POST /v1/responses/resp_1",
        "DELETE /v1/models/m",
        "POST /v1beta/models/g:predict",
        "GET /v1beta/models/g:generateContent",
        "GET /v1/models/../files",
        "GET /v1/models/m?x=1",
        "GET /v1/models/%2e%2e",
        "GET /v1/responses/..",
        "POST /upstreams/a/upstreams/b/v1/responses",
    ],
)
def test_anything_else_has_no_route(request_line):
    assert find_route(*request_line.split()) is None


def test_headers_choose_the_provider_of_a_shared_route():
    signs = [[], ["key"], ["anthropic-version"], ["anthropic-version", "x-goog-api-key"]]
    assert [find_route("GET", "/v1/models", each.__contains__).provider.name for each in signs] == [
        "openai",
        "gemini",
        *["anthropic"] * 2,
    ]


def test_only_replies_that_carry_a_response_name_it():
    lines = ["GET /v1/responses/r", "POST /v1/responses/r/cancel", "DELETE /v1/responses/r"]
    assert [find_route(*line.split()).response_id for line in lines] == ["r", "r", ""]


def test_the_page_of_routes_is_current():
    assert PAGE.read_text().endswith(table()), "run `python -m tests.metering.route_table`"
