"""A ledger worker's own settings."""

from pydantic import BaseModel, Field


class LedgerSettings(BaseModel, frozen=True):
    ledger_port: int = Field(
        0, ge=0, le=65535, description="Port of the worker's /healthz, /readyz and /metrics. 0 takes a free one."
    )
    session_timeout_seconds: float = Field(
        6,
        ge=1,
        le=300,
        description="How long Kafka waits for a silent worker before its partitions move. "
        "At least the brokers' group.min.session.timeout.ms.",
    )
    recovery_timeout_seconds: float = Field(
        300,
        ge=1,
        le=86_400,
        description="A worker exits when a rebalance or a restore makes no progress for this long.",
    )
    table_cache_mb: int = Field(
        4, ge=1, le=65_536, description="RocksDB's read cache for each table of each partition, in MiB."
    )
