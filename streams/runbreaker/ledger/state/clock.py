"""The ledger's time. It follows the log's timestamps and never runs backwards.

An expiry cannot be undone. So if the log's time leaps ahead and the writer's clock does not, the ledger waits to see.
If the log's time then falls back, the ledger's goes on at half speed until the two meet.
"""

from typing import Final

from runbreaker.ledger.state.rows import Head

MAX_AGEING: Final = 2000  # for one record, so that an outage of the log lapses no lease and no hold
SLACK: Final = 10_000  # clocks may differ by this much
DOUBT: Final = 30_000


def advance(head: Head, stamp: int, writer_clock: int) -> str:
    """Move `now` and `aged` for a record with this timestamp. Returns what an operator should hear of, if anything."""
    time, warning = _judge(head, stamp, writer_clock) if head.rules.clock_doubts_leaps else (stamp, "")
    if time > head.now:
        head.aged += min(time - head.now, MAX_AGEING)
        head.now = time
    return warning


def in_log_time(head: Head, due: int) -> int:
    """The timestamp at which the ledger's time will reach `due`."""
    at_half_speed = head.rules.clock_doubts_leaps and head.now - head.stamp > SLACK
    return min(due, head.stamp + 2 * (due - head.now)) if at_half_speed else due


def _judge(head: Head, stamp: int, writer_clock: int) -> tuple[int, str]:
    step, warning = stamp - head.stamp, ""
    contradicted = stamp - writer_clock > SLACK if writer_clock else bool(head.doubted_since)
    if step > SLACK and contradicted:
        # Two leaps with no record between them are not one that has lasted.
        if not (head.doubted_since and 0 <= stamp - head.doubted_since < 2 * DOUBT):
            head.doubted_since = stamp
            warning = f"The log's clock leapt {step // 1000:,} s ahead. Going by the writers' clocks until that lasts."
        if stamp - head.doubted_since < DOUBT:
            return _follow(head, max(writer_clock, head.stamp)), warning
        warning = f"The log's clock has stayed ahead for {DOUBT // 1000} s, and is now believed."
    elif step < -SLACK:
        warning = f"The log's clock fell back {-step // 1000:,} s. Time passes at half speed until it has caught up."
    head.doubted_since = 0
    return _follow(head, stamp), warning


def _follow(head: Head, stamp: int) -> int:
    half_step = stamp // 2 - head.stamp // 2  # records a millisecond apart must not all round down to nothing
    head.stamp = stamp
    return head.now + max(half_step, 0) if head.now - stamp > SLACK else stamp
