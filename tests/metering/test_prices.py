"""Which price a name leads to."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from genai_prices.data_snapshot import get_snapshot, set_custom_snapshot

from runbreaker.metering.pricing.prices import MOST_NAMES, PriceBook
from runbreaker.metering.pricing.settings import PricedUpstream, PriceSettings
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.providers.routes import PROVIDERS
from runbreaker.schemas.directory import Price
from runbreaker.schemas.errors import SetupError
from tests.metering.metering import BOOK, NOW, bill_of, call, pricing, usd


def found(provider, model, book=BOOK, now=NOW):
    return book.find(Route(PROVIDERS[provider], ""), model, {}, now)


def priced_as(asked, served=None, path="chat", **options):
    reply = {"model": served or asked, "usage": {"prompt_tokens": 1000, "completion_tokens": 0}}
    bill = bill_of(call(path, {"model": asked}, **options), reply)
    [line] = pricing(bill)["lines"]
    return line["price"], line["source"].partition(" ")[0], bill.estimated


@pytest.mark.parametrize(
    ("provider", "model", "entry"),
    [
        ("openai", "GPT-5", "gpt-5"),
        ("openai", "gpt-5-codex", "gpt-5"),
        ("openai", "gpt-5-nano-2025-08-07", "gpt-5-nano"),
        ("openai", "gpt-5.2-20251211", "gpt-5.2"),
        ("openai", "ft:gpt-4o-mini-2024-07-18:acme:pro:x1", "ft:gpt-4o-mini"),
        ("anthropic", "claude-haiku-4-5-20251001", "claude-haiku-4-5"),
        ("anthropic", "claude-sonnet-4-20250514", "claude-sonnet-4-0"),
        ("anthropic", "claude-3-5-sonnet-latest", "claude-3-5-sonnet"),
        ("gemini", "models/gemini-2.5-pro-preview-06-05", "gemini-2.5-pro"),
        ("gemini", "gemini-2.0-flash-001", "gemini-2.0-flash"),
        ("gemini", "gemini-3.1-pro-preview-customtools", "gemini-3.1-pro-preview"),
        ("gemini", "gemma-3-27b-it", "gemma-3"),
    ],
)
def test_real_names_resolve(provider, model, entry):
    tariff = found(provider, model)
    assert (tariff.name.partition("/")[2], tariff.doubt) == (entry, "")


@pytest.mark.parametrize(
    ("provider", "model"),
    [("openai", name) for name in ("", "gpt-5-nano-pro", "my-moderation-gpt", "tts-1", "claude-opus-5")]
    + [("anthropic", "claude-haiku-4-5-ultra"), ("anthropic", "claude-opus-4-10"), ("gemini", "gemini-2.5-pro-xyz")],
)
def test_loose_matches_have_no_price(provider, model):
    assert found(provider, model) is None


@pytest.mark.parametrize(
    ("provider", "listed"), [("openai", "openai"), ("anthropic", "anthropic"), ("gemini", "google")]
)
def test_every_listed_model_is_found_and_none_with_a_made_up_suffix(provider, listed):
    [entries] = [one.models for one in get_snapshot().providers if one.id == listed]
    when = datetime.fromtimestamp(NOW, UTC)
    names = [one.id for one in entries if one.is_match(one.id) and one.get_prices(when).input_mtok]
    assert len(names) > 20
    assert [name for name in names if not found(provider, name)] == []
    assert [name for name in names if "ft" not in name and found(provider, f"{name}-ultra")] == []


def test_prices_follow_the_date():
    midnight = datetime(2027, 1, 1, tzinfo=UTC).timestamp()
    rates = [found("gemini", "gemini-2.5-pro", now=now).card()["input"].dollars for now in (midnight - 1, midnight)]
    assert rates == ["0.75", "1.5"]


def test_names_are_not_kept_without_end():
    book = PriceBook()
    for number in range(MOST_NAMES + 100):
        assert found("anthropic", f"claude-haiku-4-5-{number:04}", book)
    assert book._listed.cache_info().currsize == MOST_NAMES
    assert not any("claude-haiku-4-5-0" in key[2] for key in get_snapshot()._lookup_cache)


def test_the_replys_model_decides_unless_only_the_requests_is_known_or_set():
    own = {"gpt-4o": Price(1, 1), "gpt-4o-2024-05-13": Price(2, 2), "alias": Price(3, 3)}
    assert priced_as("gpt-4o", "gpt-4o-2024-05-13") == ("openai/gpt-4o-2024-05-13", "genai-prices", False)
    assert priced_as("gpt-4o", "gpt-4o-2031-01-01") == ("openai/gpt-4o", "genai-prices", False)
    assert priced_as("gpt-4o", "something-else") == ("openai/gpt-4o", "genai-prices", False)
    assert priced_as("gpt-4o-2031-01-01") == ("openai/gpt-4o", "genai-prices", True)
    assert priced_as("m", "m-2026-04-23") == ("m", "organization", False)
    assert priced_as("gpt-4o", "gpt-4o-2024-08-06", own=own) == ("gpt-4o", "organization", False)
    assert priced_as("gpt-4o", "gpt-4o-2024-05-13", own=own) == ("gpt-4o-2024-05-13", "organization", False)
    assert priced_as("alias", "gpt-5", own=own) == ("alias", "organization", False)


def test_the_fallback_price_serves_last_and_marks_an_estimate():
    fallback = Price(usd("10"), usd("50"))
    assert priced_as("unlisted", fallback_price=fallback) == ("fallback_price", "policy", True)
    assert priced_as("unlisted", "gpt-5", fallback_price=fallback) == ("openai/gpt-5", "genai-prices", False)


def test_an_unpriced_call_is_never_recorded_as_exactly_free():
    bill = bill_of(call("chat", {"model": "unlisted"}), {"usage": {"prompt_tokens": 7, "completion_tokens": 3}})
    assert (bill.cost, bill.estimated, bill.input_tokens) == (0, True, 7)
    assert pricing(bill)["estimated_because"] == ["model_not_priced"]


def test_an_own_price_keeps_the_listed_fees():
    own = {"gpt-5": Price(1, 1)}
    assert BOOK.find(Route(PROVIDERS["openai"], ""), "gpt-5", own, NOW).card()["web_search"].dollars == "10000"


def test_named_upstreams():
    price = {"input_per_mtok": 0.5, "output_per_mtok": "1"}
    upstreams = {
        "local": PricedUpstream(base_url="http://127.0.0.1:1/v1", prices={"m": price, "*": price}),
        "bare": PricedUpstream(base_url="http://127.0.0.1:1/v1"),
        "azure": PricedUpstream(base_url="http://127.0.0.1:1/v1", price_list="azure"),
        "router": PricedUpstream(base_url="https://openrouter.ai/api/v1"),
    }
    book = PriceBook(upstreams=upstreams, clock=lambda: NOW)

    def on(upstream, model, **options):
        return priced_as(model, path=f"/upstreams/{upstream}/v1/chat/completions", book=book, **options)[:2]

    assert on("local", "m") == ("m", "upstream")
    assert on("local", "m", own={"local/m": Price(1, 1)}) == ("local/m", "organization")
    assert on("local", "gpt-5") == ("*", "upstream")
    assert on("bare", "m") == ("m", "organization")
    assert on("azure", "gpt-5") == ("azure/gpt-5", "genai-prices")
    assert on("router", "anthropic/claude-opus-4.7") == ("openrouter/anthropic/claude-opus-4.7", "genai-prices")
    assert not call("/upstreams/bare/v1/chat/completions", {"model": "gpt-5"}, book=book).priced
    assert not call("/upstreams/router/v1/chat/completions", {"model": "openrouter/auto"}, book=book).priced


def test_an_unknown_price_list_stops_the_start():
    with pytest.raises(SetupError, match=r"upstream x is 'azur'.* azure"):
        PriceBook(upstreams={"x": PricedUpstream(base_url="http://127.0.0.1:1", price_list="azur")})


def test_updates_are_fetched_only_when_asked_for():
    model = {"id": "gpt-new", "match": {"equals": "gpt-new"}, "prices": {"input_mtok": 7, "output_mtok": 9}}
    fetches = []

    class Updates(BaseHTTPRequestHandler):
        def do_GET(self):
            fetches.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps([{"id": "openai", "name": "O", "api_pattern": "x", "models": [model]}]).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Updates) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/prices"
        try:
            for updates in (False, True):
                book = PriceBook(PriceSettings(price_updates=updates, price_updates_url=url))
                assert found("openai", "gpt-new", book) is None
                book.start(wait=True)
                book.stop()
                assert fetches == ["/prices"] * updates
            tariff = found("openai", "gpt-new", book, NOW + 60)
            assert tariff.card()["input"].nanos == usd("7")
            assert tariff.source.startswith("genai-prices as of 20")
        finally:
            set_custom_snapshot(None)
            server.shutdown()
