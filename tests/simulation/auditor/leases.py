"""What the auditor knows of each sender: which of its commands are repeats, and how long it has been silent."""

from tests.simulation.auditor.state import SECOND

SHORTEST_LEASE = 5 * SECOND
LONGEST_LEASE = 60 * SECOND


class Lease:
    def __init__(self, age):
        self.renewed_at = self.heard_at = age
        self._beat = 0
        self._issued = 0
        self._open = set()
        self._seen = set()

    def is_new(self, counter):
        """True once for each counter, unless a heartbeat said first that it was over."""
        if counter in self._seen or (counter <= self._issued and counter not in self._open):
            return False
        self._seen.add(counter)
        return True

    def renew(self, heartbeat, age):
        """False for a heartbeat that a later one has overtaken."""
        if heartbeat.beat <= self._beat:
            return False
        self.renewed_at = age
        self._beat, self._issued, self._open = heartbeat.beat, heartbeat.issued, set(heartbeat.open)
        self._seen = {counter for counter in self._seen if counter > self._issued or counter in self._open}
        return True
