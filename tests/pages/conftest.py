from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.support.console import Client, eventually
from tests.support.console_fixtures import acme, live, receiver, receivers, restart  # noqa: F401 (fixtures)
from tests.support.deployment import PRICE_OF_M, http
from tests.support.standins.provider import behave, call_c
from tests.support.tools.browser import DESK, chromium, sign_in


class Team(Client):
    """The Owner of a fresh organization with one key, whose calls go through the real edge."""

    def __init__(self, deployment, name="Acme", key_name="agents"):
        server = SimpleNamespace(port=urlsplit(deployment.console).port)
        super().__init__(
            server, Client(server, deployment.owner_token).do("POST", "/orgs", {"name": name})["owner_token"]
        )
        self.edge_url = deployment.edges[0]
        self.do("PUT", "/prices/m", PRICE_OF_M)
        self.key = self.do("POST", "/keys", {"name": key_name})  # last: an edge that knows the key knows the price

    def call(self, run_id, budget="1", *, parent=None, tags=None, mode=None, **behaviour):
        """One call of $0.0105. Returns its status."""
        terms = {"x-runbreaker-run-parent": parent, "x-runbreaker-tags": tags, "x-runbreaker-run-mode": mode}
        headers = {name: value for name, value in terms.items() if value} | behave(**behaviour)
        return self.edge("/v1/chat/completions", call_c(), run_id, budget, headers)

    def charge(self, run_id, amount, label, budget="1"):
        assert self.edge("/runbreaker/v1/charges", {"amount_usd": amount, "label": label}, run_id, budget) == 200

    def edge(self, path, body, run_id, budget, headers=None):
        headers = (headers or {}) | {
            "Authorization": f"Bearer {self.key['secret']}",
            "x-recovea-run-id": run_id,
            "x-recovea-run-budget": budget,
        }
        return http.post(self.edge_url + path, json=body, headers=headers).status_code

    def runaway(self, run_id, **terms):
        """Three calls pass a budget of 3 cents, and a fourth is refused."""
        assert [self.call(run_id, "0.03", **terms) for _ in range(4)] == [200, 200, 200, 402]

    def settle(self):
        """Wait until the history has all that happened so far."""
        made = self.do("PATCH", "/policy", {"max_wait_seconds": self.get("/policy")["max_wait_seconds"] + 1})
        detail = {"max_wait_seconds": str(made["max_wait_seconds"])}
        eventually(lambda: detail in [change["detail"] for change in self.rows("/audit")])


@pytest.fixture
def new_team(embedded):
    return lambda **names: Team(embedded, **names)


@pytest.fixture
def team(new_team):
    return new_team()


@pytest.fixture(scope="module")
def browser():
    """Not one for the session: Playwright keeps an event loop running here, which async tests cannot share."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def browse(browser, embedded):
    """Opens a browser as a member. Any script error, policy violation, dialog or foreign request fails the test."""
    pages, faults = [], []

    def on_console(message):
        refused_page = "status of 4" in message.text and "/static/" not in message.location["url"]
        if message.type in ("error", "warning") and not refused_page:
            faults.append(message.text)

    def open_page(token=None, **options):
        page = browser.new_page(base_url=embedded.console, **{"viewport": DESK} | options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("console", on_console)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: request.url.startswith((embedded.console, "data:")) or faults.append(request.url),
        )
        if token:
            page.goto("/")
            sign_in(page, token)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []
