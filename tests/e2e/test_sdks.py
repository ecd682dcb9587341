"""Each official SDK, plain and streamed: served and billed, refused readably, and raising on a broken stream."""

from decimal import Decimal

import anthropic
import openai
import pytest
from google.genai import errors as gemini_errors

from tests.support.agents.agent import MESSAGES, Agent, C
from tests.support.standins.provider import PROMPT


def chat(agent, stream, **how):
    reply = agent.openai(**how).chat.completions.create(model="m", messages=MESSAGES, max_tokens=500, stream=stream)
    if not stream:
        return reply.choices[0].message.content
    return "".join(chunk.choices[0].delta.content or "" for chunk in reply)


def responses(agent, stream, **how):
    reply = agent.openai(**how).responses.create(model="m", input=PROMPT, max_output_tokens=500, stream=stream)
    if not stream:
        return reply.output_text
    return "".join(event.delta for event in reply if event.type == "response.output_text.delta")


def messages(agent, stream, **how):
    client, request = agent.anthropic(**how), {"model": "m", "messages": MESSAGES, "max_tokens": 500}
    if not stream:
        return client.messages.create(**request).content[0].text
    with client.messages.stream(**request) as reply:
        return "".join(reply.text_stream)


def gemini(agent, stream, **how):
    how.pop("retries", None)
    client, request = agent.gemini(**how), {"model": "m", "contents": PROMPT, "config": {"max_output_tokens": 500}}
    if not stream:
        return client.models.generate_content(**request).text
    return "".join(chunk.text or "" for chunk in client.models.generate_content_stream(**request))


ERRORS = {
    chat: openai.APIError,
    responses: openai.APIError,
    messages: anthropic.APIError,
    gemini: gemini_errors.APIError,
}
each_sdk = pytest.mark.parametrize("ask", ERRORS, ids=lambda ask: ask.__name__)


@each_sdk
def test_plain_and_streamed_give_the_same_text_and_cost(agent, ask):
    assert ask(agent, False) == ask(agent, True) != ""
    assert agent.costs(count=2) == [C, C]
    assert {(each["input_tokens"], each["output_tokens"], each["estimated"]) for each in agent.served(count=2)} == {
        (1000, 500, False)
    }


@each_sdk
def test_refusals_are_readable_and_not_retried(agent, ask):
    for stream in False, True:
        with pytest.raises(ERRORS[ask], match="Run budget reached") as caught:
            ask(agent, stream, budget="0", retries=openai.DEFAULT_MAX_RETRIES)
        assert caught.value.response.status_code == 402
    # Each HTTP request leaves a receipt, and this charge's comes after them all.
    agent.post("/runbreaker/v1/charges", json={"amount_usd": "1"})
    agent.org.receipts("r", "charged")
    assert len(agent.org.receipts("r", "refused")) == 2
    assert not agent.seen


@each_sdk
def test_a_broken_stream_never_looks_finished(agent, ask):
    breaks = ["drop", "close", "error"]
    for break_by in breaks:
        with pytest.raises(ERRORS[ask]):
            ask(agent, True, break_after=100, break_by=break_by)
    for receipt in agent.served(count=len(breaks)):
        assert receipt["estimated"]
        assert Decimal(receipt["cost_usd"]) >= Decimal("0.0045")


def test_embeddings_images_and_compaction_are_billed_by_their_usage(agent):
    assert agent.openai().embeddings.create(model="text-embedding-3-small", input=PROMPT).data
    assert agent.openai().images.generate(model="gpt-image-1", prompt=PROMPT).data
    assert list(agent.openai().images.generate(model="gpt-image-1", prompt=PROMPT, stream=True))
    assert agent.openai().responses.compact(model="m", input=PROMPT).id
    assert sorted(agent.costs(count=4)) == sorted(Decimal(seen.cost) / 10**9 for seen in agent.seen)


def test_a_background_response_is_charged_once_whichever_edge_is_asked(agent):
    queued = agent.openai(polls=1).responses.create(model="m", input=PROMPT, background=True)
    statuses = [agent.openai(run=None).responses.retrieve(queued.id).status for _ in range(4)]
    assert statuses == ["in_progress", "completed", "completed", "completed"]
    run = agent.org.run("r")
    assert (Decimal(run["spent_usd"]), Decimal(run["held_usd"]), agent.costs()) == (C, 0, [C])


def test_a_background_response_is_charged_unfetched_and_is_no_other_organizations(agent):
    queued = agent.openai().responses.create(model="m", input=PROMPT, background=True)
    for _ in range(6):  # on Kafka, most are in other partitions
        rival = Agent(agent.org.deployment.new_org(), agent.provider)
        with pytest.raises(openai.NotFoundError, match="has nothing stored"):
            rival.openai(run=None).responses.retrieve(queued.id)
    assert agent.costs() == [C]


def test_free_routes_serve_each_sdk_and_cost_nothing(agent):
    gemini_client = agent.gemini(budget="0")
    assert agent.openai(budget="0").models.list().data[0].id == "m"
    assert agent.anthropic(budget="0").models.list().data[0].id == "m"
    assert agent.anthropic(budget="0").messages.count_tokens(model="m", messages=MESSAGES).input_tokens == 1000
    assert gemini_client.models.count_tokens(model="m", contents=PROMPT).total_tokens == 1000
    assert gemini_client.models.list()[0].name == "models/m"
    with pytest.raises(openai.NotFoundError, match="could spend unseen"):
        agent.openai().audio.speech.create(model="tts-1", voice="alloy", input="hello")
    assert len(agent.seen) == 5
