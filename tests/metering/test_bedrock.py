"""Bedrock's requests and binary streams, below the edge."""

import json

import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given, settings
from hypothesis import strategies as st

from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.metering.providers.routes import find_route
from runbreaker.metering.request import InvalidBodyError, PricedRequest
from runbreaker.schemas.directory import Policy
from tests.metering.metering import admit
from tests.support.standins import bedrock_replies as bedrock
from tests.support.standins.provider_replies import Turn

BOOK = PriceBook()
HAIKU = "global.anthropic.claude-haiku-4-5-20251001-v1:0"
HELLO = {"role": "user", "content": [{"text": "hello"}]}
FRAMES = "application/vnd.amazon.eventstream"
TURN = Turn("1", "claude-haiku-4-5", 1000, 50, cached_tokens=400, cache_write_tokens=100)
COST = 500 * 1000 + 400 * 100 + 100 * 1250 + 50 * 5000
STREAMS = {"converse-stream": bedrock.converse_stream, "invoke-with-response-stream": bedrock.invoke_stream}


def call(action="converse", model=HAIKU, **fields):
    own = {"anthropic_version": "1", "max_tokens": 500} if "invoke" in action else {"messages": [HELLO]}
    route = find_route("POST", f"/upstreams/aws/model/{model}/{action}")
    return PricedRequest(route, json.dumps(own | fields).encode(), BOOK, {}, Policy())


def stream(action):
    return b"".join(bedrock.frame(kind, payload) for kind, payload, _ in STREAMS[action](TURN))


@pytest.mark.parametrize("action", STREAMS)
@pytest.mark.parametrize("size", [1, 7, 200, 10**6])
def test_frames_go_on_unchanged_and_are_billed_exactly_however_they_are_cut(action, size):
    meter, sent = call(action).meter(FRAMES), stream(action)
    relayed = b"".join(meter.feed(sent[start : start + size]) for start in range(0, len(sent), size))
    assert meter.done
    assert relayed + meter.end() == sent
    assert (meter.finished, meter.bill().cost, meter.bill().estimated) == (True, COST, False)


@settings(max_examples=60)
@given(st.sampled_from(list(STREAMS)), st.integers(0, 700), st.binary(max_size=40))
def test_a_stream_that_turns_to_anything_ends_in_an_error_that_botocore_reads(action, length, garbage):
    meter = call(action).meter(FRAMES)
    relayed = meter.feed(stream(action)[:length] + garbage[:11]) + meter.end()
    assert not meter.finished
    assert meter.bill().estimated
    if stream(action).startswith(relayed):
        frames = EventStreamBuffer()
        frames.add_data(relayed + meter.error_frame('a "quoted" cause'))
        assert json.loads(list(frames)[-1].payload) == {"message": 'a "quoted" cause'}


@pytest.mark.parametrize(
    ("more", "cost", "estimated"),
    [
        ({}, 1_000_000 + 2_000_000 + 1_250_000 + 500_000, False),
        ({"serviceTier": {"type": "default"}, "performanceConfig": {"latency": "standard"}}, 4_750_000, False),
        ({"serviceTier": {"type": "priority"}}, 9_500_000, True),
        (
            {"trace": {"promptRouter": {"invokedModelId": f"arn:aws:bedrock:r:1:inference-profile/eu{HAIKU[6:]}"}}},
            5_225_000,
            False,
        ),
    ],
)
def test_converse_is_billed_by_its_cache_times_its_tier_and_the_model_that_a_router_picked(more, cost, estimated):
    writes = [{"ttl": "1h", "inputTokens": 1000}, {"ttl": "5m", "inputTokens": 1000}]
    usage = {"inputTokens": 1000, "outputTokens": 100, "cacheWriteInputTokens": 2000, "cacheDetails": writes}
    meter = call().meter("application/json")
    meter.feed(json.dumps({"usage": usage} | more).encode())
    meter.end()
    assert (meter.bill().cost, meter.bill().estimated) == (cost, estimated)


def saying(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "unbounded"),
    [
        (saying({"image": {"source": {"bytes": "aW1n"}}}), ""),
        (saying({"document": {"source": {"text": "words"}}}), ""),
        (saying({"image": {"source": {"s3Location": {"uri": "s3://a/b"}}}}), "messages[].image"),
        (saying({"toolResult": {"content": [{"video": {"source": {"bytes": "dmlk"}}}]}}), "messages[].video"),
        ({"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}, "toolConfig.tools[].systemTool"),
        ({"promptVariables": {"a": {"text": "b"}}}, "promptVariables"),
        ({"additionalModelRequestFields": {"max_tokens": 9}}, "additionalModelRequestFields.max_tokens"),
    ],
)
def test_what_leaves_converse_no_ceiling(fields, unbounded):
    assert call(**fields).quote.unbounded == unbounded


def test_a_cache_point_is_held_at_the_price_of_its_write():
    marks = [[], [{"cachePoint": {"type": "default"}}], [{"cachePoint": {"type": "default", "ttl": "1h"}}]]
    plain, short, long = (call(system=mark, inferenceConfig={"maxTokens": 1}).quote.estimate for mark in marks)
    assert (round(short / plain, 2), round(long / plain, 1)) == pytest.approx((1.25, 2), abs=0.03)


def test_a_lowered_limit_takes_the_thinking_budget_down_with_it():
    extra = {"thinking": {"type": "enabled", "budget_tokens": 8000}, "top_k": 1}
    made = call(inferenceConfig={"maxTokens": 9000, "topP": 1}, additionalModelRequestFields=extra)
    sent = json.loads(admit(made, 2000))
    assert sent["inferenceConfig"] == {"maxTokens": 2000, "topP": 1}
    assert sent["additionalModelRequestFields"] == {"thinking": {"type": "enabled", "budget_tokens": 1500}, "top_k": 1}


@pytest.mark.parametrize("action", ["converse", "invoke"])
@pytest.mark.parametrize("body", [b"", b"[]", b'{"anthropic_version"', b'{"inferenceConfig": {"maxTokens": "x"}}'])
def test_a_body_that_cannot_be_metered_is_named(action, body):
    with pytest.raises(InvalidBodyError, match="The body"):
        PricedRequest(find_route("POST", f"/upstreams/aws/model/{HAIKU}/{action}"), body, BOOK, {}, Policy())
