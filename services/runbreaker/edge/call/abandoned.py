"""Whether to read on in a stream that its caller has left.

Reading on pays for whatever more the model writes. So it is done only where no estimate would be good, and briefly
unless much depends on the usage. Leaving once is a Ctrl-C, and gets the benefit of the doubt. An agent that leaves
every stream must not be charged low guesses for ever.
"""

from math import inf
from typing import Final, Literal, NamedTuple

from runbreaker.metering.meters.meter import Meter
from runbreaker.metering.pricing.estimates import AIM
from runbreaker.metering.request import PricedRequest
from runbreaker.schemas.commands import Admit

BRIEF_SECONDS: Final = 5.0
LONG_SECONDS: Final = 120.0
_MOST_REMEMBERED: Final = 10_000

# How long the input kept at the provider is, whether the input was cached, and whether the output ended at the close.
_Doubt = Literal["input", "cache", "output"]


class Patience(NamedTuple):
    """Reading ends after so long, after so long a silence, or once the call is seen to cost more than this."""

    seconds: float
    silence: float
    cost: int | None = None


class AbandonedStreams:
    def __init__(self) -> None:
        # Each is a doubt and the run or key that has had the benefit of it, oldest first.
        self._trusted: dict[tuple[str, ...], None] = {}

    def patience(self, admit: Admit, request: PricedRequest, meter: Meter | None) -> Patience | None:
        """None if the stream should be cancelled now. There is no meter until the reply begins."""
        if request.runs_on:
            return Patience(inf, inf)
        if request.may_run_on and self._is_again("output", admit.org_id, admit.key_id):
            return Patience(inf, BRIEF_SECONDS if meter else LONG_SECONDS)
        # Each call that was seen to read the cache vouches for one that was not seen.
        like = request.cached_like
        doubts_cache = like is not None and self._is_again("cache", *_caller_of(admit), repr(like))
        if doubts_cache:
            request.doubt_cache()
        if request.input_unknown and not (meter and meter.knows_input):
            seconds = LONG_SECONDS if self._is_again("input", *_caller_of(admit)) else BRIEF_SECONDS
            return Patience(seconds, seconds)
        if doubts_cache or (meter and meter.overcharged):
            # An answer that runs on would cost more than its usage can save.
            spent, estimate = (meter.spent(), meter.bill().cost) if meter else (request.lost("").cost,) * 2
            return Patience(LONG_SECONDS, BRIEF_SECONDS, spent + estimate // AIM)
        if meter and (meter.answered or request.may_reason):
            return Patience(BRIEF_SECONDS, BRIEF_SECONDS)
        return None

    def ended(self, admit: Admit, request: PricedRequest, meter: Meter | None) -> None:
        if request.input_unknown and meter and meter.knows_input:
            self._trusted.pop(("input", *_caller_of(admit)), None)

    def _is_again(self, doubt: _Doubt, *whose: str) -> bool:
        again = (doubt, *whose) in self._trusted
        self._trusted[doubt, *whose] = None
        if len(self._trusted) > _MOST_REMEMBERED:
            del self._trusted[next(iter(self._trusted))]
        return again


def _caller_of(admit: Admit) -> tuple[str, str]:
    return admit.org_id, admit.run.id or admit.key_id
