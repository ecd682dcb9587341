"""A record that makes the ledger raise."""

import sys

from runbreaker.schemas.fields import partition_of
from tests.support.agents.agent import Agent
from tests.support.cluster import Cluster
from tests.support.processes import eventually

# A worker with a bug that one run's id brings out, for as long as a file exists.
BUGGY = """
import os
from runbreaker.cli.main import main
from runbreaker.ledger.machine import Ledger
from runbreaker.processor import app

def apply(ledger, record, time, sound=Ledger.apply):
    output = sound(ledger, record, time)
    assert "cursed" not in repr(record) or not os.path.exists({bug!r})
    return output

Ledger.apply, app._RETRY_SECONDS = apply, 1
main()
"""


def test_only_its_partition_stops_and_it_goes_on_once_the_cause_is_gone(tmp_path, broker, provider):
    (bug := tmp_path / "bug").touch()
    variables = {"RUNBREAKER_PARTITIONS": 2, "RUNBREAKER_LEDGER_WAIT_SECONDS": 2}
    cluster = Cluster(tmp_path, broker, provider.environment() | variables, edges=1, ledgers=1)
    [worker] = cluster.ledgers
    worker.command[:1] = sys.executable, "-c", BUGGY.format(bug=str(bug))
    with cluster:
        agents = {}
        while len(agents) < 2:
            org = cluster.new_org()
            agents[partition_of(org.id, 2)] = Agent(org, provider)
        agents[0].chat()

        assert agents[0].refused(run="cursed").status_code == 503
        eventually(lambda: worker.metric('ledger_failures_total{partition="0"}') >= 2)
        agents[1].chat()
        assert "Partition 0 has stopped at offset" in worker.output

        bug.unlink()
        eventually(lambda: agents[0].statuses(1) == [200])
        assert agents[0].org.run("r")["spent_usd"] == "0.021000"
        assert worker.running
