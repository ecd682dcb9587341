"""Judges the ledger's time against the log's timestamps and the writers' clocks."""

from tests.simulation.auditor.state import SECOND, require

MOST_AGING = 2 * SECOND  # by one record, so that an outage of the log lapses nothing
SLACK = 10 * SECOND
DOUBT = 30 * SECOND


class Clock:
    def __init__(self):
        self.now = self.age = self.believed = 0
        self._leapt_at = None
        self._fell_back = None  # the timestamp and the time since when the ledger has been ahead of the log

    def pass_to(self, now, stamp, witness, level, seen):
        """`witness` is the clock of the record's writer, or 0."""
        facts = f"from {self.now} to {now}", f"stamp {stamp}", f"writer's clock {witness}"
        require(now >= self.now, "time ran backwards", *facts)
        if level > 1 and self._doubts(stamp, witness):
            seen["doubted leap"] += 1
            stamp = max(witness, self.believed)
            require(now - self.now <= stamp - self.believed, "a leap of the clock was believed", *facts)
        if level > 1 and self.now - stamp > SLACK:
            seen["clock behind"] += 1
            since_stamp, since = self._fell_back if self._fell_back and self._fell_back[0] <= stamp else (stamp, now)
            require(now - since >= (stamp - since_stamp) // 2 - 1, "time stood still", *facts)
            require(now - self.now <= max(stamp - self.believed, 0), "wrong time", *facts)
            self._fell_back, self.believed = (since_stamp, since), stamp
        else:
            require(now == max(self.now, stamp), "wrong time", *facts)
            self._fell_back, self.believed = None, stamp
        self.age += min(now - self.now, MOST_AGING)
        self.now = now

    def _doubts(self, stamp, witness):
        contradicted = stamp - witness > SLACK if witness else self._leapt_at is not None
        if contradicted and stamp - self.believed > SLACK:
            if self._leapt_at is None or not 0 <= stamp - self._leapt_at < 2 * DOUBT:
                self._leapt_at = stamp
            if stamp - self._leapt_at < DOUBT:
                return True
        self._leapt_at = None
        return False
