"""Real providers' replies reach the caller unchanged and give their recorded counts, wherever the bytes are split."""

import json
import random
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import genai_prices
import pytest

from tests.metering.metering import NOW, SSE, bill_of, call, counts, pricing, relay

RECORDINGS = Path(__file__).parents[3] / "shared/cases/provider_replies.jsonl"
if not RECORDINGS.exists():
    pytest.skip("the recorded replies are not in ../shared/cases", allow_module_level=True)

CASES = [json.loads(line) for line in RECORDINGS.read_bytes().splitlines()]
SERVED = [case for case in CASES if case["status"] == 200]
COUNTED = [case for case in SERVED if not case["expect"].get("usage_missing")]
TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
LISTS = {"openai": "openai", "anthropic": "anthropic", "gemini": "google"}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def call_of(case):
    return call(case["path"].partition("?")[0], case["request"], own={})


def billed(case):
    return bill_of(call_of(case), case["body"].encode(), case["content_type"])


def splits(body):
    chance = random.Random(len(body))
    yield [body[at : at + 1] for at in range(len(body))]
    for _ in range(20):
        cuts = sorted(chance.sample(range(len(body)), chance.choice([1, 2, 5, 40])))
        yield [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]


@each(SERVED)
def test_any_split_gives_the_same_bytes_and_bill(case):
    body, whole = case["body"].encode(), billed(case)
    for pieces in splits(body):
        meter = call_of(case).meter(case["content_type"])
        assert relay(meter, pieces) == body
        assert meter.finished
        assert meter.bill() == whole


@each(COUNTED)
def test_counts(case):
    expect, bill = case["expect"], billed(case)
    assert bill.model == expect["model"]
    assert {name: getattr(bill, name) for name in TOKENS} == {name: expect[name] for name in TOKENS}
    assert pricing(bill).get("reasoning_tokens", 0) == expect.get("reasoning_tokens", 0)
    lines = pricing(bill)["lines"]
    own, units = [line for line in lines if line["model"] == bill.model], counts(bill)
    assert {line["tier"] for line in own} == {expect.get("service_tier", "default").replace("default", "standard")}
    if case["name"] != "chat-search-model":
        assert units.get("web_search", 0) == expect.get("web_search_requests", 0)
    assert units.get("file_search", 0) == expect.get("file_search_requests", 0)
    assert units.get("code_container", 0) == expect.get("code_interpreter_calls", 0)
    assert units.get("cache_read_audio", 0) == expect.get("cache_audio_read_tokens", 0)
    assert units.get("input_audio", 0) + units.get("cache_read_audio", 0) == expect.get("input_audio_tokens", 0)
    others = [
        (line["model"], line["units"]["input"][0], line["units"]["output"][0]) for line in lines if line not in own
    ]
    assert others == [
        (one["model"], one["input_tokens"], one["output_tokens"]) for one in expect.get("other_models", [])
    ]


def library_price(case, expect):
    names = (*TOKENS, "input_audio_tokens", "cache_audio_read_tokens")
    usage = genai_prices.Usage(
        **{name: expect[name] for name in names if name in expect},
        web_searches=expect.get("web_search_requests", 0),
        storage_searches=expect.get("file_search_requests", 0),
    )
    return genai_prices.calc_price(
        usage,
        expect["model"],
        provider_id=LISTS[case["api"].partition("-")[0]],
        price_context={"service_tier": expect.get("service_tier", "default")},
        genai_request_timestamp=datetime.fromtimestamp(NOW, UTC),
    ).total_price


@each(COUNTED)
def test_cost_is_the_librarys_own_for_the_recorded_counts(case):
    expect, bill = case["expect"], billed(case)
    listed = sum(library_price(case, one) for one in [expect, *expect.get("other_models", [])]) * 10**9
    no_rate = {"chat-search-model": ["web_search"], "responses-code-interpreter": ["code_container"]}.get(case["name"])
    assert pricing(bill).get("no_rate") == no_rate
    assert bill.estimated == bool(no_rate)
    assert bill.cost > listed if no_rate else 0 <= bill.cost - listed < 1
    units = [unit for line in pricing(bill)["lines"] for unit in line["units"].values()]
    assert 0 <= bill.cost - sum(count * Decimal(rate) * 1000 for count, rate in units) < 1


@each(COUNTED)
def test_the_hold_covers_the_cost_and_so_does_any_ceiling(case):
    quote, cost = call_of(case).quote, billed(case).cost
    assert quote.worst >= quote.estimate >= cost
    assert quote.unbounded or quote.ceiling + quote.output_limit * quote.output_rate // 10**6 >= cost


@each([case for case in COUNTED if SSE in case["content_type"]])
def test_a_stream_that_loses_its_end_is_unfinished_and_charged_no_less(case):
    body = case["body"].encode()
    cut = max(body.rfind(marker) for marker in (b'"prompt_tokens"', b'"output_tokens"', b'"finishReason"'))
    meter = call_of(case).meter(SSE)
    sent = relay(meter, [body[:cut]])
    assert body.startswith(sent)
    assert not meter.finished
    assert meter.bill().estimated
    assert meter.bill().cost >= billed(case).cost


@each([case for case in CASES if case not in COUNTED])
def test_errors_are_free_and_missing_usage_is_not(case):
    if case["expect"].get("error"):
        assert call_of(case).unbilled("provider_error").cost == 0
        return
    meter = call_of(case).meter(case["content_type"])
    relay(meter, [case["body"].encode()])
    assert meter.bill().estimated
    assert meter.bill().cost > 0
    assert bool(meter.pending_id) == ("background" in case["name"])
