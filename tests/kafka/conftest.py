import pytest

from runbreaker.log.kafka.settings import KafkaSettings
from tests.support.ledger_workers import LedgerWorkers
from tests.support.tools.broker import fresh_prefix


@pytest.fixture
def settings(broker):
    return KafkaSettings(kafka=broker, topic_prefix=fresh_prefix())


@pytest.fixture
async def ledgers(settings, tmp_path):
    async with LedgerWorkers(settings, tmp_path) as ledgers:
        yield ledgers
