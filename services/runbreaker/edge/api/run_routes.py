"""The routes under /runbreaker/v1/runs: opening a run for a token, reading one, and finishing one."""

import secrets
from datetime import UTC, datetime

from aiohttp import web

from runbreaker.edge import refusals
from runbreaker.edge.admission import admit, ask
from runbreaker.edge.api.spend_bodies import MAX_SPEND_BODY, json_response
from runbreaker.edge.auth.caller import Caller
from runbreaker.edge.auth.run_headers import RUN_ID
from runbreaker.edge.auth.run_tokens import mint
from runbreaker.edge.http.bodies import read_body
from runbreaker.edge.http.traffic import Exchange
from runbreaker.edge.refusals import quoted
from runbreaker.edge.refusals.verdicts import verdict_headers
from runbreaker.edge.telemetry.metrics import Metrics
from runbreaker.log.link import Link
from runbreaker.schemas.answers import Report
from runbreaker.schemas.commands import Finish, Inspect, OpenRun
from runbreaker.schemas.directory import hash_secret
from runbreaker.schemas.events import RunRow
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.reach import obstacle


def new_run_id() -> str:
    return f"run_{secrets.token_hex(8)}"


class RunRoutes:
    def __init__(self, link: Link, metrics: Metrics) -> None:
        self._link = link
        self._metrics = metrics

    async def open(self, exchange: Exchange, caller: Caller) -> web.Response:
        if b"".join((await read_body(exchange, MAX_SPEND_BODY)).split()) not in (b"", b"{}", b"null"):
            # Ignoring a budget in the body would open the run with another.
            raise refusals.INVALID_BODY(problem="This route takes no body. Give the run's terms in the run headers.")
        key, run = caller.key, caller.run
        if caller.token and run.id == caller.token.run_id:
            raise refusals.FORBIDDEN(problem="A run token gives tokens only to sub-runs. Name another run, or none.")
        token = mint(key.org_id, key.id, run.id)
        command = OpenRun(org_id=key.org_id, key_id=key.id, token_hash=hash_secret(token))
        verdict = await admit(exchange, self._link, self._metrics, caller.on_run(command))
        body = {"id": run.id, "token": token, "budget_usd": format_usd(verdict.run_budget or 0)}
        return json_response(body, {**verdict_headers(verdict), "Cache-Control": "no-store"}, status=201)

    async def read(self, run_id: str, exchange: Exchange, caller: Caller, *, finish: bool = False) -> web.Response:
        await read_body(exchange, MAX_SPEND_BODY)
        key, answer = caller.key, None
        if RUN_ID.fullmatch(run_id):
            if finish:
                command = Finish(org_id=key.org_id, key_id=key.id, run_id=run_id, token=caller.token)
                answer = await ask(self._link, command)
            if not isinstance(answer, Report):
                answer = await ask(self._link, Inspect(org_id=key.org_id, run_ids=[run_id], token=caller.token))
        if not isinstance(answer, Report) or not answer.runs or not _may_read(caller, answer.runs[0]):
            advice = "A run token reads only its run and sub-runs." if caller.token else "Its first call opens it."
            raise refusals.NOT_FOUND(problem=f"There is no run {quoted(run_id)}. {advice}")
        return json_response(_view(answer.runs[0]))


def _may_read(caller: Caller, run: RunRow) -> bool:
    opener = caller.org.keys.get(run.key_id)
    return not obstacle(
        caller.key.member_id, caller.token, opener.member_id if opener else "", (run.id, *run.ancestors)
    )


def _view(run: RunRow) -> dict[str, object]:
    return {
        "id": run.id,
        "key_id": run.key_id,
        "state": run.state,
        "mode": run.mode,
        "parent_id": run.ancestors[0] if run.ancestors else None,
        "tags": run.tags,
        "budget_usd": format_usd(run.budget),
        "spent_usd": format_usd(run.spent),
        "held_usd": format_usd(run.held),
        "opened_at": _timestamp(run.opened_at),
        "expires_at": _timestamp(run.expires_at),
        "closed_at": _timestamp(run.closed_at),
        "paused_at": _timestamp(run.paused_at),
        "idle_at": _timestamp(run.idle_at),
        "code": run.code or None,
        "holds": run.holds,
        "calls": run.calls,
        "refusals": run.refusals,
        "blocked_by": run.blocked_by or None,
        "output_limited": run.output_limited,
        "tripped_sub_runs": run.tripped_sub_runs,
    }


def _timestamp(milliseconds: int) -> str | None:
    if not milliseconds:
        return None
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
