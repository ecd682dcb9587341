"""Which local tables a take-over may build on, on real RocksDB."""

import time

import pytest

from runbreaker.log.kafka.layout import TOMBSTONE_SECONDS, Layout
from runbreaker.processor.faust_internals import App
from runbreaker.processor.tables import LocalTables


@pytest.fixture
async def reopen(tmp_path):
    """A table that holds one row, and its changelog up to offset 10. The Faust app is never started."""
    app = App("test", tmp_path / "{braces}", {"bootstrap_servers": "127.0.0.1:1"}, print)
    app.conf.tabledir.mkdir(parents=True)
    faust_tables = {"live": app.Table("live")}
    tables = LocalTables(faust_tables, 0, Layout("ours", 1))
    assert tables.open("live", 0, 0) == 0
    tables.write("live", [(b"kept", b"1"), (b"deleted", b"2")])
    tables.write("live", [(b"deleted", None)], 10)
    tables.close()

    def reopen(installation="ours", first=0, end=20):
        tables = LocalTables(faust_tables, 0, Layout(installation, 1))
        found = tables.open("live", first, end), list(tables.scan("live"))
        tables.close()
        return found

    return reopen


async def test_a_sound_table_is_caught_up_from_where_it_stands(reopen):
    assert reopen() == reopen(end=10) == (10, [(b"kept", b"1")])


@pytest.mark.parametrize(("change", "start"), [({"installation": "other"}, 0), ({"end": 9}, 0), ({"first": 11}, 11)])
async def test_a_table_that_does_not_match_its_changelog_is_wiped(reopen, change, start):
    assert reopen(**change) == (start, [])


async def test_a_table_that_may_have_missed_deletions_is_wiped(reopen, monkeypatch):
    later = time.time() + TOMBSTONE_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert reopen() == (0, [])


async def test_a_damaged_table_is_wiped(reopen, tmp_path):
    (current,) = tmp_path.glob("{braces}/**/CURRENT")
    current.write_text("damaged")
    assert reopen() == (0, [])
