"""The table of routes. The server and the OpenAPI description are both made from it."""

from typing import Any, Final, NamedTuple

from runbreaker.console.actions import Action, audit, caps, keys, members, policy, prices, runs, spend, webhooks
from runbreaker.console.api import stream
from runbreaker.console.inputs import Input
from runbreaker.console.paging import Paging

PREFIX: Final = "/api/v1"


class Route(NamedTuple):
    """The action is called with the path's names, and with `body` and `query` where the route has them."""

    method: str
    path: str
    action: Action[..., Any]
    body: type[Input] | None = None
    query: type[Input] | None = None
    status: int = 200


ROUTES: Final = (
    Route("GET", "/me", members.get_me),
    Route("GET", "/org", members.get_org),
    Route("POST", "/orgs", members.create_org, body=members.NewOrg, status=201),
    Route("GET", "/members", members.list_members, query=Paging),
    Route("POST", "/members", members.add_member, body=members.NewMember, status=201),
    Route("GET", "/members/{member_id}", members.get_member),
    Route("DELETE", "/members/{member_id}", members.remove_member),
    Route("GET", "/keys", keys.list_keys, query=Paging),
    Route("POST", "/keys", keys.create_key, body=keys.NewKey, status=201),
    Route("GET", "/keys/{key_id}", keys.get_key),
    Route("DELETE", "/keys/{key_id}", keys.revoke_key),
    Route("GET", "/caps", caps.all_caps),
    Route("GET", "/keys/{key_id}/caps", caps.list_caps),
    Route("GET", "/keys/{key_id}/caps/{window}", caps.get_cap),
    Route("PUT", "/keys/{key_id}/caps/{window}", caps.set_cap, body=caps.NewCap),
    Route("DELETE", "/keys/{key_id}/caps/{window}", caps.remove_cap),
    Route("GET", "/org/caps", caps.list_caps),
    Route("GET", "/org/caps/{window}", caps.get_cap),
    Route("PUT", "/org/caps/{window}", caps.set_cap, body=caps.NewCap),
    Route("DELETE", "/org/caps/{window}", caps.remove_cap),
    Route("GET", "/policy", policy.get_policy),
    Route("PATCH", "/policy", policy.change_policy, body=policy.PolicyChange),
    Route("GET", "/prices", prices.list_prices, query=Paging),
    Route("GET", "/prices/{model}", prices.get_price),
    Route("PUT", "/prices/{model}", prices.set_price, body=prices.NewRates),
    Route("DELETE", "/prices/{model}", prices.remove_price),
    Route("GET", "/runs", runs.list_runs, query=runs.RunQuery),
    # Before the run itself, whose id may hold a slash.
    Route("GET", "/runs/{run_id}/receipts", runs.list_receipts, query=Paging),
    Route("POST", "/runs/{run_id}/stop", runs.stop_run),
    Route("GET", "/runs/{run_id}", runs.get_run),
    Route("POST", "/approvals", runs.approve, body=runs.NewApproval),
    Route("POST", "/calls/{call_id}/correct", runs.correct_call, body=runs.NewCorrection),
    Route("GET", "/spend", spend.get_spend, query=spend.SpendQuery),
    Route("GET", "/audit", audit.list_changes, query=Paging),
    Route("GET", "/events", stream.follow_events, query=stream.StreamQuery),
    Route("GET", "/webhooks", webhooks.list_webhooks, query=Paging),
    Route("POST", "/webhooks", webhooks.add_webhook, body=webhooks.NewWebhook, status=201),
    Route("GET", "/webhooks/{webhook_id}", webhooks.get_webhook),
    Route("DELETE", "/webhooks/{webhook_id}", webhooks.remove_webhook),
    Route("GET", "/webhooks/{webhook_id}/deliveries", webhooks.list_deliveries, query=Paging),
)
