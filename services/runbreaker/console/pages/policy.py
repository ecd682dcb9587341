"""The run policy, and the organization's own prices."""

from typing import Final

from aiohttp import web

from runbreaker.console.actions import policy, prices
from runbreaker.console.inputs import Form
from runbreaker.console.pages.display import plain
from runbreaker.console.pages.forms import Typed
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.schemas.zones import zone_names

_RATES: Final = tuple(prices.Rates.model_fields)
_FALLBACK: Final = "fallback_price."


async def policy_page(visit: Visit) -> web.Response:
    if visit.posted:
        with visit.form:
            change = _edits(visit.form)
            await policy.change_policy(visit.session, change)
            return visit.done("/policy", "The policy is saved." if change else "Nothing was changed.")
    now = await policy.get_policy(visit.session)
    values = {name: plain(value) if name.endswith("_usd") else str(value) for name, value in now}
    values["warn_at"] = ", ".join(f"{share:f}".rstrip("0").rstrip(".") for share in now.warn_at)
    del values["fallback_price"]
    values |= {_FALLBACK + name: text for name, text in _rate_texts(now.fallback_price).items()}
    return visit.render(
        "policy.html",
        values=values,
        zones=sorted(zone_names()),
        prices=sorted(visit.org.prices.items()),
        editor=visit.may(policy.change_policy),
    )


async def price_page(visit: Visit) -> web.Response:
    """Sets a new price, or changes the one that the address names."""
    model = visit.query("model")
    if visit.posted:
        with visit.form:
            await prices.set_price(visit.session, model or visit.form["model"], visit.form.given(*_RATES))
            return visit.done("/policy", "The price is set.")
    price = visit.org.prices.get(model)
    return visit.render("price.html", model=model, values=_rate_texts(prices.Rates.of(price) if price else None))


async def remove_price_page(visit: Visit) -> web.Response:
    price = await prices.get_price(visit.session, visit.query("model"))
    return await visit.confirm(
        lambda: prices.remove_price(visit.session, price.model),
        question=f"Remove the price of {price.model}?",
        consequence="The built-in price applies again. If there is none, the model is treated as not priced.",
        verb="Remove price",
        back="/policy",
        done="The price is removed.",
    )


def _edits(form: Typed) -> Form:
    """Only what differs from the page as it was loaded, so that saving does not undo someone else's change."""

    def edited(name: str) -> bool:
        return name in form.values and form[name] != form.values.get(f"was.{name}")

    change = Form({name: form[name] for name in policy.Policy.model_fields if edited(name)})
    if "warn_at" in change:
        change["warn_at"] = form.items("warn_at")
    if any(edited(_FALLBACK + name) for name in _RATES):
        change["fallback_price"] = {name: form[_FALLBACK + name] for name in _RATES if form[_FALLBACK + name]} or None
    return change


def _rate_texts(rates: prices.Rates | None) -> dict[str, str]:
    return dict.fromkeys(_RATES, "") | {name: plain(rate) for name, rate in rates or () if rate is not None}


ROUTES = [
    PageRoute("/policy", policy_page, policy.change_policy),
    PageRoute("/prices", price_page, prices.set_price, form_only=True),
    PageRoute("/prices/remove", remove_price_page, prices.remove_price, form_only=True),
]
