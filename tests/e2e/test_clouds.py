"""Bedrock, Vertex AI and Azure, each through its official SDK, with only an address and a runbreaker key."""

import json
import os
from contextlib import nullcontext
from decimal import Decimal
from functools import cache

import anthropic
import boto3
import botocore.exceptions
import openai
import pytest
from botocore.config import Config
from google import genai
from google.genai import errors as gemini_errors
from google.oauth2.credentials import Credentials

from tests.support.agents.agent import MESSAGES, Agent
from tests.support.deployment import checked, http
from tests.support.embedded import Embedded
from tests.support.standins.clouds import NO_LOOK_UPS, PROFILE, Clouds
from tests.support.standins.provider import PROMPT

HAIKU = "global.anthropic.claude-haiku-4-5-20251001-v1:0"
TURNS = [{"role": "user", "content": [{"text": PROMPT}]}]


@pytest.fixture(scope="module")
def clouds():
    stand_in = Clouds().start()
    yield stand_in
    stand_in.stop()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, clouds):
    folder = tmp_path_factory.mktemp("clouds")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "ANTHROPIC_"))]:
            patch.delenv(name)
        for name, value in NO_LOOK_UPS.items():
            patch.setenv(name, value)
        with Embedded(folder, clouds.variables(folder)) as running:
            yield running


@pytest.fixture
def agent(gateway, clouds):
    return Agent(gateway.new_org(), clouds)


@cache
def aws():
    return boto3.Session()


def bedrock(agent, upstream="", key=None, **how):
    client = aws().client(
        "bedrock-runtime",
        "us-east-1",
        endpoint_url=f"{next(agent.edges)}/upstreams/bedrock{upstream}",
        aws_access_key_id=key or agent.org.key,
        aws_secret_access_key="unused",
        config=Config(proxies={}),
    )

    def add_headers(request, **_):
        for name, value in agent.headers(**how).items():
            request.headers[name] = value

    client.meta.events.register("before-sign.bedrock-runtime.*", add_headers)
    return client


def converse(agent, stream, model="eu.amazon.nova-pro-v1:0", **how):
    client, request = (
        bedrock(agent, **how),
        {"modelId": model, "messages": TURNS, "inferenceConfig": {"maxTokens": 500}},
    )
    if not stream:
        return client.converse(**request)["output"]["message"]["content"][0]["text"]
    events = client.converse_stream(**request)["stream"]
    return "".join(event["contentBlockDelta"]["delta"]["text"] for event in events if "contentBlockDelta" in event)


def converse_by_profile(agent, stream, **how):
    return converse(agent, stream, PROFILE, **how)


def invoke_llama(agent, stream, **how):
    client = bedrock(agent, **how)
    request = {
        "modelId": "us.meta.llama3-3-70b-instruct-v1:0",
        "body": json.dumps({"prompt": PROMPT, "max_gen_len": 500}),
    }
    if not stream:
        return json.load(client.invoke_model(**request)["body"])["generation"]
    events = client.invoke_model_with_response_stream(**request)["body"]
    return "".join(json.loads(event["chunk"]["bytes"])["generation"] for event in events)


def _claude(client, model, stream):
    request = {"model": model, "messages": MESSAGES, "max_tokens": 500}
    if not stream:
        return client.messages.create(**request).content[0].text
    with client.messages.stream(**request) as reply:
        return "".join(reply.text_stream)


def _options(agent, path, how):
    return {"base_url": f"{next(agent.edges)}/upstreams/{path}", "default_headers": agent.headers(**how)}


def claude_on_bedrock(agent, stream, upstream="", **how):
    options = _options(agent, f"bedrock{upstream}", how)
    return _claude(anthropic.AnthropicBedrock(api_key=agent.org.key, aws_region="us-east-1", **options), HAIKU, stream)


def vertex_claude(agent, upstream="", **how):
    options = _options(agent, f"vertex{upstream}/v1", how)
    return anthropic.AnthropicVertex(access_token=agent.org.key, project_id="acme", region="global", **options)


def claude_on_vertex(agent, stream, **how):
    return _claude(vertex_claude(agent, **how), "claude-haiku-4-5@20251001", stream)


def gemini_on_vertex(agent, stream, upstream="", **how):
    base_url = f"{next(agent.edges)}/upstreams/vertex{upstream}"
    options = {"base_url": base_url, "headers": agent.headers(**how), "httpx_client": http}
    who = {"credentials": Credentials(agent.org.key), "project": "acme", "location": "europe-west4"}
    client = genai.Client(vertexai=True, http_options=options, **{"api_key": agent.org.key} if upstream else who)
    request = {"model": "gemini-2.5-flash", "contents": PROMPT, "config": {"max_output_tokens": 500}}
    if not stream:
        return client.models.generate_content(**request).text
    return "".join(chunk.text or "" for chunk in client.models.generate_content_stream(**request))


def azure(agent, upstream="", deployment=None, **how):
    return openai.AzureOpenAI(
        azure_endpoint=f"{next(agent.edges)}/upstreams/azure{upstream}",
        azure_deployment=deployment,
        api_key=agent.org.key,
        api_version="2024-10-21",
        default_headers=agent.headers(**how),
    )


