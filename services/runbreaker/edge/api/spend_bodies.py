"""The JSON bodies of the routes for spend that is not a model call."""

from decimal import ROUND_CEILING, Decimal, InvalidOperation
from typing import Final, TypeVar

import msgspec
from aiohttp import web
from msgspec import Raw, Struct

from runbreaker.edge import refusals
from runbreaker.edge.http.bodies import read_body
from runbreaker.edge.http.traffic import Exchange
from runbreaker.schemas.fields import DEFAULT_HOLD_TTL, Name, Seconds
from runbreaker.schemas.money import DOLLAR, MAX_AMOUNT, parse_usd

MAX_SPEND_BODY: Final = 64 * 1024


class AmountBody(Struct, forbid_unknown_fields=True):
    amount_usd: Raw

    @property
    def amount(self) -> int:
        """Nano-dollars, from a string or a number. A number is read from its digits, never through a float."""
        text = bytes(self.amount_usd).decode(errors="replace")
        try:
            return parse_usd(_plain(text), decimals=9, most=MAX_AMOUNT)
        except ValueError as error:
            problem = f"amount_usd {error}, but was {refusals.quoted(text)}."
            raise refusals.INVALID_BODY(param="amount_usd", problem=problem) from None


class ChargeBody(AmountBody):
    label: Name | None = None


class HoldBody(ChargeBody):
    ttl_seconds: Seconds = DEFAULT_HOLD_TTL


Body = TypeVar("Body", bound=AmountBody)


async def read_spend(exchange: Exchange, shape: type[Body]) -> Body:
    body = await read_body(exchange, MAX_SPEND_BODY)
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        fields = ", ".join(shape.__struct_fields__)
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]
        raise refusals.INVALID_BODY(problem=f"The body must be a JSON object with {fields}: {cause}.") from None


def json_response(body: object, headers: dict[str, str] | None = None, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(body), headers=headers, content_type="application/json")


def _plain(json: str) -> str:
    """A JSON string's text, or a number as plain digits. Anything else is left for `parse_usd` to refuse."""
    if json.startswith('"'):
        return json[1:-1]
    try:
        dollars = min(Decimal(json), Decimal(MAX_AMOUNT))
        # The first rounding drops a float's noise, so that 0.1 + 0.2 is not charged as 0.300000001.
        dollars = round(dollars, 12).quantize(Decimal(1) / DOLLAR, ROUND_CEILING)
    except InvalidOperation:
        return json
    return f"{dollars:f}"
