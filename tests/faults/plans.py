"""Which faults each deployment gets, and how many of each."""

from tests.faults.on_kafka import OnKafka, OnThreeBrokers, Unnoticed
from tests.faults.on_up import OnUp

STAGES = {"kafka": OnKafka, "three-brokers": OnThreeBrokers, "unnoticed": Unnoticed, "up": OnUp}

LONG = {
    "kafka": {
        "kill_worker": 7,
        "kill_every_worker": 3,
        "wipe_worker": 4,
        "terminate_worker": 3,
        "freeze_worker": 5,
        "rebalance": 5,
        "roll_workers": 1,
        "cut_off_worker": 4,
        "full_disk_under_worker": 3,
        "cut_off_edge": 6,
        "cut_off_console": 4,
        "slow_network": 8,
        "drop_idle_connections": 10,
        "step_kafkas_clock": 4,
        "kill_edge": 14,
        "terminate_edge": 4,
        "freeze_edge": 6,
        "freeze_edge_past_its_lease": 1,
        "kill_console": 5,
        "terminate_console": 3,
        "kill_between_insert_and_commit": 7,
        "lose_an_inserts_answer": 6,
        "clickhouse_away": 6,
        "poison": 12,
        "restart_kafka": 2,
        "kill_kafka": 2,
        "full_disk_under_kafka": 2,
        "power_cut": 5,
        "kafka_away_for_a_minute": 1,
    },
    "three-brokers": {
        "kill_leader": 4,
        "kill_kafka": 1,
        "kill_worker": 2,
        "wipe_worker": 1,
        "freeze_worker": 1,
        "rebalance": 1,
        "kill_edge": 4,
        "freeze_edge": 1,
        "drop_idle_connections": 2,
        "kill_between_insert_and_commit": 2,
        "clickhouse_away": 2,
        "poison": 3,
    },
    "unnoticed": {
        "kill_worker": 1,
        "freeze_worker": 1,
        "roll_workers": 1,
        "kill_leader": 2,
        "drop_idle_connections": 1,
    },
    "up": {
        "kill_up": 45,
        "power_cut": 50,
        "step_ups_clock": 4,
        "terminate_up": 8,
        "kill_ups_console": 10,
        "full_disk": 8,
        "kill_up_on_a_full_disk": 6,
    },
}

_SLOW = ("roll_workers", "freeze_edge_past_its_lease", "kafka_away_for_a_minute")
SHORT = {stage: {name: 1 for name in LONG[stage] if name not in _SLOW} for stage in ("kafka", "up")}
