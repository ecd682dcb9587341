"""Inputs that have broken other gateways. Those about SDKs' retries and broken streams are in test_sdks.py."""

import base64
import json
import signal
from decimal import Decimal
from itertools import islice, repeat

import httpx2
import openai
import pytest

from runbreaker.edge.settings import MIB
from runbreaker.log.embedded.remote import RemoteLog
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.log.link import Link
from runbreaker.schemas.commands import Admit, Bill, Inspect, Quote, RunTerms, Settle
from tests.support.agents.agent import MESSAGES, RUN_LINE, Agent, C, line_of
from tests.support.cluster import Member
from tests.support.deployment import http
from tests.support.embedded import Embedded
from tests.support.processes import eventually
from tests.support.standins.provider import PATHS, PROMPT, call_c


def test_parallel_calls_do_not_pass_against_one_total(agent):
    assert agent.statuses(50, budget="0.105", delay=1) == [200] * 10 + [402] * 40
    assert len(agent.seen) == 10


def test_holds_are_not_mistaken_for_spend(agent):
    assert agent.statuses(10, {"max_tokens": 32_000}, budget="1", delay=0.05) == [200] * 10
    assert sum(agent.costs(count=10)) == Decimal("0.105")
    run = agent.org.run("r")
    assert (run["spent_usd"], run["state"]) == ("0.105000", "open")


@pytest.fixture
def doomed(deployment, provider, tmp_path):
    """An agent on an edge that no other test needs, and that edge's process."""
    if isinstance(deployment, Embedded):
        with Embedded(tmp_path, provider.environment()) as own:
            yield Agent(own.new_org(), provider), own.process
        return
    edge = Member("edge", tmp_path / "edge", deployment.variables | provider.environment())
    try:
        agent = Agent(deployment.new_org(), provider)
        agent.edges = repeat(edge.start().wait_until_ready().url)
        yield agent, edge
    finally:
        edge.stop()


@pytest.mark.slow
def test_a_hold_does_not_outlive_its_process(doomed):
    agent, process = doomed
    # The hold is above the budget, so that counting it as ordinary spend would trip the run.
    client = agent.openai(budget="0.011", break_after=100, break_by="stall", gate=agent.tag)
    stream = client.chat.completions.create(**call_c(stream=True))
    next(stream)
    process.kill()
    with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
        list(stream)
    process.start().wait_until_ready()

    (receipt,) = agent.served()
    assert receipt["estimated"]  # its hold, or less if a heartbeat carried an estimate
    assert 0.0045 <= float(receipt["cost_usd"]) <= float(stream.response.headers["x-runbreaker-call-hold"])
    run = agent.org.run("r")
    assert (run["held_usd"], run["state"]) == ("0.000000", "open")
    assert agent.refused().code == "budget_unverifiable"
    agent.change("POST", f"/calls/{receipt['call_id']}/correct", cost_usd="0.0045")
    assert agent.chat()["x-runbreaker-run-spent"] == "0.004500"

    # A stop, unlike a kill, lets the stream finish and settles it exactly.
    client = agent.openai(run="drained", break_after=100, break_by="stall", gate=agent.tag)
    stream = client.chat.completions.create(**call_c(stream=True))
    process.signal(signal.SIGTERM)
    eventually(lambda: http.get(f"{process.url}/readyz").status_code == 503)
    agent.provider.release(agent.tag)
    assert list(stream)[-1].choices[0].finish_reason
    assert process.popen.wait(60) == 0
    process.start().wait_until_ready()
    assert agent.costs("drained") == [C]


def test_hanging_up_is_not_free(agent):
    client = agent.openai(break_after=200, break_by="stall", gate=agent.tag)
    with client.chat.completions.create(**call_c(stream=True)) as stream:
        texts = (chunk for chunk in stream if chunk.choices[0].delta.content)
        assert len(list(islice(texts, 20))) == 20  # of ten tokens each
    (receipt,) = agent.served()
    assert receipt["estimated"]
    assert Decimal(receipt["cost_usd"]) >= Decimal("0.006") == agent.billed
    eventually(lambda: agent.seen[0].hung_up)


def test_usage_that_was_never_asked_for_is_billed_and_hidden(agent):
    for options in {}, {"stream_options": {"include_usage": False}}:
        chunks = list(agent.openai().chat.completions.create(**call_c(stream=True, **options)))
        assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    asked = agent.openai().chat.completions.create(**call_c(stream=True, stream_options={"include_usage": True}))
    assert list(asked)[-1].usage.completion_tokens == 500
    assert agent.costs(count=3) == [C, C, C]


def test_running_totals_are_not_added_up(agent):
    events = list(agent.anthropic().messages.create(**call_c(stream=True)))
    usages = [events[0].message.usage, next(event.usage for event in events if event.type == "message_delta")]
    assert [(usage.input_tokens, usage.output_tokens) for usage in usages] == [(1000, 1), (1000, 500)]
    assert agent.costs() == [C]