def chat_on_azure(agent, stream, **how):
    reply = azure(agent, **how).chat.completions.create(model="prod", messages=MESSAGES, max_tokens=500, stream=stream)
    if not stream:
        return reply.choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in reply)


def responses_on_azure(agent, stream, **how):
    reply = azure(agent, **how).responses.create(model="prod", input=PROMPT, max_output_tokens=500, stream=stream)
    if not stream:
        return reply.output_text
    return "".join(event.delta for event in reply if event.type == "response.output_text.delta")


# What 1,000 tokens in and 500 out cost by each cloud's own list, and what its SDK raises.
CALLS = {
    converse: ("0.00276", botocore.exceptions.ClientError),
    converse_by_profile: ("0.0035", botocore.exceptions.ClientError),
    invoke_llama: ("0.00108", botocore.exceptions.ClientError),
    claude_on_bedrock: ("0.0035", anthropic.APIError),
    claude_on_vertex: ("0.0035", anthropic.APIError),
    gemini_on_vertex: ("0.00155", gemini_errors.APIError),
    chat_on_azure: ("0.0075", openai.APIError),
    responses_on_azure: ("0.0075", openai.APIError),
}


def each(asks):
    return pytest.mark.parametrize("ask", asks, ids=lambda ask: ask.__name__)


@each(CALLS)
def test_calls_are_charged_exactly_until_they_trip_their_run(agent, ask):
    cost, error = Decimal(CALLS[ask][0]), CALLS[ask][1]
    budget = str(4 * cost)
    texts = {ask(agent, stream, upstream=by, budget=budget) for stream in (False, True) for by in ("", "-key")}
    assert texts == {"tok " * 500}
    for stream in False, True:
        with pytest.raises(error, match="Run budget reached"):
            ask(agent, stream, budget=budget)
    assert [(Decimal(one["cost_usd"]), one["estimated"]) for one in agent.served(count=4)] == [(cost, False)] * 4
    assert agent.org.run("r")["state"] == "tripped"
    assert len(agent.seen) == 4
    assert agent.org.key not in str([seen.headers for seen in agent.seen])


@each(CALLS)
def test_a_broken_stream_raises_and_is_estimated(agent, ask):
    breaks = ["drop", "close", "error"]
    for break_by in breaks:
        with pytest.raises(CALLS[ask][1]):
            ask(agent, True, break_after=400, break_by=break_by)
    for receipt in agent.served(count=len(breaks)):
        assert receipt["estimated"]
        assert Decimal("0.8") <= Decimal(receipt["cost_usd"]) / Decimal(CALLS[ask][0]) <= 3


@each([ask for ask in CALLS if ask is not invoke_llama])
def test_strict_lowers_the_output_limit_to_what_the_run_has_left(agent, ask):
    with pytest.raises(CALLS[ask][1], match="budget"):
        ask(agent, False, run="none", mode="strict", budget="0.0001")
    rates = {
        converse: (0.92, 3.68),
        gemini_on_vertex: (0.3, 2.5),
        chat_on_azure: (2.5, 10),
        responses_on_azure: (2.5, 10),
    }
    taken, made = rates.get(ask, (1, 5))
    budget = f"{(4300 * taken + 380 * made) / 1e6:.6f}"
    assert 256 <= len(ask(agent, False, mode="strict", budget=budget).split()) < 500


def test_boto3_shows_a_refusal_and_does_not_retry_it(agent):
    with pytest.raises(botocore.exceptions.ClientError) as caught:
        converse(agent, False, budget="0")
    reply = caught.value.response
    assert (reply["Error"]["Code"], reply["ResponseMetadata"]["RetryAttempts"]) == ("budget_exceeded", 0)
    with pytest.raises(botocore.exceptions.ClientError, match=r"model_not_priced.*`models`"):
        converse(agent, False, PROFILE + "x", run="other")
    with pytest.raises(botocore.exceptions.ClientError, match=r"unbounded_request.*not Claude's"):
        invoke_llama(agent, False, run="strict", mode="strict")


def test_what_bedrock_refuses_before_any_output_costs_nothing(agent):
    with pytest.raises(botocore.exceptions.ClientError, match="ValidationException"):
        converse(agent, False, status=400)
    with pytest.raises(botocore.exceptions.EventStreamError, match="Slow down"):
        converse(agent, True, break_after=0, break_by="error")
    assert agent.costs(count=2) == [0, 0]


def test_a_regional_profile_costs_more_than_a_global_one_whatever_the_reply_names(agent):
    client = anthropic.AnthropicBedrock(
        aws_access_key=agent.org.key, aws_secret_key="unused", aws_region="us-east-1", **_options(agent, "bedrock", {})
    )
    for model in HAIKU, HAIKU.replace("global.", "eu."), f"arn:aws:bedrock:eu-west-1:1:inference-profile/{HAIKU}":
        _claude(client, model, False)
    assert agent.costs(count=3) == [Decimal("0.0035"), Decimal("0.00385"), Decimal("0.0035")]


