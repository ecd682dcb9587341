"""Judges the product's promise by the provider's own bill, which the ledger never sees.

Take a limit as it stood at its last admission. Its bill so far, and the bills of the calls then in flight, pass its
line by at most the largest of those bills, and 2 s of each stream that could be cut. A run with learned holds has
twice its budget for a line, and a strict run has no allowance. No more is excused than this:

- A call that lapsed with its edge counts for what the ledger charged, if the provider billed more.
- A stream whose edge was out of touch for t > 1 s has 2t in place of 2 s: its report was late, and so was its cut.
- Money that no admission could refuse: charges, corrections, a tool's excess over its hold, and calls that began
  before the limit did. It counts from the next admission on.
- A cap that was changed is judged again from its next admission.
"""

from dataclasses import dataclass

from runbreaker.schemas.commands import Admit
from tests.simulation.auditor.state import SECOND, require

CUT_WITHIN = 2 * SECOND
STOP_WITHIN = 3 * SECOND


@dataclass(slots=True)
class Tally:
    """A limit since its last admission. `version` tells whether its cap has been changed since."""

    line: int
    version: int
    billed: int
    largest: int = 0
    streamed: int = 0


class Promise:
    """With no provider, as for a recording of real processes, it judges nothing."""

    def __init__(self, seen):
        self.provider, self._seen = None, seen

    def note_admission(self, org, limits):
        for limit in limits if self.provider else ():
            meter = limit.meter
            if limit.mode != "loose":
                meter.tally = Tally(limit.bound, org.version_of(limit), meter.spent + meter.unbooked)

    def note_raise(self, run):
        if run.tally:
            run.tally.line = max(run.tally.line, run.budget * (2 if run.holds == "learned" else 1))

    def note_stop(self, call):
        if self.provider:
            call.stopped_at = self.provider.now

    def note_correction(self, call, difference):
        """A member's word, or a lost call's late bill, replaces what was known of the call."""
        for meter in call.meters:
            meter.unbooked -= call.unbooked
            if meter.tally:
                meter.tally.billed += min(difference - call.unbooked, 0)
        call.unbooked = 0

    def judge_end(self, org, call, cost):
        """The ledger has booked the call at `cost`."""
        reply = self.provider and self.provider.replies.get(call.id)
        if not reply:
            billed = min(cost, call.most)
        elif call.lapsed:
            billed = min(cost, reply.bill)
        else:
            billed, call.unbooked = reply.bill, reply.bill - cost
            self._judge_stop(call, reply)
            for meter in call.meters if call.unbooked else ():
                meter.unbooked += call.unbooked
        for limit in call.governed_by:
            tally = limit.meter.tally
            if tally and tally.version == org.version_of(limit) and not limit.meter.forgotten:
                tally.billed += billed
                if type(call.request) is Admit and limit.mode == "line" and not call.request.batch:
                    tally.largest = max(tally.largest, billed)
                if reply and call.watched and not call.alone:
                    tally.streamed += reply.rate * max(CUT_WITHIN, 2 * reply.out_of_touch)
                self._judge_bill(limit, tally, call)

    def _judge_bill(self, limit, tally, call):
        if tally.billed > tally.line:
            self._seen[f"bill past the line of a {limit.scope}"] += 1
            within = tally.billed <= tally.line + tally.largest + tally.streamed
            require(within, "the bill passed its bound", limit.scope, limit.window, tally, limit.meter, call)

    def _judge_stop(self, call, reply):
        if call.stopped_at:
            self._seen["stream stopped"] += 1
            took = reply.closed_at - max(call.stopped_at, reply.began_at)
            require(took <= max(STOP_WITHIN, 2 * reply.out_of_touch), "a stop came late", took, reply, call)