def test_a_long_stream_line_arrives_whole(agent):
    chunks = agent.openai(pad=MIB).chat.completions.create(**call_c(stream=True))
    assert max(len(chunk.choices[0].delta.content or "") for chunk in chunks) >= MIB
    assert agent.costs() == [C]


def test_large_bodies_are_served_up_to_the_limit(agent):
    def with_image(size):
        image = {"url": "data:image/png;base64," + base64.b64encode(bytes(size * 3 // 4)).decode()}
        return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": image}]}]}

    reply = agent.openai(budget="1", pad=3 * MIB).chat.completions.create(**call_c(**with_image(12 * MIB)))
    assert len(reply.choices[0].message.content) >= 3 * MIB
    assert Decimal(agent.chat(with_image(64 * MIB - 1000))["x-runbreaker-call-hold"]) < 1
    assert agent.costs(count=2) == [C, C]
    error = agent.refused(with_image(64 * MIB))
    assert (error.status_code, error.code) == (413, "body_too_large")
    for seen in agent.seen:
        seen.body = b""  # the stand-in lasts the whole session


def test_cached_tokens_are_not_charged_twice(agent):
    usage = {"input_tokens": 10_000, "cached_tokens": 9000, "output_tokens": 100}
    agent.chat(**usage)
    agent.anthropic(**usage).messages.create(model="m", messages=MESSAGES, max_tokens=500)
    assert agent.costs(count=2) == [Decimal("0.0072")] * 2


def test_reasoning_is_not_counted_twice(agent):
    agent.chat(reasoning_tokens=400)
    assert agent.costs() == [C]


def test_the_tier_is_the_one_served(agent):
    flex = {"model": "gpt-5", "service_tier": "flex"}
    costs = [agent.chat(flex, tier=tier)["x-runbreaker-call-cost"] for tier in ("flex", "default")]
    assert costs == ["0.003125", "0.006250"]


def test_a_dated_name_is_not_free(agent):
    agent.chat(model="m-2026-04-23")
    assert (agent.costs(), agent.served()[0]["model"]) == ([C], "m-2026-04-23")
    assert agent.refused({"model": "unlisted"}).code == "model_not_priced"


async def test_a_repeated_settlement_is_charged_once(org, deployment):
    if isinstance(deployment, Embedded):
        link = Link(RemoteLog(deployment.data))
    else:
        link = Link(KafkaLog(KafkaSettings(kafka=deployment.broker, topic_prefix=deployment.prefix)))
    await link.start()
    try:
        await link.ask(Inspect(org_id=org.id), 60)
        verdict = await link.request(Admit(org_id=org.id, key_id=org.key_id, run=RunTerms("r"), quote=Quote(10**8)))
        for _ in range(2):
            settle = Settle(counter=verdict.counter, org_id=org.id, key_id=org.key_id, bill=Bill(10_500_000))
            await link.end_and_wait(settle)
        (run,) = (await link.ask(Inspect(org_id=org.id, run_ids=["r"]), 60)).runs
    finally:
        await link.stop()
    assert (run.spent, run.held, len(org.receipts("r", "served"))) == (10_500_000, 0, 1)


def test_the_gateways_key_does_not_leak(agent):
    key = agent.org.key
    headers = {
        "x-api-key": key,
        "X-ReCoVeA-Run-Budget": "1",
        "X-RUNBREAKER-TAGS": "a=1",
        "X-Runbreaker-Run-Mode": "line",
    }
    for api in "chat", "messages", "gemini":
        reply = agent.post(PATHS[api], headers, params={"key": key}, json=call_c(api))
        assert reply.headers["x-recovea-run-budget-effective"] == "1.000000"
    assert len(agent.seen) == 3
    everything = json.dumps([(seen.headers, seen.query, seen.path) for seen in agent.seen])
    assert not [word for word in (key, "x-recovea", "x-runbreaker") if word in everything]


def test_zero_does_not_mean_unlimited(agent):
    assert line_of(agent.refused(budget="0")) == RUN_LINE
    agent.change("PUT", "/org/caps/total", limit_usd="0", armed=True)
    for run in "other", None:
        assert line_of(agent.refused(run=run)) == (402, "budget_exceeded", "org", "total")
    assert agent.org.run("other")["state"] == "open"


def test_a_search_tool_that_was_only_offered_has_no_fee(agent):
    agent.openai().responses.create(model="gpt-5", input=PROMPT, tools=[{"type": "web_search"}])
    search = {"type": "web_search_20250305", "name": "web_search"}
    agent.anthropic().messages.create(model="claude-haiku-4-5", messages=MESSAGES, max_tokens=500, tools=[search])
    assert sorted(agent.costs(count=2)) == [Decimal("0.0035"), Decimal("0.00625")]
