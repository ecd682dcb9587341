"""Whether to read on in a stream that its caller has left.

Reading on pays for whatever more the model writes. So it is done only where no estimate would be good, and briefly
unless much depends on the usage.
"""

from math import inf
from typing import Final, NamedTuple

from runbreaker.metering.meters.meter import Meter
from runbreaker.metering.pricing.estimates import AIM
from runbreaker.metering.request import PricedRequest
from runbreaker.schemas.commands import Admit

BRIEF_SECONDS: Final = 5.0
LONG_SECONDS: Final = 120.0
_MOST_UNMEASURED: Final = 10_000


class Patience(NamedTuple):
    """Reading ends after so long, after so long a silence, or once the call is seen to cost more than this."""

    seconds: float
    silence: float
    cost: int | None = None


class AbandonedStreams:
    def __init__(self) -> None:
        # Callers whose input at the provider a brief read failed to measure, oldest first.
        self._unmeasured: dict[tuple[str, str], None] = {}

    def patience(self, admit: Admit, request: PricedRequest, meter: Meter | None) -> Patience | None:
        """None if the stream should be cancelled now. There is no meter until the reply begins."""
        if request.runs_on:  # the provider bills the whole reply even if the connection closes
            return Patience(inf, inf)
        if request.input_unknown and not (meter and meter.knows_input):
            # Once is a Ctrl-C. An agent that leaves every stream must not be charged guesses for ever.
            seconds = LONG_SECONDS if _caller_of(admit) in self._unmeasured else BRIEF_SECONDS
            self._unmeasured[_caller_of(admit)] = None
            if len(self._unmeasured) > _MOST_UNMEASURED:
                del self._unmeasured[next(iter(self._unmeasured))]
            return Patience(seconds, seconds)
        if meter and meter.overcharged:
            # An answer that runs on would cost more than its usage can save.
            return Patience(LONG_SECONDS, BRIEF_SECONDS, meter.spent() + meter.bill().cost // AIM)
        if meter and (meter.answered or request.may_reason):
            return Patience(BRIEF_SECONDS, BRIEF_SECONDS)
        return None

    def ended(self, admit: Admit, request: PricedRequest, meter: Meter | None) -> None:
        if request.input_unknown and meter and meter.knows_input:
            self._unmeasured.pop(_caller_of(admit), None)


def _caller_of(admit: Admit) -> tuple[str, str]:
    return admit.org_id, admit.run.id or admit.key_id
