"""What one organization stores at a provider is not another's to reach."""

import json

import pytest

from runbreaker.schemas.commands import CreateKey, CreateOrg, LookUp, Own
from runbreaker.schemas.directory import KeyEntry, MemberEntry, hash_secret
from tests.support.agents.conversations import Transcript
from tests.support.gateway import ORG, until
from tests.support.standins.provider import PATHS, call_c

THEIRS = {"run": None, "headers": {"authorization": "Bearer rbk_rival"}}


@pytest.fixture(autouse=True)
async def rival(gateway):
    owner = MemberEntry("rival", "owner", "Owner", "owner", hash_secret("rival"))
    await gateway.link.change(CreateOrg(org_id="rival", actor="owner", name="Rival", owner=owner))
    key = KeyEntry("rival", "key", "key", hash_secret("rbk_rival"))
    await gateway.link.change(CreateKey(org_id="rival", actor="owner", key=key))


async def owned(gateway, name):
    return (await gateway.link.ask(LookUp(org_id=ORG, names=[name]))).names == [name]


async def reaches(gateway, response_id, **who):
    """For each way of using a stored response, whether the request got to the provider."""
    path, found = f"/v1/responses/{response_id}", []
    for request in [
        (path, None, "GET"),
        (f"{path}/input_items", None, "GET"),
        (f"{path}/cancel", b""),
        (PATHS["responses"], call_c("responses", previous_response_id=response_id)),
        ("/v1/responses/input_tokens", {"model": "m", "previous_response_id": response_id}),
        (path, None, "DELETE"),
    ]:
        before = len(gateway.seen)
        reply = await gateway.call(*request, **who)
        found.append(len(gateway.seen) > before)
        assert found[-1] or reply.refusal == (404, "not_found")
    return set(found)


@pytest.mark.parametrize("fields", [{}, {"background": True}])
async def test_a_response_is_its_makers_on_every_edge(gateway, fields):
    response_id = (await gateway.call(PATHS["responses"], call_c("responses", **fields), run=None)).json["id"]
    await gateway.start()
    assert await reaches(gateway, response_id, **THEIRS) == {False}
    assert await reaches(gateway, response_id) == {True}


async def test_a_streamed_response_is_its_makers_from_its_first_event(gateway):
    stalled = {"gate": gateway.tag, "break_after": 10, "break_by": "stall"}
    async with gateway.send(PATHS["responses"], call_c("responses", stream=True), **stalled) as stream:
        response_id = json.loads((await stream.content.readuntil(b"\n\n")).partition(b"data:")[2])["response"]["id"]
        await until(lambda: owned(gateway, response_id))
        assert await reaches(gateway, response_id, **THEIRS) == {False}


async def test_a_response_that_nobody_made_through_this_level_stays_reachable(gateway):
    assert await reaches(gateway, "resp_earlier") == await reaches(gateway, "resp_earlier", **THEIRS) == {True}


async def test_a_deleted_conversation_is_forgotten(gateway):
    gateway.provider.replays["conversation"] = 200, "application/json", [b'{"id": "conv_1", "object": "conversation"}']
    path, answer = "/v1/conversations/conv_1", {"replay": "conversation"}
    assert (await gateway.call("/v1/conversations", {}, **answer)).json["id"] == "conv_1"
    assert (await gateway.call(f"{path}/items/msg_1", None, "DELETE", **answer)).status == 200
    assert await owned(gateway, "conv_1")
    assert (await gateway.call(path, None, "DELETE", **answer)).status == 200
    assert not await owned(gateway, "conv_1")


async def test_anothers_file_is_no_input_in_any_api(gateway):
    await gateway.link.ask(Own(org_id="rival", names=["file-1"]))
    parts = {
        "chat": {"type": "file", "file": {"file_id": "file-1"}},
        "responses": {"type": "input_image", "file_id": "file-1"},
        "messages": {"type": "document", "source": {"type": "file", "file_id": "file-1"}},
    }
    tool = {"type": "code_interpreter", "container": {"type": "auto", "file_ids": ["file-1"]}}
    requests = [(PATHS["responses"], call_c("responses", tools=[tool]))]
    requests += [("/v1/images/edits", {"model": "gpt-image-1", "prompt": "a", "images": [{"file_id": "file-1"}]})]
    requests += [(PATHS[api], Transcript(api, [part]).body()) for api, part in parts.items()]
    for request in requests:
        assert (await gateway.call(*request)).refusal == (404, "not_found")
        assert "x-runbreaker-refusal" not in (await gateway.call(*request, **THEIRS)).headers


async def test_without_the_ledger_nothing_that_may_be_anothers_is_reached(gateway):
    gateway.log.cut = True
    assert (await gateway.get("/v1/responses/resp_1")).refusal == (503, "budget_unverifiable")
