"""Holds and estimates, and the form that sets what one of them really cost."""

from contextlib import suppress
from typing import Final

from aiohttp import web

from runbreaker.console.actions import corrections, runs
from runbreaker.console.display import exact
from runbreaker.console.errors import ConsoleError
from runbreaker.console.inputs import Form, parse
from runbreaker.console.links import url
from runbreaker.console.pages.base.visit import PageRoute, Visit
from runbreaker.console.pages.runs import sentences
from runbreaker.history.queries.calls import Charge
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
            body = visit.form.given("cost_usd")
            await _warn_of_trips(visit, call_id, parse(corrections.NewCost, body).cost_usd)
            made = await corrections.correct_call(visit.session, call_id, body)
            return visit.done(back, f"The cost is corrected to {exact(made.cost_usd)}.")
    try:
        call = await corrections.find_call(visit.session, call_id)
    except ConsoleError as error:
        if error.status != 503:
            raise
        call = None  # the form is still worth showing: the one that is away may not be needed
    hold, charge = (call, None) if isinstance(call, HoldRow) else (None, call)
    return visit.render("runs/correction.html", hold=hold, charge=charge, why=sentences.why_estimated, back=back)


async def _warn_of_trips(visit: Visit, call_id: str, cost: int) -> None:
    """A slip of the decimal point would close a run, and correcting the slip would not reopen it."""
    reached: list[str] = []
    with suppress(ConsoleError):  # the correction itself says what is wrong or away
        call = await corrections.find_call(visit.session, call_id)
        run_id, more = (
            (call.first.run_id, cost - call.cost) if isinstance(call, Charge) else (call and call.run_id, cost)
        )
        if run_id and more > 0:
            run = await runs.run_row(visit.session, run_id)
            lineage = [run, *(await visit.session.inspect(run_ids=run.ancestors)).runs]
            at_risk = (each for each in lineage if each.state == "open" and each.at_line == "trip")
            reached = [each.id for each in at_risk if each.spent + more >= each.budget]
    if reached:
        warning = f"A cost of {exact(cost)} uses up the budget of {', '.join(reached)}, which then trips for good."
        visit.form.warn_once(str(cost), f"Nothing is saved yet. {warning} Send it again to go ahead.")


ROUTES = [
    PageRoute("/holds", holds_page, developer=True),
    PageRoute("/estimates", estimates_page, developer=True),
    PageRoute("/run/correct", correction_page, corrections.correct_call, form_only=True),
]
