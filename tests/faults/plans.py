"""Which faults each deployment gets, and how many of each."""

from tests.faults.on_kafka import OnKafka, OnThreeBrokers, Unnoticed
from tests.faults.on_up import OnUp

STAGES = {"kafka": OnKafka, "three-brokers": OnThreeBrokers, "unnoticed": Unnoticed, "up": OnUp}

LONG = {
    "kafka": {
        "kill_worker": 10,
        "kill_every_worker": 4,
        "wipe_worker": 7,
        "terminate_worker": 5,
        "freeze_worker": 9,
        "rebalance": 8,
        "roll_workers": 2,
        "cut_off_worker": 6,
        "full_disk_under_worker": 4,
        "cut_off_edge": 8,
        "cut_off_console": 4,
        "slow_network": 8,
        "step_kafkas_clock": 5,
        "kill_edge": 16,
        "terminate_edge": 7,
        "freeze_edge": 8,
        "freeze_edge_past_its_lease": 2,
        "kill_console": 5,
        "terminate_console": 4,
        "kill_between_insert_and_commit": 8,
        "lose_an_inserts_answer": 5,
        "clickhouse_away": 7,
        "poison": 14,
        "restart_kafka": 4,
        "kill_kafka": 4,
        "kafka_away_for_two_minutes": 1,
    },
    "three-brokers": {
        "kill_leader": 7,
        "kill_kafka": 1,
        "kill_worker": 3,
        "wipe_worker": 2,
        "freeze_worker": 2,
        "rebalance": 2,
        "kill_edge": 5,
        "freeze_edge": 2,
        "kill_between_insert_and_commit": 2,
        "clickhouse_away": 2,
        "poison": 4,
    },
    "unnoticed": {"kill_worker": 2, "freeze_worker": 2, "roll_workers": 1, "kill_leader": 3},
    "up": {
        "kill_up": 24,
        "step_ups_clock": 4,
        "terminate_up": 6,
        "kill_ups_console": 6,
        "full_disk": 8,
        "kill_up_on_a_full_disk": 6,
    },
}

_SLOW = ("roll_workers", "freeze_edge_past_its_lease", "kafka_away_for_two_minutes")
SHORT = {stage: {name: 1 for name in LONG[stage] if name not in _SLOW} for stage in ("kafka", "up")}
