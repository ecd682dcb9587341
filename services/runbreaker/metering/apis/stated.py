"""The cost that a reply states beside its tokens, in each service's own way."""

from decimal import ROUND_CEILING, Decimal
from typing import Final

import msgspec
from msgspec import Raw, Struct

from runbreaker.metering.wire.body import UNREADABLE
from runbreaker.schemas.money import DOLLAR, MAX_AMOUNT

_A_TICK: Final = Decimal("0.1")  # of a nano-dollar


class _Parts(Struct, gc=False):
    total_cost: Decimal | None = None
    upstream_inference_cost: Decimal | None = None


_decode: Final = msgspec.json.Decoder(Decimal | _Parts | None).decode


class Stated(Struct, kw_only=True, gc=False):
    """The fields of a usage object that state a cost. They stay undecoded, so that an odd one hides no tokens."""

    cost: Raw = Raw()  # a number from OpenRouter, and an object from Perplexity
    cost_in_usd_ticks: Raw = Raw()  # xAI
    estimated_cost: Raw = Raw()  # DeepInfra
    is_byok: Raw = Raw()
    cost_details: Raw = Raw()

    def stated(self) -> int:
        """In nano-dollars, or 0 if none is stated."""
        if not (self.cost or self.cost_in_usd_ticks or self.estimated_cost):
            return 0
        nanos = _number(self.cost_in_usd_ticks) * _A_TICK or _number(self.cost or self.estimated_cost) * DOLLAR
        if bytes(self.is_byok) == b"true":
            # With the account's own key at the model's provider, cost is only the router's fee.
            behind = _number(self.cost_details, "upstream_inference_cost")
            nanos = nanos + behind * DOLLAR if behind else behind
        # The services work in floats, whose last digits must not round a whole nano-dollar up.
        return min(int(round(nanos, 3).to_integral_value(ROUND_CEILING)), MAX_AMOUNT)


def _number(value: Raw, part: str = "total_cost") -> Decimal:
    try:
        found = _decode(value) if value else None
    except (*UNREADABLE, ArithmeticError):
        found = None
    number: Decimal | None = getattr(found, part) if isinstance(found, _Parts) else found
    return number if number is not None and number.is_finite() and 0 < number < MAX_AMOUNT else Decimal(0)
