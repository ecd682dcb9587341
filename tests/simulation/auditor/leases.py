"""What the auditor knows of each sender: which of its commands are repeats, and how long it has been silent."""

from runbreaker.schemas.commands import Check
from tests.simulation.auditor.clock import MOST_AGING
from tests.simulation.auditor.state import SECOND, require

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


def judge_deadlines(org, leases, now, age):
    for call in list(org.calls.values()):
        if call.forsaken:
            if now > call.deadline:
                org.release(call)
        elif call.state == "timed":
            require(age <= call.deadline + MOST_AGING, "hold left behind", call)
        else:
            silence = age - leases[call.sender].heard_at
            require(silence <= LONGEST_LEASE, "hold left behind", call)
            require(call.state != "queued" or now <= call.deadline, "waiter starved", "its wait ran out", call)
            call.forsaken = type(call.request) is Check and silence >= SHORTEST_LEASE
