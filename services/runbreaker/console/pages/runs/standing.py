"""How a run stands. A run that the ledger calls open may be paused, or refused because of its key or a run above it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from runbreaker.console.display import count, duration, exact, usd
from runbreaker.console.pages.base.visit import Visit
from runbreaker.console.pages.runs import sentences
from runbreaker.history.queries.runs import get_runs, opening_tags
from runbreaker.schemas.commands import Tag
from runbreaker.schemas.events import Receipt, RunRow


@dataclass(frozen=True)
class Standing:
    """above is the closed or paused run that holds this one up. key_ending is `revoked` or `expired`, if it is."""

    run: RunRow
    above: RunRow | None = None
    key_ending: str = ""
    advice: str = "Raise its budget to let it go on, or stop it."

    @property
    def word(self) -> str:
        if self.run.state != "open":
            return self.run.state
        if self.above and self.above.state != "open":
            return f"parent {self.above.state}"
        if self.key_ending:
            return f"key {self.key_ending}"
        return (
            "paused"
            if self.run.paused_at
            else "parent paused"
            if self.above
            else "idle"
            if self.run.idle_at
            else "open"
        )

    @property
    def is_over(self) -> bool:
        """No budget would let it go on."""
        return (
            self.run.state != "open" or bool(self.above and self.above.state != "open") or self.key_ending == "revoked"
        )

    @property
    def tone(self) -> str:
        return self.run.state if self.word == self.run.state else "warn" if "paused" in self.word else "plain"

    def verdict(self, closing: Receipt | None = None, stopped_by: str = "", refused: Receipt | None = None) -> str:
        """Why the run stopped, or that it has not. closing is the receipt that closed it, if the history has that."""
        run, above = self.run, self.above
        if run.state != "open":
            return _why_closed(run, closing, stopped_by) if closing else _closed(run)
        figures = sentences.run_figures(run.spent, run.budget)
        if above and above.state != "open":
            how = "was stopped" if above.state == "stopped" else above.state
            return f"This run's calls are refused because {above.id}, the run above it, {how}."
        if self.key_ending:
            ending = "was revoked" if self.key_ending == "revoked" else "has expired"
            return f"This run's key {ending}, so its calls are refused. It has spent {figures}."
        if run.paused_at:
            return f"This run is paused at {figures}. {self.advice}"
        if above:
            return f"This run's calls wait because {above.id}, the run above it, is paused."
        if run.idle_at:
            return f"This run is idle, after a day with no call. It has spent {figures}, and a call can still go on."
        if refused and refused.code != "run_paused":  # that pause is over
            return f"This run is open, but its last request was refused because {sentences.refusal(refused)}."
        return f"This run is open, and has spent {figures}."


async def standings(visit: Visit, runs: Sequence[RunRow]) -> list[Standing]:
    """Their runs also have the tags that their keys gave them."""
    known = {run.id: run for run in runs}
    if wanted := {each for run in runs if run.state == "open" for each in run.ancestors} - known.keys():
        known |= {run.id: run for run in await get_runs(visit.database, visit.member.org_id, list(wanted))}
    tags = await opening_tags(visit.database, runs)
    tagged = (structs.replace(run, tags=run.tags | tags.get(run.id, {})) for run in runs)
    return [standing(visit, run, [known[each] for each in run.ancestors if each in known]) for run in tagged]


async def obstacle(visit: Visit, run: RunRow) -> str:
    """What keeps the run's next call from going ahead, by the ledger's own figures. Empty if nothing does."""
    key = visit.org.keys[run.key_id]
    tags = [Tag(name, value) for name, value in (run.tags | key.tags).items() if visit.org.caps_on(name, value)]
    report = await visit.session.inspect(run_ids=run.ancestors, key_ids=[key.id], tags=tags)
    if (stands := standing(visit, run, report.runs)).word not in ("open", "idle"):
        return stands.verdict()
    for row in report.caps:
        if row.cap.armed and row.spent >= row.cap.limit:
            whose = f"the tag {row.tag}={row.value}" if row.tag else "its key" if row.key_id else "the organization"
            return f"Its calls are still refused, because the {row.cap.window} cap of {whose} is reached."
    return ""


def standing(visit: Visit, run: RunRow, ancestors: Sequence[RunRow] = ()) -> Standing:
    """The ancestors begin with the parent."""
    in_the_way = [each for each in ancestors if each.state != "open"] or [each for each in ancestors if each.paused_at]
    key = visit.org.keys.get(run.key_id)
    ending = "" if key is None or key.works_at(visit.now) else "revoked" if key.revoked_at else "expired"
    stands = Standing(run, next(iter(in_the_way), None), ending)
    return stands if visit.session.may("admin") else replace(stands, advice="An Admin can raise its budget.")


def _closed(run: RunRow) -> str:
    """Without the closing receipt, neither the reason nor the figure at that moment is known."""
    how = "was stopped" if run.state == "stopped" else run.state
    which = "ended with a run above it, which " if run.code == "parent_closed" else ""
    return f"This run {which}{how}. It has spent {sentences.run_figures(run.spent, run.budget)}."


def _why_closed(run: RunRow, closing: Receipt, stopped_by: str) -> str:
    """Charges and corrections go on after a run has closed, so the figures are the receipt's."""
    figures = sentences.run_figures(closing.run_spent, closing.run_budget)
    took = duration(run.closed_at - run.opened_at)
    match run.state, closing.code:
        case "expired", _:
            ttl = duration(run.expires_at - run.opened_at)
            return f"This run expired because its {ttl} time limit ran out, at {figures}."
        case "stopped", _:
            return f"{stopped_by} stopped this run after {took}, at {figures}."
        case "finished", _:
            return f"This run finished after {took}, at {figures}."
        case _, "loop":
            return f"This run tripped because it was caught in a loop, at {figures}."
        case _, "max_calls":
            return f"This run tripped at its limit of {count(run.max_calls, 'call')}, at {figures}."
        case _, "no_room":
            return f"This run tripped because it spent {figures}, and in strict mode its next call did not fit."
    if closing.run_budget == 0:
        return f"This run tripped because its budget is {exact(0)}."
    return f"This run tripped because it spent {figures}."


def since_closing(run: RunRow, closing: Receipt | None) -> str:
    if closing is None or closing.run_spent == run.spent:
        return ""
    return f"Later charges or corrections have brought its spend to {usd(run.spent)}."
