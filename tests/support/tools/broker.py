"""The real Kafka broker that tests share. Without Java or Maven they fail and say how to install them; none skips."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infra.local.kafka import LocalKafka


@contextmanager
def running_broker(folder: Path) -> Iterator[str]:
    """Bootstrap servers: those in RUNBREAKER_TEST_KAFKA, or else a new broker's. Tests must not stop or harm it."""
    if servers := os.environ.get("RUNBREAKER_TEST_KAFKA"):
        yield servers
        return
    kafka = LocalKafka(folder)
    kafka.start()
    try:
        yield kafka.bootstrap
    finally:
        kafka.kill()


def fresh_prefix() -> str:
    """Keeps one test's topics apart from all others on the broker."""
    return f"test-{secrets.token_hex(4)}"
