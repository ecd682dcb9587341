"""Seeded mutations of requests and replies: nothing raises but InvalidBodyError, and all stays within bounds."""

import copy
import json
import random

import pytest

from runbreaker.metering.request import InvalidBodyError
from runbreaker.schemas.commands import Bill
from runbreaker.schemas.directory import Price
from runbreaker.schemas.money import MAX_LIMIT
from tests.metering.metering import OWN, SSE, admit, as_bytes, call, relay, sse, within_bounds
from tests.support.standins import provider_replies as replies
from tests.support.standins.provider import PATHS, call_c

ROUNDS = 1000
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    1000,
    10**10,
    10**40,
    1.5,
    1e308,
    "",
    "\0\n",
    "é" * 300,
    "flex",
    "image",
    [],
    {},
    [{}],
    [[]],
]
ODD_BYTES = [b"", b"\n", b"\n\n", b"\r\n", b'"', b"\\", b"{", b"}", b"]", b"\xff", b"\\ud800", b"data:", b"[DONE]"]
PART = {
    "type": "image",
    "source": {"type": "base64", "data": "AAAA"},
    "image_url": {"url": "data:,"},
    "cache_control": {"ttl": "1h"},
}
EVERY_FIELD = {
    "model": "m",
    "n": 2,
    "stream": True,
    "stream_options": {"include_usage": False},
    "service_tier": "priority",
    "max_tokens": 9000,
    "max_output_tokens": 9000,
    "thinking": {"budget_tokens": 8000},
    "generation_config": {"max_output_tokens": 9000, "candidateCount": 2},
    "tools": [{"type": "function"}],
    "messages": [{"role": "user", "content": [PART]}],
    "input": [{"role": "user", "content": [dict(PART)]}],
    "contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]}],
}


def with_odd_values(document, chance):
    document = json.loads(json.dumps(document))
    for _ in range(chance.randrange(3)):
        holders = [document]
        for holder in holders:
            values = holder.values() if isinstance(holder, dict) else holder
            holders += [value for value in values if value and isinstance(value, dict | list)]
        holder = chance.choice(holders)
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return document


def with_odd_bytes(data, chance):
    while chance.random() < 0.3:
        at = chance.randrange(len(data) + 1)
        data = data[:at] + chance.choice(ODD_BYTES) + data[at + chance.choice([0, 1, 30]) :]
    return data


@pytest.mark.parametrize("api", PATHS)
def test_requests(api):
    chance, read = random.Random(api), 0
    for _ in range(ROUNDS):
        body = with_odd_bytes(as_bytes(with_odd_values(EVERY_FIELD, chance)), chance)
        own = chance.choice([OWN, {"m": Price(MAX_LIMIT, MAX_LIMIT)}, {"m": Price(0, 1)}])
        try:
            made = call(api, body, own=own)
            limit = chance.choice([None, made.quote.least_output])
            sent = admit(made, limit)
        except InvalidBodyError:
            continue
        read += 1
        within_bounds(made.lost("lost"), Bill)
        again = call(api, sent, own=own)
        assert again.model == made.model
        if made.limit_changed:
            assert again.quote.output_limit == limit or again.quote.unbounded
    assert read > ROUNDS / 3


@pytest.mark.parametrize(
    ("api", "form"),
    [(api, "plain") for api in replies.PLAIN] + [(api, "events") for api in replies.STREAMS] + [("gemini", "array")],
)
def test_replies(api, form):
    chance, exact = random.Random(api + form), 0
    request = call_c(api, stream=True, stream_options={"include_usage": True})
    turn = replies.Turn("1", "m", 1000, 20, cached_tokens=100, tool=("t", {}))
    for _ in range(ROUNDS // 2):
        if form == "plain":
            body = as_bytes(with_odd_values(replies.PLAIN[api](turn, request), chance))
        else:
            events = with_odd_values([data for _, data, _ in replies.STREAMS[api](turn, request)], chance)
            body = as_bytes(events) if form == "array" else sse(*events).replace(b'"[DONE]"', b"[DONE]")
        body = with_odd_bytes(body, chance)
        cuts = sorted(chance.randrange(len(body) + 1) for _ in range(5))
        results = []
        for pieces in ([body], [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]):
            made = call("gemini-stream" if api == "gemini" and form != "plain" else api, request)
            meter = made.meter(SSE if form == "events" else "application/json")
            sent = relay(meter, pieces)
            assert sent == body if meter.finished else body.startswith(sent)
            meter.error_frame("It broke.")
            bill = within_bounds(meter.bill(), Bill)
            assert bill.cost > 0
            results.append((sent, meter.finished, bill.estimated or bill))
        assert results[0] == results[1]
        exact += not bill.estimated
    assert exact > ROUNDS / 10
