"""Holds and estimates, and the form that sets what one of them really cost."""

from typing import Final

from aiohttp import web

from runbreaker.console.actions import corrections
from runbreaker.console.display import exact
from runbreaker.console.errors import ConsoleError
from runbreaker.console.inputs import Form
from runbreaker.console.links import url
from runbreaker.console.pages.base.visit import PageRoute, Visit
from runbreaker.console.pages.runs import sentences
from runbreaker.schemas.answers import HoldRow

_LISTS: Final = ("/holds", "/estimates")


async def holds_page(visit: Visit) -> web.Response:
    page = await corrections.list_holds(visit.session, Form(cursor=visit.query("cursor")))
    return visit.render("runs/holds.html", page=page, editor=visit.may(corrections.correct_call))


async def estimates_page(visit: Visit) -> web.Response:
    filters, page = visit.form.given("from", "to", "key_id"), None
    with visit.form:
        page = await corrections.estimated_charges(visit.session, Form(filters, cursor=visit.query("cursor")))
    return visit.render(
        "runs/estimates.html",
        page=page,
        filtered=bool(filters),
        why=sentences.why_estimated,
        editor=visit.may(corrections.correct_call),
    )


async def correction_page(visit: Visit) -> web.Response:
    call_id, back = visit.query("call"), visit.query("back")
    back = back if back in _LISTS else url("/run", id=visit.query("id")) if visit.query("id") else "/estimates"
    if visit.posted:
        with visit.form:
            made = await corrections.correct_call(visit.session, call_id, visit.form.given("cost_usd"))
            return visit.done(back, f"The cost is corrected to {exact(made.cost_usd)}.")
    try:
        call = await corrections.find_call(visit.session, call_id)
    except ConsoleError as error:
        if error.status != 503:
            raise
        call = None  # the form is still worth showing: the one that is away may not be needed
    hold, charge = (call, None) if isinstance(call, HoldRow) else (None, call)
    return visit.render("runs/correction.html", hold=hold, charge=charge, why=sentences.why_estimated, back=back)


ROUTES = [
    PageRoute("/holds", holds_page, developer=True),
    PageRoute("/estimates", estimates_page, developer=True),
    PageRoute("/run/correct", correction_page, corrections.correct_call, form_only=True),
]
