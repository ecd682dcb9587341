"""What an admitted call is charged. However the call ends, the ledger is told exactly once."""

import logging
from collections.abc import Mapping
from typing import Final

from msgspec.structs import replace

from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.call.progress import ProgressReports
from runbreaker.edge.telemetry.metrics import Metrics, Outcome
from runbreaker.edge.upstream.upstreams import Upload
from runbreaker.log.link import Link
from runbreaker.metering.meters.meter import Meter
from runbreaker.metering.pricing.billing import printable
from runbreaker.metering.request import PricedRequest
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.codec import check
from runbreaker.schemas.commands import Bill, Defer, Settle

BACKGROUND_SECONDS: Final = 7200
# A response that may wait for a discount is held for that long too.
_WINDOW_SECONDS: Final = {"": 0, "2h": 7200, "8h": 28_800}
_REQUEST_ID_HEADERS: Final = ("x-request-id", "request-id", "x-generation-id", "x-amzn-requestid", "apim-request-id")

_CODES: Final[dict[Outcome, str]] = {
    "served": "",
    "provider_error": "provider_error",
    "broken": "reply_broken",
    "hung_up": "caller_hung_up",
    "unreachable": "upstream_unreachable",
    "invalid": "invalid_body",
}

logger = logging.getLogger(__name__)


class Settlement:
    """The relay sets `upload` and `meter`, and calls `answered`, as the call gets that far; they decide its charge."""

    __slots__ = (
        "_call",
        "_caller",
        "_link",
        "_metrics",
        "_verdict",
        "closed",
        "cost",
        "meter",
        "reports",
        "status",
        "upload",
    )

    def __init__(self, link: Link, metrics: Metrics, caller: Caller, call: PricedRequest, verdict: Verdict) -> None:
        self._link = link
        self._metrics = metrics
        self._caller = caller
        self._call = call
        self._verdict = verdict
        self.upload: Upload | None = None
        self.status = 0
        self.meter: Meter | None = None
        self.closed = False
        self.cost: int | None = None
        self.reports = ProgressReports(link, caller.key.org_id, verdict, self._forecast)

    def answered(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        for name in _REQUEST_ID_HEADERS:
            if request_id := headers.get(name):
                self.reports.request_id = printable(request_id)
                break

    async def settle(self, outcome: Outcome) -> None:
        """Where the hold does not cover the gap, the log has the settlement before the caller can call again."""
        ending = self._ending(outcome)
        verdict = self._verdict
        # A background response may be fetched through another edge at once.
        if isinstance(ending, Defer) or (self._caller.limited and (verdict.loose or ending.bill.cost > verdict.hold)):
            await self._link.end_and_wait(ending)
        else:
            self._link.end(ending)

    async def settle_stream(self) -> None:
        assert self.meter is not None
        await self.settle("served" if self.meter.done or self.meter.finished else "broken")

    def close(self, outcome: Outcome) -> None:
        """Settle without waiting, unless that has been done."""
        if not self.closed:
            self._link.end(self._ending(outcome))

    def _ending(self, outcome: Outcome) -> Settle | Defer:
        ending = self._priced(outcome)
        if self._caller.notes:
            self._caller.notes.complete(ending)
        return ending

    def _priced(self, outcome: Outcome) -> Settle | Defer:
        assert not self.closed
        self.closed = True
        self.reports.stop()
        self._metrics.calls[outcome] += 1
        counter, key = self._verdict.counter, self._caller.key
        try:
            if self.meter is not None and self.meter.pending_id:
                call = self._call
                ttl = BACKGROUND_SECONDS + _WINDOW_SECONDS[call.window]
                defer = Defer(counter=counter, org_id=key.org_id, response_id=self.meter.pending_id, ttl=ttl)
                defer.model, defer.tier = call.model, call.window
                check(defer)
                return defer
            check(bill := self._bill(_CODES[outcome]))
        except Exception:
            # A fault of ours must neither leave the hold in place nor make the call free.
            logger.exception("Call %s could not be priced and is charged its hold", self._verdict.call_id)
            bill = Bill(self._verdict.hold, estimated=True, model=self._call.model, code="internal_error")
        request_id = self.reports.request_id or (self.meter.reply_id if self.meter is not None else "")
        bill = replace(bill, provider_request_id=request_id, duration_ms=self.reports.duration_ms)
        self.cost = bill.cost
        self._metrics.spend += bill.cost
        self._metrics.estimated += bill.estimated
        return Settle(counter=counter, org_id=key.org_id, key_id=key.id, tags=self._caller.tags, bill=bill)

    def _forecast(self) -> int:
        # A plain reply's meter knows nothing until the reply is whole.
        return self.meter.forecast() if self.meter is not None and self.meter.streamed else self._call.forecast()

    def _bill(self, code: str) -> Bill:
        if self.meter is not None:
            return self.meter.bill(code)
        if self.status >= 300:
            return self._call.unbilled(f"provider_{self.status}")
        if self.status or (self.upload is not None and self.upload.left):
            return self._call.lost(code)
        return self._call.unbilled(code)
