import os
import secrets

import pytest
import pytest_asyncio

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.migrations import migrate
from runbreaker.history.settings import HistorySettings
from tests.history.story import Story


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def database(tmp_path_factory):
    """The server named by RUNBREAKER_TEST_CLICKHOUSE, or chDB. A process can have only one chDB directory open."""
    dsn = os.environ.get("RUNBREAKER_TEST_CLICKHOUSE")
    settings = HistorySettings(clickhouse=dsn) if dsn else HistorySettings.embedded(tmp_path_factory.mktemp("data"))
    database = Database(settings)
    await migrate(database)
    yield database
    await database.close()


@pytest.fixture
def story():
    """A new organization, so that tests can share the tables."""
    return Story(f"org_{secrets.token_hex(6)}")
