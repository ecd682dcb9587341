"""What needs a broker to itself: TLS and SASL for every client, and a broker that is killed."""

import asyncio
import base64
import json
import time

import pytest
import trustme
from aiohttp import encode_basic_auth, web
from aiohttp.test_utils import RawTestServer
from cryptography.hazmat.primitives import serialization

from infra.local.kafka import LocalKafka, Security
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.kafka.feed import KafkaFeed
from runbreaker.log.kafka.layout import administer, partition_counts, require_layout
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.commands import Admit, Bill, Commands, Quote, RunTerms, Settle, Tick
from runbreaker.schemas.errors import SetupError
from tests.support.ledger_workers import COST, KEY, ORG, LedgerWorkers
from tests.support.tools.broker import fresh_prefix
from tests.support.waiting import eventually_async

PASSWORD = "correct-horse"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("runbreaker.test")
    key = serialization.load_pem_private_key(server.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "broker").write_bytes(pkcs8 + server.cert_chain_pems[0].bytes())
    authority.cert_pem.write_to_path(folder / "ca")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca")
    client.cert_chain_pems[0].write_to_path(folder / "cert")
    client.private_key_pem.write_to_path(folder / "key")
    return folder


@pytest.fixture(scope="module")
def kafka(pems, tmp_path_factory):
    security = Security(pems / "broker", pems / "ca", "me", PASSWORD)
    properties = {"group.min.session.timeout.ms": 2000}
    kafka = LocalKafka(tmp_path_factory.mktemp("kafka"), security=security, properties=properties)
    kafka.start()
    yield kafka
    kafka.kill()


def sasl(kafka, pems, **changes):
    values = {
        "kafka": kafka.servers("SASL_SSL"),
        "topic_prefix": fresh_prefix(),
        "kafka_tls": True,
        "kafka_ca_file": pems / "ca",
        "kafka_sasl_mechanism": "SCRAM-SHA-512",
        "kafka_username": "me",
        "kafka_password": PASSWORD,
    }
    return KafkaSettings(**values | changes)


def mutual_tls(kafka, pems, **changes):
    values = {"kafka_ca_file": pems / "ca", "kafka_cert_file": pems / "cert", "kafka_key_file": pems / "key"}
    return KafkaSettings(kafka=kafka.servers("SSL"), topic_prefix=fresh_prefix(), kafka_tls=True, **values | changes)


async def kinds_until(feed, kind):
    kinds = []
    async with asyncio.timeout(120):
        while kind not in kinds:
            kinds += [receipt.kind for events in await feed.poll(0.1) for receipt in events.receipts]
    await feed.commit()
    return kinds


@pytest.mark.parametrize("secured", [sasl, mutual_tls])
async def test_migrate_worker_log_and_feed_all_work_secured(kafka, pems, tmp_path, secured):
    async with LedgerWorkers(secured(kafka, pems), tmp_path) as ledgers:
        worker = await ledgers.open()
        assert (await ledgers.call("run", COST)).outcome == "admitted"
        assert (await ledgers.call("run", COST)).code == "budget_exceeded"
        feed = KafkaFeed(ledgers.settings, "history")
        await feed.start()
        assert "tripped" in await kinds_until(feed, "refused")
        await feed.stop()
        assert PASSWORD not in worker.output


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
async def test_each_mechanism_takes_the_right_password_only(kafka, pems, mechanism):
    with pytest.raises(SetupError, match="Run `runbreaker migrate` first"):
        await require_layout(sasl(kafka, pems, kafka_sasl_mechanism=mechanism))
    with pytest.raises(SetupError, match="SASL sign-in failed") as refused:
        await require_layout(sasl(kafka, pems, kafka_sasl_mechanism=mechanism, kafka_password="mistyped"))
    assert "mistyped" not in str(refused.value)


def token(seconds):
    parts = {"alg": "none"}, {"sub": "me", "iat": time.time() - 600, "exp": time.time() + seconds}
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


async def test_every_client_signs_in_with_a_token_from_an_oauth_server(kafka, pems, tmp_path):
    async def grant(request):
        asked = dict(await request.post()), request.headers["Authorization"]
        if asked != ({"grant_type": "client_credentials", "scope": "kafka"}, encode_basic_auth("me", PASSWORD)):
            return web.Response(status=401)
        return web.json_response({"access_token": token(600), "expires_in": "600"})

    async with RawTestServer(grant) as server:
        oauth = {"kafka_oauth_url": str(server.make_url("/token")), "kafka_oauth_scope": "kafka"}
        oauth |= {"kafka_sasl_mechanism": "OAUTHBEARER", "kafka_oauth_extensions": "logicalCluster=lkc-1,pool=p"}
        with pytest.raises(SetupError, match="RUNBREAKER_KAFKA_OAUTH_URL answered 401"):
            await require_layout(sasl(kafka, pems, **oauth, kafka_password="mistyped"))
        async with LedgerWorkers(sasl(kafka, pems, **oauth), tmp_path) as ledgers:
            await ledgers.open()
            assert (await ledgers.call("run")).outcome == "admitted"


