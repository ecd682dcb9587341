import pytest

from runbreaker.log.kafka.settings import KafkaSettings
from tests.kafka.bench import LedgerBench
from tests.support.broker import fresh_prefix


@pytest.fixture
def settings(broker):
    return KafkaSettings(kafka=broker, topic_prefix=fresh_prefix())


@pytest.fixture
async def bench(settings, tmp_path):
    async with LedgerBench(settings, tmp_path) as bench:
        yield bench
