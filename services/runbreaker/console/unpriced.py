"""Charges the calls that were served without a price, once their organization sets one for the model.

The work is found in the history and a repeated correction changes nothing, so a restart or an outage loses none.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Final

from msgspec import DecodeError

from runbreaker.console.context import Context
from runbreaker.history.clickhouse.database import HistoryUnavailableError
from runbreaker.history.queries.calls import Charge, unpriced
from runbreaker.log.interface import LogUnavailableError
from runbreaker.metering.pricing.unpriced import cost_now
from runbreaker.schemas.commands import Bill, Correct
from runbreaker.schemas.events import Receipt

_BATCH: Final = 200
_POLL_SECONDS: Final = 0.25
_RETRY_SECONDS: Final = 5.0

logger = logging.getLogger(__name__)


class UnpricedCharger:
    """Serves the organizations whose events this console stores."""

    def __init__(self, context: Context, owns: Callable[[str], bool]) -> None:
        self._context = context
        self._owns = owns
        self._up_to_date: set[str] = set()
        self._repriced: set[str] = set()  # the directory may not show their new price yet

    def on_stored(self, receipts: list[Receipt]) -> None:
        """A call that was under way when its price was set is stored later, so that is looked for too."""
        for receipt in receipts:
            if receipt.kind == "price_set":
                self._repriced.add(receipt.org_id)
            elif receipt.estimated and not receipt.cost and self._cost(receipt) is not None:
                self._up_to_date.discard(receipt.org_id)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            orgs = self._context.directory.orgs
            ours = {org_id for org_id, org in orgs.items() if org.prices and self._owns(org_id)} | self._repriced
            self._up_to_date = (self._up_to_date & ours) - self._repriced
            for org_id in ours - self._up_to_date:
                self._up_to_date.add(org_id)
                self._repriced.discard(org_id)
                try:
                    await self._charge(org_id)
                except Exception as error:  # ending here would leave calls uncharged in silence
                    outage = isinstance(error, HistoryUnavailableError | LogUnavailableError)
                    logger.warning("Unpriced calls of %s will be charged later: %s", org_id, error, exc_info=not outage)
                    self._repriced.add(org_id)
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _charge(self, org_id: str) -> None:
        after = 0
        while receipts := await unpriced(self._context.database, org_id, after, _BATCH):
            if not after:
                await self._context.log.refresh_directory()
            await asyncio.gather(*map(self._correct, receipts))
            after = receipts[-1].seq

    async def _correct(self, receipt: Receipt) -> None:
        """It names no actor: the member's change is the price, which has a receipt of its own."""
        if (cost := self._cost(receipt)) is None:
            return
        original = Charge(receipt, receipt, 0).original()
        command = Correct(org_id=receipt.org_id, actor="", call_id=receipt.call_id, cost=cost, original=original)
        if (done := await self._context.link.change(command)).error:
            logger.warning("The unpriced call %s could not be charged: %s", receipt.call_id, done.message)

    def _cost(self, receipt: Receipt) -> int | None:
        org = self._context.directory.orgs.get(receipt.org_id)
        if org is None or not org.prices or "model_not_priced" not in receipt.pricing:
            return None
        counts = receipt.input_tokens, receipt.output_tokens, receipt.cache_read_tokens, receipt.cache_write_tokens
        bill = Bill(0, True, receipt.model, *counts, pricing=receipt.pricing)
        try:
            return cost_now(bill, receipt.provider, org.prices)
        except DecodeError:  # one unreadable receipt must stop neither the sink nor the other charges
            return None
