"""The organization's own prices, which win over the built-in list."""

from runbreaker.console import views
from runbreaker.console.actions import action
from runbreaker.console.context import Session
from runbreaker.console.errors import not_found
from runbreaker.console.inputs import Data, Input, Name, RateUsd, parse
from runbreaker.console.paging import Page, page_in_memory
from runbreaker.schemas.commands import SetPrice
from runbreaker.schemas.directory import Price


class NewRates(Input):
    """Dollars for a million tokens."""

    input_per_mtok: RateUsd
    output_per_mtok: RateUsd
    cache_read_per_mtok: RateUsd | None = None
    cache_write_per_mtok: RateUsd | None = None
    cache_write_1h_per_mtok: RateUsd | None = None

    def price(self) -> Price:
        return Price(
            self.input_per_mtok,
            self.output_per_mtok,
            self.cache_read_per_mtok,
            self.cache_write_per_mtok,
            self.cache_write_1h_per_mtok,
        )


class _Model(Input):
    model: Name


@action("viewer")
async def list_prices(session: Session, query: Data) -> Page[views.Price]:
    """List the organization's own prices, by model."""
    return page_in_memory(session.org.prices.items(), query, lambda row: (0, row[0]), lambda row: _view(*row))


@action("viewer")
async def get_price(session: Session, model: str) -> views.Price:
    """Read the organization's own price for a model."""
    return _view(model, await session.find("price", session.org.prices, model))


@action("admin")
async def set_price(session: Session, model: str, body: Data) -> views.Price:
    """Set or replace the organization's own price for a model."""
    parse(_Model, {"model": model})
    price = parse(NewRates, body).price()
    await session.change(SetPrice(org_id=session.org_id, actor=session.member.id, model=model, price=price))
    return _view(model, price)


@action("admin")
async def remove_price(session: Session, model: str) -> views.Removed:
    """Remove the organization's own price for a model."""
    command = SetPrice(org_id=session.org_id, actor=session.member.id, model=model)
    await session.change(command, malformed=not_found("price"))
    return views.Removed(removed=True)


def _view(model: str, price: Price) -> views.Price:
    return views.Price(**dict(views.Rates.of(price)), model=model)
