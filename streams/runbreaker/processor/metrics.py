"""What a ledger worker reports on /metrics."""

from functools import partial
from typing import Final, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from runbreaker.schemas.fields import TripType

REGISTRY: Final = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

_counter = partial(Counter, namespace="runbreaker_ledger", registry=REGISTRY)
_gauge = partial(Gauge, namespace="runbreaker_ledger", registry=REGISTRY)
_histogram = partial(Histogram, namespace="runbreaker_ledger", registry=REGISTRY, buckets=_SECONDS)

LAG: Final = _gauge("lag_records", "Records in the command log that are not yet applied.", ["partition"])
CHECKPOINTED_AT: Final = _gauge("last_checkpoint_timestamp_seconds", "When the last checkpoint ended.", ["partition"])
RECORDS: Final = _counter("records", "Records applied, replays included.", ["partition"])
COMMANDS: Final = _counter("commands", "Commands applied, replays included.", ["partition"])
REJECTED: Final = _counter("rejected", "Records that held no command.", ["partition"])
FAILURES: Final = _counter("failures", "Times that a record raised, and stopped its partition.", ["partition"])
TRIPS: Final = _counter("trips", "Records published on the trips topic, repeats included.", ["type"])
PARTITIONS: Final = _gauge("partitions", "Partitions that this worker is serving.")
PARTITIONS_EXPECTED: Final = _gauge("partitions_expected", "Partitions that all workers together should be serving.")
RECOVERING: Final = _gauge("recovering", "1 during a rebalance or a restore.")
REBALANCES: Final = _counter("rebalances", "Assignments received.")
CHECKPOINT_SECONDS: Final = _histogram("checkpoint_seconds", "Time that a checkpoint took.")
RESTORE_SECONDS: Final = _histogram("restore_seconds", "Time from being given a partition to serving it.")
DELAY_SECONDS: Final = _histogram("delay_seconds", "Time from a record's append to its being applied.")

for _type in get_args(TripType):
    TRIPS.labels(_type)