def test_the_deployment_in_the_path_sets_the_price_and_not_the_model_in_the_body(agent):
    client = azure(agent, deployment="prod", model="prod")
    client.chat.completions.create(model="gpt-4o-mini", messages=MESSAGES, max_tokens=500)
    body = {"messages": MESSAGES, "max_tokens": 500}
    checked(agent.post("/upstreams/azure/openai/deployments/prod/chat/completions?api-version=1", json=body))
    azure(agent).embeddings.create(model="text-embedding-3-small", input=PROMPT)
    assert agent.costs(count=3) == [Decimal("0.0075"), Decimal("0.0075"), Decimal("0.00002")]
    assert agent.seen[0].query == {"api-version": "2024-10-21"}


def test_a_deployment_that_is_named_like_another_model_is_priced_by_its_map(agent):
    azure(agent).responses.create(model="o1", input=PROMPT, max_output_tokens=500)  # whose reply names the deployment
    assert [(one["model"], Decimal(one["cost_usd"])) for one in agent.served()] == [("gpt-4o", Decimal("0.0075"))]


def test_a_run_token_alone_puts_boto3_on_a_run_that_learns_its_holds(agent):
    opened = agent.post("/runbreaker/v1/runs", {"x-runbreaker-run-holds": "learned"}, budget="1")
    client = bedrock(agent, key=checked(opened)["token"], run=None)
    replies = [client.converse(modelId=HAIKU, messages=TURNS, inferenceConfig={"maxTokens": 32_000}) for _ in range(6)]
    holds = [Decimal(reply["ResponseMetadata"]["HTTPHeaders"]["x-runbreaker-call-hold"]) for reply in replies]
    assert holds[-1] < holds[0] / 10
    assert agent.costs(count=6) == [Decimal("0.0035")] * 6


@pytest.mark.parametrize("changes", [False, True])
def test_a_loop_in_converse_is_stopped_and_progress_is_not(agent, changes):
    checked(agent.post("/runbreaker/v1/runs", {"x-runbreaker-run-on-loop": "stop"}))
    client, turns = bedrock(agent, tool_turns=1), TURNS.copy()
    with nullcontext() if changes else pytest.raises(botocore.exceptions.ClientError, match="loop_detected"):
        for number in range(12):
            turns.append(said := client.converse(modelId=HAIKU, messages=turns)["output"]["message"])
            result = {
                "toolUseId": said["content"][1]["toolUse"]["toolUseId"],
                "content": [{"json": [number * changes]}],
            }
            turns.append({"role": "user", "content": [{"toolResult": result}]})
    assert agent.org.run("r")["state"] == ("open" if changes else "tripped")


def test_a_loop_of_claudes_is_stopped_on_bedrock_and_on_vertex(agent):
    for run in "r", "other":
        checked(agent.post("/runbreaker/v1/runs", {"x-runbreaker-run-on-loop": "stop"}, run=run))
    tools, how = [{"name": "look", "input_schema": {"type": "object"}}], {"tool_turns": 99}
    on_bedrock = anthropic.AnthropicBedrock(api_key=agent.org.key, aws_region="r", **_options(agent, "bedrock", how))
    for client, model in (on_bedrock, HAIKU), (vertex_claude(agent, run="other", **how), "claude-haiku-4-5"):
        turns = MESSAGES.copy()
        with pytest.raises(anthropic.APIStatusError) as caught:
            for _ in range(12):
                said = client.messages.create(model=model, messages=turns, tools=tools, max_tokens=500).content
                result = {"type": "tool_result", "tool_use_id": said[1].id, "content": "the same"}
                turns += [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
        assert caught.value.response.headers["x-runbreaker-refusal"] == "loop_detected"


def test_a_tier_that_a_header_asks_for_is_held_and_charged(agent):
    body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "messages": MESSAGES, "max_tokens": 500})
    replies = [
        bedrock(agent).invoke_model(modelId=HAIKU, body=body, serviceTier=tier) for tier in ("default", "priority")
    ]
    usual, priority = (Decimal(one["ResponseMetadata"]["HTTPHeaders"]["x-runbreaker-call-hold"]) for one in replies)
    assert priority == 2 * usual
    assert agent.costs(count=2) == [Decimal("0.0035"), Decimal("0.007")]


def test_counting_tokens_is_free(agent):
    counted = bedrock(agent, budget="0").count_tokens(modelId=HAIKU, input={"converse": {"messages": TURNS}})
    claude = vertex_claude(agent, budget="0").messages.count_tokens(model="claude-haiku-4-5", messages=MESSAGES)
    assert (counted["inputTokens"], claude.input_tokens) == (1000, 1000)


def test_tokens_are_fetched_once_for_many_calls(agent, clouds):
    for ask in claude_on_vertex, chat_on_azure, claude_on_vertex, chat_on_azure:
        ask(agent, False)
    assert [len(tokens) for tokens in clouds.tokens.values()] == [1, 1]
