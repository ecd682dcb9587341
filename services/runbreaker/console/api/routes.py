"""The table of routes. The server and the OpenAPI description are both made from it."""

from typing import Any, Final, NamedTuple

from runbreaker.console.actions import Action, audit, caps, keys, members, policy, prices, runs, spend, webhooks
from runbreaker.console.api import stream
from runbreaker.console.inputs import Input
from runbreaker.console.paging import Paging

PREFIX: Final = "/api/v1"


class Endpoint(NamedTuple):
    """The action is called with the path's names, and with `body` and `query` where the route has them."""

    method: str
    path: str
    action: Action[..., Any]
    body: type[Input] | None = None
    query: type[Input] | None = None
    status: int = 200


ROUTES: Final = (
    Endpoint("GET", "/me", members.get_me),
    Endpoint("GET", "/org", members.get_org),
    Endpoint("POST", "/orgs", members.create_org, body=members.NewOrg, status=201),
    Endpoint("GET", "/members", members.list_members, query=Paging),
    Endpoint("POST", "/members", members.add_member, body=members.NewMember, status=201),
    Endpoint("GET", "/members/{member_id}", members.get_member),
    Endpoint("DELETE", "/members/{member_id}", members.remove_member),
    Endpoint("GET", "/keys", keys.list_keys, query=Paging),
    Endpoint("POST", "/keys", keys.create_key, body=keys.NewKey, status=201),
    Endpoint("GET", "/keys/{key_id}", keys.get_key),
    Endpoint("DELETE", "/keys/{key_id}", keys.revoke_key),
    Endpoint("GET", "/caps", caps.all_caps),
    Endpoint("GET", "/keys/{key_id}/caps", caps.list_caps),
    Endpoint("GET", "/keys/{key_id}/caps/{window}", caps.get_cap),
    Endpoint("PUT", "/keys/{key_id}/caps/{window}", caps.set_cap, body=caps.NewCap),
    Endpoint("DELETE", "/keys/{key_id}/caps/{window}", caps.remove_cap),
    Endpoint("GET", "/org/caps", caps.list_caps),
    Endpoint("GET", "/org/caps/{window}", caps.get_cap),
    Endpoint("PUT", "/org/caps/{window}", caps.set_cap, body=caps.NewCap),
    Endpoint("DELETE", "/org/caps/{window}", caps.remove_cap),
    Endpoint("GET", "/policy", policy.get_policy),
    Endpoint("PATCH", "/policy", policy.change_policy, body=policy.PolicyChange),
    Endpoint("GET", "/prices", prices.list_prices, query=Paging),
    Endpoint("GET", "/prices/{model}", prices.get_price),
    Endpoint("PUT", "/prices/{model}", prices.set_price, body=prices.NewRates),
    Endpoint("DELETE", "/prices/{model}", prices.remove_price),
    Endpoint("GET", "/runs", runs.list_runs, query=runs.RunQuery),
    # Before the run itself, whose id may hold a slash.
    Endpoint("GET", "/runs/{run_id}/receipts", runs.list_receipts, query=Paging),
    Endpoint("POST", "/runs/{run_id}/stop", runs.stop_run),
    Endpoint("GET", "/runs/{run_id}", runs.get_run),
    Endpoint("POST", "/approvals", runs.approve, body=runs.NewApproval),
    Endpoint("POST", "/calls/{call_id}/correct", runs.correct_call, body=runs.NewCorrection),
    Endpoint("GET", "/spend", spend.get_spend, query=spend.SpendQuery),
    Endpoint("GET", "/audit", audit.list_changes, query=Paging),
    Endpoint("GET", "/events", stream.follow_events, query=stream.StreamQuery),
    Endpoint("GET", "/webhooks", webhooks.list_webhooks, query=Paging),
    Endpoint("POST", "/webhooks", webhooks.add_webhook, body=webhooks.NewWebhook, status=201),
    Endpoint("GET", "/webhooks/{webhook_id}", webhooks.get_webhook),
    Endpoint("DELETE", "/webhooks/{webhook_id}", webhooks.remove_webhook),
    Endpoint("GET", "/webhooks/{webhook_id}/deliveries", webhooks.list_deliveries, query=Paging),
)
