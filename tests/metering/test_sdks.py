"""The official SDKs read the stand-in, the meter agrees with its bill, and our error events make them raise."""

import json
import re
import uuid
from urllib.request import Request, urlopen

import anthropic
import openai
import pytest
from google import genai

from tests.metering.metering import SSE, call, relay
from tests.support.standins.provider import PATHS, StandIn, behave, call_c

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
STREAMED = [("chat", ""), ("responses", ""), ("messages", ""), ("images", ""), ("gemini-stream", "?alt=sse")]


@pytest.fixture(scope="module")
def stand_in():
    provider = StandIn().start()
    yield provider
    provider.stop()


def chat(url, headers, stream):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="k", default_headers=headers).chat.completions.create
    body = call_c(tools=[{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}])
    messages = (
        [one.choices[0].delta for one in create(**body, stream=True)] if stream else [create(**body).choices[0].message]
    )
    return "".join(one.content or "" for one in messages), messages[-1 - stream].tool_calls[0].function.name


def responses(url, headers, stream):
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="k", default_headers=headers).responses
    body = call_c("responses", tools=[{"type": "function", "name": "weather", "parameters": SCHEMA}])
    if stream:
        with api.stream(**body) as events:
            reply = events.get_final_response()
    else:
        reply = api.create(**body)
    return reply.output_text, reply.output[1].name


def messages(url, headers, stream):
    api = anthropic.Anthropic(base_url=url, api_key="k", default_headers=headers).messages
    body = call_c("messages", tools=[{"name": "weather", "input_schema": SCHEMA}])
    if stream:
        with api.stream(**body) as events:
            reply = events.get_final_message()
    else:
        reply = api.create(**body)
    return reply.content[0].text, reply.content[1].name


def gemini(url, headers, stream):
    client = genai.Client(api_key="k", http_options={"base_url": url, "headers": headers})
    config = {"tools": [{"function_declarations": [{"name": "weather", "parameters": SCHEMA}]}]}
    body = {"model": "m", "contents": "Hello", "config": config}
    chunks = client.models.generate_content_stream(**body) if stream else [client.models.generate_content(**body)]
    parts = [part for chunk in chunks for part in chunk.parts]
    return "".join(part.text or "" for part in parts), parts[-1].function_call.name


def fetch(stand_in, api, query, made, **behaviour):
    request = Request(stand_in.url + PATHS[api] + query, made.upstream_body(), behave(**behaviour))
    with urlopen(request) as reply:
        return made.meter(reply.headers["content-type"]), reply.read()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", [chat, responses, messages, gemini])
def test_each_sdk_reads_text_and_tool_calls(stand_in, sdk, stream):
    assert sdk(stand_in.url, behave(tool_turns=1), stream) == ("tok " * 500, "weather")


@pytest.mark.parametrize(
    ("api", "query", "stream"), [(api, "", False) for api in PATHS] + [(api, query, True) for api, query in STREAMED]
)
def test_the_meter_agrees_with_the_providers_bill(stand_in, api, query, stream):
    tag = uuid.uuid4().hex
    cached = 0 if api in ("embeddings", "images") else 300
    made = call(api, call_c(api, stream=stream))
    meter, body = fetch(stand_in, api, query, made, tag=tag, cached_tokens=cached, reasoning_tokens=40)
    meter.feed(body)
    assert meter.done == (stream and api != "gemini-stream")
    meter.end()
    assert meter.finished
    assert (meter.bill().cost, meter.bill().estimated) == (stand_in.billed(tag), False)


@pytest.mark.parametrize("break_by", ["error", "close"])
@pytest.mark.parametrize(
    ("sdk", "api", "query", "error"),
    [
        (chat, "chat", "", openai.APIError),
        (responses, "responses", "", openai.APIError),
        (messages, "messages", "", anthropic.APIStatusError),
        (gemini, "gemini-stream", "?alt=sse", genai.errors.APIError),
    ],
)
def test_a_broken_stream_raises_and_is_charged_no_less(stand_in, sdk, api, query, error, break_by):
    tag = uuid.uuid4().hex
    made = call(api, call_c(api, stream=True))
    meter, body = fetch(stand_in, api, query, made, tag=tag, break_after=100, break_by=break_by)
    assert relay(meter, [body]) == body
    assert not meter.finished
    assert not meter.done
    assert meter.bill().estimated
    assert meter.bill().cost >= stand_in.billed(tag) == 4_500_000

    stand_in.replays[tag] = (200, SSE, [body, meter.error_frame('It "broke".')])
    own = break_by == "error" and api != "responses"
    with pytest.raises(error, match="told to fail" if own else 'It "broke"'):
        sdk(stand_in.url, behave(replay=tag), True)
    assert (meter.error_frame("x") == b"") == own


def test_a_broken_json_array_is_left_unparseable(stand_in):
    made = call("gemini-stream", call_c("gemini"))
    meter, body = fetch(stand_in, "gemini-stream", "", made, break_after=100, break_by="close")
    sent = relay(meter, [body, b',{"half']) + meter.error_frame("It broke.")
    assert not meter.finished
    assert json.loads(sent + b"]")[-1]["error"]["message"] == "It broke."
    with pytest.raises(json.JSONDecodeError):
        json.loads(sent)


@pytest.mark.parametrize("break_after", [None, 300])
@pytest.mark.parametrize(("api", "query"), STREAMED)
def test_events_that_come_one_at_a_time_are_billed_as_if_they_came_together(stand_in, api, query, break_after):
    made = call(api, call_c(api, stream=True, max_tokens=5000, max_output_tokens=5000))
    together, body = fetch(stand_in, api, query, made, break_after=break_after, break_by="close")
    apart = made.meter(SSE)
    assert relay(apart, re.findall(rb"(?s).+?\n\r?\n", body)) == relay(together, [body])
    assert (apart.bill(), apart.finished) == (together.bill(), together.finished)