async def test_a_token_in_a_file_is_read_again_at_each_connection(kafka, pems, tmp_path):
    (file := tmp_path / "token").write_text(token(-300))
    no_account = {"kafka_username": None, "kafka_password": None}
    settings = sasl(kafka, pems, kafka_sasl_mechanism="OAUTHBEARER", kafka_oauth_token_file=file, **no_account)
    with pytest.raises(SetupError, match="trusts this OAuth token"):
        await require_layout(settings)
    file.write_text(f"{token(600)}\r\n", encoding="utf-8-sig")
    with pytest.raises(SetupError, match="Run `runbreaker migrate` first"):
        await require_layout(settings)


async def test_each_mistake_in_the_security_settings_is_named(kafka, pems):
    no_sasl = dict.fromkeys(["kafka_sasl_mechanism", "kafka_username", "kafka_password"])
    by_name = kafka.servers("SASL_SSL").replace("127.0.0.1", "localhost")
    for settings, message in [
        (sasl(kafka, pems, kafka_ca_file=pems / "other-ca"), "certificate is not trusted"),
        (sasl(kafka, pems).model_copy(update={"kafka": by_name}), "Hostname mismatch"),
        (sasl(kafka, pems, kafka_ca_file=pems / "key"), "not a readable PEM certificate"),
        (sasl(kafka, pems, kafka_tls=False, kafka_ca_file=None), "expects TLS"),
        (sasl(kafka, pems, **no_sasl), "SASL"),
        (mutual_tls(kafka, pems, kafka_cert_file=None, kafka_key_file=None), "a client certificate"),
        (mutual_tls(kafka, pems, kafka_key_file=pems / "ca"), "its unencrypted key"),
    ]:
        with pytest.raises(SetupError, match=message):
            await require_layout(settings)


async def test_a_worker_that_the_group_refuses_says_why(kafka, tmp_path):
    async with LedgerWorkers(KafkaSettings(kafka=kafka.bootstrap, topic_prefix=fresh_prefix()), tmp_path) as ledgers:
        status, log = await ledgers.start_worker(session_timeout_seconds=1).exit()
    assert status == 1
    assert "Exiting: Kafka refuses RUNBREAKER_SESSION_TIMEOUT_SECONDS" in log
    assert "Traceback" not in log


async def test_a_settlement_made_while_kafka_is_dead_is_charged_once_when_it_returns(kafka, tmp_path):
    async with LedgerWorkers(KafkaSettings(kafka=kafka.bootstrap, topic_prefix=fresh_prefix()), tmp_path) as ledgers:
        worker = await ledgers.open()
        log, feed = KafkaLog(ledgers.settings), KafkaFeed(ledgers.settings, "history")
        await log.start("other", 0, print)
        await feed.start()
        await kinds_until(feed, "key_created")
        admit = Admit(org_id=ORG, key_id=KEY, run=RunTerms("run"), quote=Quote(2 * COST))
        await ledgers.link.request(admit)

        kafka.kill()
        ledgers.link.end(Settle(counter=admit.counter, org_id=ORG, key_id=KEY, bill=Bill(COST)))
        with pytest.raises(LogUnavailableError):
            await log.append(0, Commands("other", 0, [Tick()]))
        with pytest.raises(LogUnavailableError):
            await log.refresh_directory()
        assert log.silent_for() > 5
        await asyncio.to_thread(kafka.start)
        if not worker.running:  # as its supervisor would
            ledgers.start_worker(worker.data)

        async def heard():
            return log.silent_for() < 2

        await eventually_async(heard)
        await log.refresh_directory()
        assert (await ledgers.call("run")).run_spent == COST
        served = [receipt for receipt in await ledgers.chain() if receipt.kind == "served"]
        assert [(receipt.cost, receipt.estimated) for receipt in served] == [(COST, False)] * 2
        await kinds_until(feed, "served")
        await asyncio.gather(log.stop(), feed.stop())


async def test_the_check_at_a_start_passes_over_a_dead_broker_that_kafka_still_lists(tmp_path):
    kafka = LocalKafka(tmp_path, brokers=3, properties={"broker.session.timeout.ms": 600_000})
    kafka.start()
    try:
        kafka.brokers[0].kill()
        async with administer(KafkaSettings(kafka=kafka.bootstrap)) as admin:
            assert [await partition_counts(admin) for _ in range(50)] == [{}] * 50
    finally:
        kafka.kill()
