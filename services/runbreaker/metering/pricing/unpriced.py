"""Prices a call afterwards, from the counts that its receipt kept while its model had no price."""

from collections.abc import Mapping

from runbreaker.metering.pricing.billing import Unpriced, unpriced_in
from runbreaker.metering.pricing.prices import names_for
from runbreaker.metering.pricing.tariff import flat_tariff
from runbreaker.metering.usage import Usage
from runbreaker.schemas.commands import Bill
from runbreaker.schemas.directory import Price
from runbreaker.schemas.money import MAX_AMOUNT, price_of


def cost_now(bill: Bill, upstream: str, own: Mapping[str, Price]) -> int | None:
    """The cost at the organization's own prices, or None if a model still has none."""
    counts = Usage("", "", bill.input_tokens, bill.output_tokens, bill.cache_read_tokens, bill.cache_write_tokens)
    millionths = 0
    # Older receipts kept only the four totals.
    for usage in unpriced_in(bill.pricing) or [Unpriced(bill.model, "", counts.units())]:
        names = names_for(usage.model) + names_for(bill.model)
        name = next((name for name in [f"{upstream}/{name}" for name in names] + names if name in own), None)
        if name is None:
            return None
        card = flat_tariff(name, "organization", own[name], None).card(usage.tier)
        millionths += sum(count * card[unit].nanos for unit, count in usage.units.items())
    return min(bill.cost + price_of(1, millionths), MAX_AMOUNT)
