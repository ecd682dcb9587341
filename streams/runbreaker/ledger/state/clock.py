"""The ledger's time. It follows the log's timestamps and never runs backwards.

Expiry is for good, so a leap ahead that the writer's own steady clock contradicts is believed only once it has lasted.
If the log's time then falls back, the ledger's goes on at half speed until the two meet.
"""

from typing import Final

from runbreaker.ledger.state.rows import Head

MAX_AGEING: Final = 2000  # for one record, so that an outage of the log lapses no lease and no hold
SLACK: Final = 10_000  # clocks may differ by this much
DOUBT: Final = 30_000


def advance(head: Head, stamp: int, witness: int) -> str:
    """Move `now` and `aged` for a record with this timestamp. Returns what an operator should hear of, if anything."""
    time, warning = (stamp, "") if head.level == 1 else _judge(head, stamp, witness)
    if time > head.now:
        head.aged += min(time - head.now, MAX_AGEING)
        head.now = time
    return warning


def in_log_time(head: Head, due: int) -> int:
    """The timestamp at which the ledger's time will reach `due`."""
    return min(due, head.stamp + 2 * (due - head.now)) if head.level > 1 and head.now - head.stamp > SLACK else due


def _judge(head: Head, stamp: int, witness: int) -> tuple[int, str]:
    step, warning = stamp - head.stamp, ""
    contradicted = stamp - witness > SLACK if witness else bool(head.doubted_since)
    if step > SLACK and contradicted:
        # Two leaps with no record between them are not one that has lasted.
        if not (head.doubted_since and 0 <= stamp - head.doubted_since < 2 * DOUBT):
            head.doubted_since = stamp
            warning = f"The log's clock leapt {step // 1000:,} s ahead. Going by the writers' clocks until that lasts."
        if stamp - head.doubted_since < DOUBT:
            return _follow(head, max(witness, head.stamp)), warning
        warning = f"The log's clock has stayed ahead for {DOUBT // 1000} s, and is now believed."
    elif step < -SLACK:
        warning = f"The log's clock fell back {-step // 1000:,} s. Time passes at half speed until it has caught up."
    head.doubted_since = 0
    return _follow(head, stamp), warning


def _follow(head: Head, stamp: int) -> int:
    half_step = stamp // 2 - head.stamp // 2  # records a millisecond apart must not all round down to nothing
    head.stamp = stamp
    return head.now + max(half_step, 0) if head.now - stamp > SLACK else stamp
