"""`runbreaker reconcile`, on real receipts and a stand-in for the providers' reports."""

import json
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from click.testing import CliRunner

from runbreaker.cli.main import main
from runbreaker.cli.remote.bills.comparison import Row
from tests.support.deployment import http
from tests.support.standins.provider import PATHS, call_c

ADMIN_KEY = "sk-admin-secret"
MODELS = {"openai": "gpt-4o", "anthropic": "claude-haiku-4-5"}
SNAPSHOTS = {"openai": "gpt-4o-2024-08-06", "anthropic": "claude-haiku-4-5-20251001"}
SPENT = {"openai": Decimal("0.015"), "anthropic": Decimal("0.007")}  # two calls, and 3,000 tokens


class Reports(BaseHTTPRequestHandler):
    """Serves `server.lines`, each (day, model or None, dollars, tokens, scope), one day to a page."""

    def do_GET(self):
        path, query = urlsplit(self.path).path, parse_qs(urlsplit(self.path).query)
        openai, usage = "/organization/" in path, "/usage" in path
        key = self.headers["Authorization"].removeprefix("Bearer ") if openai else self.headers["x-api-key"]
        status = 401 if key != ADMIN_KEY else 404 if usage and not self.server.has_usage else 200
        first, end = (
            (datetime.fromtimestamp(int(query[name][0]), UTC) for name in ("start_time", "end_time"))
            if openai
            else (datetime.fromisoformat(query[name][0]) for name in ("starting_at", "ending_at"))
        )
        page = int(query.get("page", ["0"])[0])
        day = first + timedelta(days=page)
        results = [
            self.result(openai, usage, query["group_by[]"], *line)
            for when, *line in self.server.lines
            if when == day.date() and (line[0] or not usage)
        ]
        bucket = {"start_time": int(day.timestamp())} if openai else {"starting_at": f"{day:%FT%TZ}"}
        more = day + timedelta(days=1) < end
        body = {"data": [bucket | {"results": results}], "has_more": more, "next_page": str(page + 1) if more else None}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body if status == 200 else {"error": {"message": f"Bad key {key}"}}).encode())

    def result(self, openai, usage, groups, model, dollars, tokens, scope):
        name = "project_id" if openai else "workspace_id"
        result = {name: scope if name in groups else None}
        if usage:
            counts = {"input_tokens": tokens - 9} if openai else {"uncached_input_tokens": tokens - 9}
            return result | counts | {"model": model, "output_tokens": 9}
        if openai:
            line = f"{model}, input" if model else "web search tool calls"
            return result | {"amount": {"value": float(dollars), "currency": "usd"}, "line_item": line}
        return result | {"amount": str(dollars * 100), "currency": "USD", "model": model, "description": "web search"}

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def reports():
    with ThreadingHTTPServer(("127.0.0.1", 0), Reports) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def spender(embedded):
    """An organization far from UTC that has called both providers twice, and the day in UTC on which it did."""
    org = embedded.new_org()
    org.api("PATCH", "/policy", json={"timezone": "Pacific/Kiritimati"}).raise_for_status()
    for api, model in [("chat", MODELS["openai"]), ("messages", MODELS["anthropic"])] * 2:
        headers = {"Authorization": f"Bearer {org.key}", "x-recovea-run-id": "billed"}
        http.post(org.edges[0] + PATHS[api], json=call_c(api, model=model), headers=headers).raise_for_status()
    return org, date.fromisoformat(org.receipts("billed", "served", at_least=4)[0]["recorded_at"][:10])


