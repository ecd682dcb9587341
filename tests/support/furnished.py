"""An organization with one of everything, for the tests that try every route and page."""

RATES = {"input_per_mtok": "5", "output_per_mtok": "15"}


def furnish(tenant, url, developer=None):
    """Returns the id of each thing. With a Developer, the key and so the runs are theirs. Names begin `private-`."""
    tenant.key_id = (developer or tenant).do("POST", "/keys", {"name": "private-key"})["id"]
    name, value = ("member", developer.member_id) if developer else ("team", "private-team")
    for holder in f"/keys/{tenant.key_id}", "/org", f"/tags/{name}", f"/tags/{name}/values/{value}":
        tenant.do("PUT", f"{holder}/caps/day", {"limit_usd": "100"})
    tenant.do("PUT", "/prices/private-model", RATES)
    tenant.do("POST", "/approvals", {"run_id": "private-later", "budget_usd": "90"})
    call = tenant.call("private-run", model="private-model", tags={"team": "private-team"}, estimated=True)
    tenant.stored()
    return {
        "key_id": tenant.key_id,
        "window": "day",
        "name": name,
        "value": value,
        "model": "private-model",
        "run_id": "private-run",
        "later_id": "private-later",
        "call_id": call.call_id,
        "member_id": tenant.do("POST", "/members", {"name": "private-member", "role": "viewer"})["id"],
        "webhook_id": tenant.do("POST", "/webhooks", {"url": f"{url}/private-hook"})["id"],
    }
