"""A sample of real agents' runs. benchmarks/recorded_runs.py replays them all."""

import statistics

import pytest

from tests.support.agents.recorded_runs import RUNS, bill_of, read_runs, replay, start_edge

pytestmark = pytest.mark.skipif(not RUNS.exists(), reason="the recorded runs are not in ../shared/cases")


async def test_runs_cost_what_was_billed_and_little_more_if_every_tenth_call_is_left(gateway):
    await start_edge(gateway)
    runs = read_runs()[::36]
    assert [await replay(gateway, run) for run in runs] == [bill_of(run) for run in runs]
    assert 1 <= statistics.median([await replay(gateway, run, leave_every=10) / bill_of(run) for run in runs]) <= 1.3
