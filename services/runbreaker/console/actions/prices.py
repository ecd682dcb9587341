"""The organization's own prices, which win over the built-in list."""

from typing import Final

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.context import Session
from runbreaker.console.errors import not_found
from runbreaker.console.inputs import Data, Input, Name, RateUsd, parse
from runbreaker.console.paging import Page, Paging, page_in_memory
from runbreaker.console.views import Removed, Usd, View
from runbreaker.schemas import directory
from runbreaker.schemas.commands import SetPrice


class NewRates(Input):
    """Dollars for a million tokens."""

    input_per_mtok: RateUsd
    output_per_mtok: RateUsd
    cache_read_per_mtok: RateUsd | None = None
    cache_write_per_mtok: RateUsd | None = None
    cache_write_1h_per_mtok: RateUsd | None = None

    def price(self) -> directory.Price:
        return directory.Price(
            self.input_per_mtok,
            self.output_per_mtok,
            self.cache_read_per_mtok,
            self.cache_write_per_mtok,
            self.cache_write_1h_per_mtok,
        )


class _Model(Input):
    model: Name


class Rates(View):
    """Dollars for a million tokens."""

    input_per_mtok: Usd
    output_per_mtok: Usd
    cache_read_per_mtok: Usd | None
    cache_write_per_mtok: Usd | None
    cache_write_1h_per_mtok: Usd | None

    @classmethod
    def of(cls, price: directory.Price) -> "Rates":
        return cls(
            input_per_mtok=price.input,
            output_per_mtok=price.output,
            cache_read_per_mtok=price.cache_read,
            cache_write_per_mtok=price.cache_write,
            cache_write_1h_per_mtok=price.cache_write_1h,
        )


class Price(Rates):
    model: str


@action("viewer")
async def list_prices(session: Session, query: Data) -> Page[Price]:
    """List the organization's own prices, by model."""
    return page_in_memory(session.org.prices.items(), query, lambda row: (0, row[0]), lambda row: _view(*row))


@action("viewer")
async def get_price(session: Session, model: str) -> Price:
    """Read the organization's own price for a model."""
    return _view(model, await session.find("price", session.org.prices, model))


@action("admin")
async def set_price(session: Session, model: str, body: Data) -> Price:
    """Set or replace the organization's own price for a model."""
    parse(_Model, {"model": model})
    price = parse(NewRates, body).price()
    await session.change(SetPrice(org_id=session.org_id, actor=session.member.id, model=model, price=price))
    return _view(model, price)


@action("admin")
async def remove_price(session: Session, model: str) -> Removed:
    """Remove the organization's own price for a model."""
    command = SetPrice(org_id=session.org_id, actor=session.member.id, model=model)
    await session.change(command, malformed=not_found("price"))
    return Removed(removed=True)


def _view(model: str, price: directory.Price) -> Price:
    return Price(**dict(Rates.of(price)), model=model)


ENDPOINTS: Final = (
    Endpoint("GET", "/prices", list_prices, query=Paging),
    Endpoint("GET", "/prices/{model}", get_price),
    Endpoint("PUT", "/prices/{model}", set_price, body=NewRates),
    Endpoint("DELETE", "/prices/{model}", remove_price),
)
