"""The less usual routes, each through its official SDK: billed exactly, and refused once its run has tripped."""

import io
import wave
from decimal import Decimal

import openai
import pytest
from google.genai import errors as gemini_errors

from tests.support.agents.agent import RUN_LINE, line_of
from tests.support.standins.provider import PROMPT

PNG = ("cat.png", b"\x89PNG\r\n--not a boundary\r\n" + bytes(200_000), "image/png")


def sound(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(16_000 * seconds))
    return "talk.wav", file.getvalue(), "audio/wav"


def completion(client, **more):
    return client.completions.create(model="m", prompt=PROMPT, max_tokens=500, **more)


def edit(client, **more):
    return client.images.edit(model="gpt-image-1", prompt=PROMPT, **{"image": [PNG, PNG]} | more)


def transcription(client, model="gpt-4o-transcribe", **more):
    return client.audio.transcriptions.create(model=model, file=sound(60), **more)


CALLS = {
    "completion": (lambda client: completion(client).choices[0].text, "0.0105"),
    "completion stream": (lambda client: [each.choices[0].text for each in completion(client, stream=True)], "0.0105"),
    "edit": (lambda client: edit(client).data, "0.025"),
    "edit stream": (lambda client: list(edit(client, stream=True)), "0.025"),
    "edit in JSON": (lambda client: edit(client, image=openai.omit, images=[{"image_url": "data:,a"}]).data, "0.025"),
    "transcription": (lambda client: transcription(client).text, "0.011"),
    "transcription stream": (lambda client: list(transcription(client, stream=True)), "0.011"),
    "transcription by the second": (lambda client: transcription(client, "whisper-1").text, "0.006"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_billed_and_trips_its_run(agent, name):
    ask, cost = CALLS[name]
    assert ask(agent.openai(budget="0.005"))
    (receipt,) = agent.served()
    assert (Decimal(receipt["cost_usd"]), receipt["estimated"]) == (Decimal(cost), False)
    with pytest.raises(openai.APIStatusError) as caught:
        ask(agent.openai())
    assert (line_of(caught.value), len(agent.seen)) == (RUN_LINE, 1)


def test_gemini_embeddings_are_billed_and_trip_their_run(agent):
    request = {"model": "gemini-embedding-001", "contents": [PROMPT, PROMPT]}
    client = agent.gemini(budget="0.0001")
    assert len(client.models.embed_content(**request).embeddings) == 2
    assert agent.costs() == [Decimal("0.00015")]
    with pytest.raises(gemini_errors.ClientError, match="Run budget reached"):
        client.models.embed_content(**request)


def test_a_transcript_with_no_usage_is_charged_by_its_files_length(agent):
    assert transcription(agent.openai(), "whisper-1", response_format="text")
    assert agent.openai().audio.translations.create(model="whisper-1", file=sound(60)).text
    assert {(each["cost_usd"], each["estimated"]) for each in agent.served(count=2)} == {("0.006000", True)}


def test_moderation_is_free_and_ends_with_its_run(agent):
    assert agent.openai().moderations.create(input=PROMPT).results
    (receipt,) = agent.served()
    assert (Decimal(receipt["cost_usd"]), receipt["estimated"]) == (0, False)
    with pytest.raises(openai.APIStatusError) as caught:
        agent.openai(budget="0").moderations.create(model="omni-moderation-latest", input=PROMPT)
    assert line_of(caught.value) == RUN_LINE


def test_a_conversation_is_free_and_its_responses_are_not(agent):
    client = agent.openai(budget="0.01")
    made = client.conversations.create().id
    client.conversations.items.create(made, items=[{"role": "user", "content": "hi"}])
    assert client.conversations.items.list(made).data == []
    client.responses.create(model="m", input=PROMPT, conversation=made)
    with pytest.raises(openai.APIStatusError) as caught:
        client.responses.create(model="m", input=PROMPT, conversation=made)
    assert (line_of(caught.value), agent.costs()) == (RUN_LINE, [Decimal("0.0105")])
    assert client.conversations.retrieve(made).id == client.conversations.delete(made).id == made


def test_strict_bounds_what_it_can_and_refuses_the_rest(agent):
    client = agent.openai(budget="1", mode="strict")
    edit(client)
    client.completions.create(model="m", prompt=["a", "b"], best_of=3)
    assert agent.seen[-1].json["max_tokens"] == 16
    for ask in transcription, lambda client: edit(client, image=openai.omit, images=[{"file_id": "file-1"}]):
        with pytest.raises(openai.BadRequestError, match="has no ceiling"):
            ask(client)
    assert len(agent.seen) == 2
