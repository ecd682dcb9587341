"""A running runbreaker as its users see it, whichever way it is deployed."""

import secrets
from urllib.parse import quote

import httpx

from tests.support.processes import RUNBREAKER, eventually, run

PRICE_OF_M = {"input_per_mtok": "3", "output_per_mtok": "15", "cache_read_per_mtok": "0.30"}

http = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_connections=None, keepalive_expiry=2))


class Deployment:
    """Subclasses set `edges` and `console` (URLs), and `variables`: the settings that operators' commands need."""

    def __init__(self, program=RUNBREAKER):
        self.program = program
        self.owner_token = f"owner-{secrets.token_hex(16)}"

    def api(self, method, path, token=None, **options):
        """A request to /api/v1 + path, by default as the Owner of `default`."""
        headers = {"Authorization": f"Bearer {token or self.owner_token}"} | options.pop("headers", {})
        return http.request(method, f"{self.console}/api/v1{path}", headers=headers, **options)

    def command(self, *arguments, **variables):
        """Run `runbreaker ARGUMENTS` against this deployment."""
        variables = self.variables | {"RUNBREAKER_CONSOLE_URL": self.console} | variables
        return run(*arguments, variables=variables, executable=self.program)

    def new_org(self, name="tests"):
        made = checked(self.api("POST", "/orgs", json={"name": name}))
        return Org(self, made["id"], made["owner_token"])


class Org:
    """An organization with its Owner's `token`, a `key` (whose id is `key_id`) and a price for the model `m`."""

    def __init__(self, deployment, org_id, token):
        self.deployment, self.id, self.token = deployment, org_id, token
        self.edges = deployment.edges
        checked(self.api("PUT", "/prices/m", json=PRICE_OF_M))
        self.key_id, self.key = self.new_key("agent")

    def api(self, method, path, **options):
        return self.deployment.api(method, path, options.pop("token", self.token), **options)

    def new_key(self, name="another", **fields):
        """Its id and secret. Every edge has then also seen all earlier changes to this organization."""
        made = checked(self.api("POST", "/keys", json={"name": name, **fields}))
        for edge in self.edges:
            http.get(f"{edge}/runbreaker/v1/runs/none", headers={"Authorization": f"Bearer {made['secret']}"})
        return made["id"], made["secret"]

    def sync(self):
        """Return once every edge has this organization's prices, policy and caps as they are now."""
        self.new_key("sync")

    def run(self, run_id):
        """The run as the ledger has it now."""
        url = f"{self.edges[0]}/runbreaker/v1/runs/{_segment(run_id)}"
        return checked(http.get(url, headers={"Authorization": f"Bearer {self.key}"}))

    def receipts(self, run_id, kind=None, at_least=1):
        """The run's receipts, perhaps of one kind, once the history has so many."""

        def enough():
            found = [each for each in self._all_receipts(run_id) if kind in (None, each["kind"])]
            return [found] if len(found) >= at_least else None

        return eventually(enough, what=f"{at_least} {kind or ''} receipts of run {run_id!r}")[0]

    def _all_receipts(self, run_id):
        query = {}
        while (response := self.api("GET", f"/runs/{_segment(run_id)}/receipts", params=query)).status_code != 404:
            page = checked(response)
            yield from page["data"]
            if not page["next_cursor"]:
                return
            query = {"cursor": page["next_cursor"]}


def checked(response):
    assert response.is_success, f"{response.status_code} {response.text}"
    return response.json()


def _segment(run_id):
    return quote(run_id, safe="").replace(".", "%2E")
