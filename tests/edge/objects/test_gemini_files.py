"""Gemini's files through its own SDK: uploaded by way of the edge, and kept from other callers."""

import asyncio
import io

import pytest
from google import genai

from runbreaker.schemas.commands import AddMember
from runbreaker.schemas.directory import MemberEntry, hash_secret
from tests.support.gateway import ORG
from tests.support.standins.provider import PATHS, call_c

START = {"x-goog-upload-protocol": "resumable", "x-goog-upload-command": "start"}


async def developer(gateway, name):
    await gateway.change(AddMember, member=MemberEntry(ORG, name, name, "developer", hash_secret(name)))
    return await gateway.new_key(name, member_id=name)


@pytest.mark.parametrize("version", ["v1", "v1beta"])
async def test_a_file_is_its_uploaders_alone(gateway, version):
    keys = [await developer(gateway, name) for name in ("ada", "bo")]
    ada, bo = (
        genai.Client(api_key=key, http_options={"base_url": gateway.url, "api_version": version}) for key in keys
    )

    def use():
        bos = [bo.files.upload(file=io.BytesIO(b"Bo's"), config={"mime_type": "text/plain"}).name for _ in range(2)]
        file = ada.files.upload(file=io.BytesIO(b"x" * (9 << 20)), config={"mime_type": "text/plain"})
        assert len(gateway.provider.contents[file.name]) == 9 << 20
        assert [each.name for each in ada.files.list()] == [ada.files.get(name=file.name).name] == [file.name]
        assert [each.name for each in bo.files.list()] == bos
        assert ada.models.generate_content(model="m", contents=[file]).text
        disguised = file.model_copy(update={"uri": file.uri.replace("files/", "file%73//")})
        for attempt in (
            lambda: bo.files.get(name=file.name),
            lambda: bo.files.delete(name=file.name),
            lambda: bo.models.generate_content(model="m", contents=[file]),
            lambda: bo.models.generate_content(model="m", contents=[disguised]),
            lambda: bo.models.count_tokens(model="m", contents=[file]),
        ):
            with pytest.raises(genai.errors.ClientError, match="has nothing stored"):
                attempt()
        ada.files.delete(name=file.name)
        assert file.name not in gateway.provider.things

    await asyncio.to_thread(use)
    public = call_c("gemini", contents=[{"parts": [{"fileData": {"fileUri": "https://example.com/files/a"}}]}])
    assert (await gateway.call(PATHS["gemini"], public, headers={"authorization": f"Bearer {keys[1]}"})).status == 200


async def test_an_upload_goes_on_at_the_edge_and_shows_nothing_of_the_providers_address(gateway):
    reply = await gateway.call("/upload/v1beta/files", {}, headers=START)
    [url] = reply.headers.getall("x-goog-upload-url")
    assert url.startswith(f"{gateway.url}/upload/v1beta/files?upload_id=")
    assert "secret" not in str(reply.headers.items())
    assert gateway.secret not in url

    await gateway.start()  # any edge takes the rest
    path, last = url[url.index("/upload") :], {"authorization": None, "x-goog-upload-command": "upload, finalize"}
    for changed in (
        path.replace("upload_id=", "upload_id=0"),
        path.replace("ticket=g", "ticket=h"),
        path + "&upload_id=",
    ):
        assert (await gateway.call(changed, b"x", headers=last)).refusal == (401, "invalid_api_key")
    assert (await gateway.get("/v1beta/files?" + path.partition("?")[2], headers=last)).status == 401
    assert (await gateway.call(path, b"x", headers=last)).status == 200
    assert "runbreaker_ticket" not in gateway.seen[-1].query


@pytest.mark.parametrize(("body", "headers"), [({"file": {"name": "files/mine"}}, START), ({}, {}), (b"{", START)])
async def test_an_upload_that_could_choose_its_name_is_refused(gateway, body, headers):
    assert (await gateway.call("/upload/v1beta/files", body, headers=headers)).refusal == (400, "invalid_body")
    assert not gateway.seen
