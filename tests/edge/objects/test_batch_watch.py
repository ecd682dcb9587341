import pytest

from runbreaker.edge.objects import batch_watch
from tests.support.gateway import until
from tests.support.standins.batches import BatchProvider
from tests.support.standins.provider import call_c

PATH = "/v1/messages/batches"
BATCH = {"requests": [{"custom_id": "a", "params": call_c("messages")}]}
VERSION = {"anthropic-version": "2023-06-01"}


@pytest.fixture(scope="module")
def provider():
    stand_in = BatchProvider().start()
    yield stand_in
    stand_in.stop()


async def submit(gateway):
    reply = await gateway.call(PATH, BATCH, headers=VERSION)
    return (await until(lambda: gateway.link.directory.orgs["acme"].batches.get(reply.json["id"]))).id


async def test_a_batch_that_its_provider_forgets_keeps_its_hold_and_is_charged_it_in_the_end(
    gateway, caplog, monkeypatch
):
    batch_id = await submit(gateway)
    del gateway.provider.things[batch_id]
    await until(lambda: "its provider answered 404" in caplog.text)
    held = (await gateway.run()).held
    monkeypatch.setattr(batch_watch, "LOST_SECONDS", 0)
    receipt = await gateway.receipt()
    assert (receipt.cost, receipt.estimated, receipt.code) == (held, True, "batch_results_lost")
    assert held > 0


async def test_results_that_cannot_be_read_are_not_free(gateway):
    batch_id = await submit(gateway)
    held = (await gateway.run()).held
    await gateway.stop()
    gateway.provider.end(batch_id)
    gateway.provider.contents[batch_id] = b"<html>\n"
    await gateway.start()
    receipt = await gateway.receipt()
    assert (receipt.cost, receipt.estimated, receipt.code) == (held, True, "batch_results_unreadable")


async def test_a_batch_outlasts_its_run_and_its_address_is_the_callers_own(gateway):
    batch_id = await submit(gateway)
    gateway.skipped = 2 * 86_400
    assert (await gateway.call()).refusal == (402, "run_expired")
    gateway.provider.end(batch_id)
    proxy = {"x-forwarded-proto": "https", "x-forwarded-host": "llm.example"}
    shown = await gateway.get(f"{PATH}/{batch_id}", headers=VERSION | proxy)
    assert shown.json["results_url"] == f"https://llm.example{PATH}/{batch_id}/results"
    receipt = await gateway.receipt()
    assert (receipt.cost, receipt.estimated, receipt.provider_request_id) == (5_250_000, False, batch_id)


async def test_a_keys_models_bind_each_request(gateway):
    gateway.secret = await gateway.new_key("narrow", models=["gpt-*"])
    assert (await gateway.call(PATH, BATCH, headers=VERSION)).refusal[1] == "model_not_allowed"
    assert not gateway.seen
