"""Giving a run more: raising it, and approvals."""

from aiohttp import web

from runbreaker.console.actions import budgets, runs
from runbreaker.console.display import exact
from runbreaker.console.errors import ConsoleError
from runbreaker.console.inputs import Form, parse
from runbreaker.console.links import url
from runbreaker.console.pages.base.visit import PageRoute, Visit
from runbreaker.console.pages.runs.standing import obstacle


async def raise_page(visit: Visit) -> web.Response:
    run = await runs.run_row(visit.session, visit.query("id"))
    back = url("/run", id=run.id)
    if visit.posted:
        with visit.form:
            body = visit.form.given("budget_usd")
            try:
                raised = await budgets.raise_run(visit.session, run.id, body)
            except ConsoleError as error:
                if error.status != 409:
                    raise
                raised = await runs.get_run(visit.session, run.id)  # the form may have been sent twice
                if (
                    raised.state != "open"
                    or raised.paused_at
                    or raised.budget_usd != parse(budgets.NewBudget, body).budget_usd
                ):
                    raise
            in_the_way = await obstacle(visit, await runs.run_row(visit.session, run.id))
            outlook = in_the_way or ("It goes on." if run.paused_at else "")
            return visit.done(back, f"The run's budget is now {exact(raised.budget_usd)}. {outlook}".strip())
    return visit.render("runs/raise.html", run=run, back=back)


async def approvals_page(visit: Visit) -> web.Response:
    """The form for the run that the address names, or else the pending approvals and the form for another."""
    run = await runs.run_row(visit.session, visit.query("id")) if visit.query("id") else None
    if visit.posted:
        with visit.form:
            approval = await budgets.approve(visit.session, visit.form.given("run_id", "budget_usd"))
            if approval.effect == "none":
                raise ConsoleError(409, "conflict", _effect(approval))
            back = "/approvals" if approval.run_budget_usd is None else url("/run", id=approval.run_id)
            return visit.done(back, _effect(approval))
    pending = await budgets.list_approvals(visit.session, Form(cursor=visit.query("cursor")))
    return visit.render("runs/approvals.html", run=run, pending=pending, editor=visit.may(budgets.approve))


async def withdraw_page(visit: Visit) -> web.Response:
    if visit.query("id") not in visit.org.approvals:
        await visit.session.context.refresh_directory()
    if (approval := visit.org.approvals.get(visit.query("id"))) is None:  # as after a second click, or Back
        raise ConsoleError(404, "not_found", "No approval is waiting for that run: it may be withdrawn or used.")
    return await visit.confirm(
        lambda: budgets.withdraw_approval(visit.session, approval.run_id),
        question=f"Withdraw the approval of {exact(approval.budget)} for {approval.run_id}?",
        consequence="If the run opens, the self-declare threshold applies to it as to any other.",
        verb="Withdraw",
        back="/approvals",
        done="The approval is withdrawn.",
    )


def _effect(approval: budgets.Approval) -> str:
    if approval.code == "within_threshold":
        return f"{approval.run_id} has not opened yet. {approval.reason}"
    if approval.run_budget_usd is None:
        return f"{approval.run_id} has not opened yet. If it does, it may declare up to {exact(approval.budget_usd)}."
    budget, reason = exact(approval.run_budget_usd), approval.reason or ""
    if approval.effect == "pending":
        return f"The run's budget is still {budget}, and will follow its parent's. {reason}"
    state = "The run's budget is now" if approval.effect == "raised" else "Nothing changed: the run's budget is still"
    return f"{state} {budget}. {reason}".strip()


ROUTES = [
    PageRoute("/run/raise", raise_page, budgets.raise_run, form_only=True),
    PageRoute("/approvals", approvals_page, budgets.approve),
    PageRoute("/approvals/withdraw", withdraw_page, budgets.withdraw_approval, form_only=True),
]