@pytest.fixture(params=MODELS)
def reconcile(request, spender, reports, embedded):
    """Bills the lines given, each (days ago, model, share of what was spent, tokens, scope), and runs the command."""
    (org, day), provider, url = spender, request.param, f"http://127.0.0.1:{reports.server_port}"

    def run(lines, *flags, key=ADMIN_KEY, has_usage=True, to=True):
        reports.has_usage = has_usage
        reports.lines = [
            (
                day - timedelta(days=ago),
                SNAPSHOTS.get(model and provider) if model != "other" else model,
                SPENT[provider] * Decimal(share),
                *rest,
            )
            for ago, model, share, *rest in lines
        ]
        variables = {"RUNBREAKER_CONSOLE_URL": embedded.console, "RUNBREAKER_TOKEN": org.token}
        variables |= {f"RUNBREAKER_{provider.upper()}_BASE_URL": url, f"{provider.upper()}_ADMIN_KEY": key}
        period = ["--from", str(day - timedelta(days=2)), *(["--to", str(day)] if to else [])]
        return CliRunner().invoke(main, ["reconcile", "--provider", provider, *period, *flags], env=variables)

    return run


@pytest.mark.parametrize(
    ("lines", "flags", "status", "findings"),
    [
        ([(0, "own", "1", 3000, "a")], [], 0, [None]),
        ([(0, "own", "0.5", 1500, "a"), (0, "own", "0.5", 1500, "b")], [], 0, [None]),
        ([(0, "own", "2", 6000, "a")], [], 1, ["bypassed"]),
        ([(0, "own", "1.1", 3000, "a")], [], 1, ["price_differs"]),
        ([(0, "own", "0.9", 3000, "a")], [], 1, ["price_differs"]),
        ([(0, "own", "1.1", 3000, "a")], ["--tolerance", "10%"], 0, [None]),
        ([(0, "own", "1.1", 3000, "a")], ["--tolerance", "0.05"], 1, ["price_differs"]),
        ([(2, "own", "1", 3000, "a")], [], 1, ["bypassed", "not_billed"]),  # they do not cancel out
        ([(0, "own", "1", 3000, "a"), (0, "other", "5", 10, "b")], [], 1, [None, "bypassed"]),
        ([(0, "own", "1", 3000, None), (0, "other", "5", 10, "b")], ["--workspace", "default"], 0, [None]),
        ([(0, "own", "0.8", 3000, "a"), (0, None, "0.2", 0, "a")], [], 0, [None, None]),
    ],
)
def test_each_difference_is_given_its_cause(reconcile, lines, flags, status, findings):
    result = reconcile(lines, "--json", *flags)
    assert (result.exit_code, [row["finding"] for row in json.loads(result.stdout)["data"]]) == (status, findings)


def test_today_is_left_out_unless_it_is_asked_for(reconcile):
    assert [reconcile([], to=to).exit_code for to in (False, True)] == [0, 1]


def test_the_table_names_the_models(reconcile):
    text = reconcile([(0, "own", "1.5", 3000, "a"), (1, "other", "100", 10, "a")]).stdout
    assert "went round the gateway: other\n" in text
    assert any(f"the price differs: {model}\n" in text for model in MODELS.values())
    assert "above the tolerance of 1%" in text


def test_without_the_usage_report_a_cause_is_not_guessed(reconcile):
    result = reconcile([(0, "own", "2", 6000, "a")], "--json", has_usage=False)
    assert (result.exit_code, json.loads(result.stdout)["data"][0]["finding"]) == (1, "differs")
    assert "Without the usage report" in result.stderr


@pytest.mark.parametrize(
    ("flags", "key", "cause"),
    [
        ([], "sk-ordinary", "takes an admin key, not an ordinary one"),
        ([], "", "_ADMIN_KEY"),
        (["--tolerance", "5"], ADMIN_KEY, "such as 2%"),
        (["--to", "2020-01-01"], ADMIN_KEY, "--from must be"),
    ],
)
def test_a_comparison_that_was_not_made_is_2(reconcile, flags, key, cause):
    result = reconcile([], *flags, key=key)
    assert (result.exit_code, cause in result.output, "sk-" in result.output) == (2, True, False)


def test_an_estimate_explains_a_difference_no_larger_than_itself():
    row = Row(date(2026, 1, 1), "m", billed=10**9, recorded=2 * 10**9, billed_tokens=5, recorded_tokens=5)
    assert row.finding(Decimal(0)) == "price_differs"
    row.estimated = 10**9
    assert row.finding(Decimal(0)) == "estimated"
