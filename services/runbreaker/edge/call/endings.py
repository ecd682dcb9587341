"""Every way in which an admitted call can end, and what it is charged for each."""

from enum import Enum, auto
from typing import Final

from runbreaker.edge.telemetry.metrics import Outcome
from runbreaker.metering.meters.meter import Meter
from runbreaker.metering.request import PricedRequest
from runbreaker.schemas.commands import Bill, Defer

_BACKGROUND_SECONDS: Final = 7200
# A response that may wait for a discount is held for that long too.
_WINDOW_SECONDS: Final = {"": 0, "2h": 7200, "8h": 28_800}


class Charge(Enum):
    NOTHING = auto()
    USED = auto()
    """The usage that the reply gave, or else an estimate that errs high. Nothing if the request never left."""
    GUESS = auto()
    """What was last reported to the ledger, and at least the quote's estimate or the hold, whichever is less."""


class Ending(Enum):
    """Each has its label in the metrics, its code on the receipt, and its charge.

    A call that is refused, or whose caller leaves while it waits, was never admitted and costs nothing. A background
    response keeps its hold, however its request ends, until the provider has finished it.
    """

    SERVED = "served", "", Charge.USED
    PROVIDER_ERROR = "provider_error", "provider_{status}", Charge.NOTHING  # but Azure bills some errors
    UNREACHABLE = "unreachable", "upstream_unreachable", Charge.USED  # no reply began
    BROKEN = "broken", "reply_broken", Charge.USED  # the reply broke off or fell silent, or the edge stopped
    HUNG_UP = "hung_up", "caller_hung_up", Charge.USED  # the caller left a stream, or stopped reading it
    CUT = "cut", "cut", Charge.USED  # a stream met its line, a member's stop, or a silent ledger
    REPEATED = "repeated", "repeated", Charge.USED  # a plain reply met a limit that we added, so it is made again
    INVALID = "invalid", "invalid_body", Charge.NOTHING  # the body could not be given its output limit
    FAULT = "broken", "internal_error", Charge.GUESS  # a fault of ours must not make a call free

    def __init__(self, outcome: Outcome, code: str, charge: Charge) -> None:
        self.outcome = outcome
        self.code = code
        self.charge = charge

    def bill(self, request: PricedRequest, guess: int, sent: bool, status: int, reply: Meter | bytes) -> Bill:
        """`sent` and `status` say how far the call got. `reply` is its meter, or else the body of an error."""
        if self.charge is Charge.GUESS:
            return Bill(guess, estimated=True, model=request.model, code=self.code)
        if isinstance(reply, Meter):
            return reply.bill(self.code)
        if status >= 300:  # whatever happened to the error's body
            return request.failed(status, reply)
        return (
            request.lost(self.code) if self.charge is Charge.USED and (sent or status) else request.unbilled(self.code)
        )


def deferral(request: PricedRequest, org_id: str, counter: int, response_id: str) -> Defer:
    """Keeps the hold of a background response."""
    ttl = _BACKGROUND_SECONDS + _WINDOW_SECONDS[request.window]
    return Defer(
        counter=counter, org_id=org_id, response_id=response_id, ttl=ttl, model=request.model, tier=request.window
    )
