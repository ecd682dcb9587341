"""Every ordinary way in which a compatible service frames a stream, ends it and places its usage."""

import json

import pytest

from tests.metering.metering import SSE, call, on_upstream, relay, sse, usd
from tests.support.standins.provider import call_c

USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
EARLY = {"prompt_tokens": 1000, "completion_tokens": 1}
TIMINGS = {"cache_n": 0, "prompt_n": 1000, "predicted_n": 100, "predicted_ms": 7.5}
DONE = b"[DONE]"


def word(finish=None, index=0, **fields):
    return {"choices": [{"index": index, "delta": {"content": "word "}, "finish_reason": finish}]} | fields


def stop(**fields):
    return {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]} | fields


def alone(usage=USAGE, **fields):
    return {"choices": [], "usage": usage} | fields


def meter_of(asks=True, **fields):
    return on_upstream(call_c(stream=True, stream_options={"include_usage": asks}, **fields)).meter(SSE)


WHOLE = {
    "OpenAI": [word(), stop(), alone(), DONE],
    "no [DONE]": [word(), stop(), alone()],
    "no finish_reason": [word(), alone(), DONE],
    "neither": [word(), alone()],
    "Perplexity": [word(usage=EARLY), word("stop", usage=USAGE)],
    "a running total, then the finish": [word(usage=USAGE), stop()],
    "Groq": [word(), stop(x_groq={"id": "req_1", "usage": USAGE}), DONE],
    "Moonshot": [word(), {"choices": [{"index": 0, "finish_reason": "stop", "usage": USAGE}]}, DONE],
    "OpenRouter": [word(), stop(), {"choices": [{"delta": {"content": ""}}], "usage": USAGE}, DONE],
    "llama.cpp, unasked": [word(), stop(timings=TIMINGS), DONE],
    "other names": [word(), stop(usage={"input_tokens": 1000, "output_tokens": 100}), DONE],
    "early and late": [alone(EARLY), word(""), stop(), alone(), DONE],
    "zeros after it": [word(), stop(usage=USAGE), alone(dict.fromkeys(USAGE, 0)), DONE],
    "no choices at all": [word(), stop(), {"usage": USAGE}, DONE],
}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_stream_is_unchanged_and_exact(name, newline):
    body = sse(*WHOLE[name]).replace(b"\n", newline)
    for sent in body, body.rstrip(), b"\xef\xbb\xbf" + body, body.replace(b"data: ", b"data:"):
        for pieces in [sent], [sent[at : at + 1] for at in range(len(sent))]:
            meter = meter_of()
            assert relay(meter, pieces) == sent
            assert (meter.finished, meter.bill().cost, meter.bill().estimated) == (True, usd("0.0012"), False)


COUNTS = {"input_tokens": 1000, "output_tokens": 500}


@pytest.mark.parametrize(
    ("api", "events"),
    [
        ("messages", [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": COUNTS}]),
        ("responses", [{"type": "response.done", "response": {"status": "completed", "usage": COUNTS}}, DONE]),
    ],
)
def test_other_apis_streams_may_end_another_way_too(api, events):
    meter = call(api, call_c(api, stream=True)).meter(SSE)
    assert relay(meter, [sse(*events)]) == sse(*events)
    assert (meter.finished, meter.bill().cost, meter.bill().estimated) == (True, usd("0.0105"), False)


def test_an_event_that_ends_in_bare_returns_is_passed_on_at_once():
    event = sse(word()).replace(b"\n", b"\r")
    assert meter_of().feed(event) == event


@pytest.mark.parametrize(
    ("events", "finished"),
    [
        ([alone(EARLY), *[word()] * 300], False),
        ([alone(EARLY), *[word()] * 300, stop(), DONE], True),
        ([word(), alone(EARLY), *[word()] * 300], False),
        ([*[word(usage=EARLY)] * 300], False),
        ([*[word()] * 300, stop()], True),
        ([*[word()] * 300, word("error")], False),
    ],
)
def test_usage_that_is_early_or_missing_gives_an_estimate(events, finished):
    for pieces in [sse(*events)], [sse(event) for event in events]:
        meter = meter_of()
        relay(meter, pieces)
        assert (meter.finished, meter.bill().estimated) == (finished, True)
        assert meter.bill().output_tokens >= 300


def test_a_stream_with_no_usage_is_whole_only_if_every_choice_ended_and_its_connection_held():
    meter = meter_of(n=2)
    relay(meter, [sse(word("stop"), word(index=1))])
    assert not meter.finished
    meter = meter_of()
    meter.cut_off = True
    relay(meter, [sse(word(), stop())])
    assert not meter.finished


def test_what_rides_on_a_hidden_usage_chunk_arrives():
    sent = relay(meter_of(asks=False), [sse(word(), stop(), alone(id="1", timings=TIMINGS), DONE)])
    rider = json.loads(sent.split(b"\n\n")[2].removeprefix(b"data: "))
    assert rider == {"id": "1", "timings": TIMINGS, "choices": [{"index": 0, "delta": {}, "finish_reason": None}]}


@pytest.mark.parametrize("content_type", ["", "text/plain", "application/octet-stream", "application/json"])
def test_a_stream_is_known_by_its_first_bytes(content_type):
    made = on_upstream(call_c(stream=True))
    assert made.is_unlabelled(content_type)
    assert [made.meter(content_type, first).streamed for first in (b"d", b"\nevent:", b": hi", b'{"e')] == [1, 1, 1, 0]


@pytest.mark.parametrize("field", ["prompt_cache_hit_tokens", "cached_tokens"])
def test_cached_tokens_under_other_names(field):
    meter = meter_of()
    relay(meter, [sse(word(), stop(usage=USAGE | {field: 900}))])
    assert meter.bill().cache_read_tokens == 900
