"""What someone sees in a browser: why a run stopped, where the money went, and users' text as text."""

import csv
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.standins.provider import call_c
from tests.support.tools.browser import PHONE, overflow, sign_in

SECTIONS = ["Runs", "Spend", "Keys and caps", "Run policy", "Webhooks", "Members", "Changes"]
SCRIPT = "<script>alert(1)</script>"
HOSTILE = [
    SCRIPT,
    "\"'><img/src=x/onerror=alert(1)>",
    "..",
    ".",
    "a/../b",
    "100%",
    "%2e%2e",
    "=1+1",
    "a&id=b#c?",
    "{{7*7}}",
]


def go(page, section):
    page.get_by_role("navigation", name="Console").get_by_role("link", name=section, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(section)


def listed(page):
    return page.locator("#runs tbody th a")


def test_a_link_from_an_alert_leads_through_sign_in_to_why_the_run_stopped(team, browse):
    team.charge("nightly", "0.001", "search", budget="0.03")
    team.runaway("nightly")
    team.settle()
    page = browse()
    page.goto("/run?id=nightly")
    sign_in(page, team.token)

    expect(page.locator(".verdict")).to_have_text("This run tripped because it spent $0.0325 of its $0.03 budget.")
    expect(page.locator("#run .notice")).to_contain_text("96% of the money went to m, in 3 calls. It tried to go on")
    expect(page.locator("#breakdown tbody tr")).to_have_text(["m3$0.0315", "search1$0.0010"])
    expect(page.locator(".chart .label")).to_have_text(["Budget $0.03", "Tripped"])
    mark, line = (page.locator(f".chart {part}").bounding_box() for part in ("circle", ".budget"))
    assert mark["y"] + mark["height"] / 2 < line["y"]

    page.get_by_role("link", name="Newest first").click()
    rows = page.locator("#receipts tbody tr")
    expect(rows.locator("td:nth-child(2)")).to_have_text(
        ["Opened", "Charged", "Served", "Served", "Served", "Tripped", "Refused"]
    )
    expect(rows.locator("[data-label=Spent]")).to_have_text(
        ["$0.000000", "$0.001000", "$0.011500", "$0.022000", "$0.032500", "$0.032500", "$0.032500"]
    )
    page.get_by_role("link", name="Refusals").click()
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("The run had reached its budget")

    go(page, "Runs")
    expect(page.locator(".alarms li")).to_contain_text(["nightly spent $0.0325 of its $0.03 budget."])
    expect(page.locator("#runs tbody tr")).to_contain_text("Tripped $0.0325 $0.03 agents")


def test_a_run_says_when_its_parent_or_a_cap_is_what_stops_it(team, browse):
    team.call("parent", "0.02")
    assert [team.call("child", parent="parent") for _ in range(2)] == [200, 402]
    team.do("PUT", f"/keys/{team.key['id']}/caps/month", {"limit_usd": "0.02"})
    assert team.call("capped") == 402
    team.settle()
    page = browse(team.token)
    expect(page.locator(".alarms")).to_contain_text("The key agents reached its month cap, at $0.021 of $0.02.")
    page.goto("/run?id=capped")
    expect(page.locator(".verdict")).to_contain_text("because its key's month cap was reached, at $0.021 of $0.02.")
    page.goto("/run?id=parent")
    expect(page.locator(".figures")).to_contain_text("$0.0105 by sub-runs")
    page.locator("#sub-runs").get_by_role("link", name="child").click()
    expect(page.locator(".verdict")).to_have_text(
        "This run's calls are refused because parent, the run above it, tripped."
    )
    go(page, "Keys and caps")
    expect(page.locator("#keys tbody tr").first).to_contain_text("agents Month Reached $0.0210 $0.02 $0.0000 0 in ")


@pytest.mark.parametrize("role", ["viewer", "admin", "owner"])
def test_each_role_walks_the_pages_and_sees_only_its_own_controls(team, browse, role):
    team.call("big", "100")
    team.do("PUT", "/org/caps/day", {"limit_usd": "5"})
    token = team.member(role).token
    team.settle()
    page, controls = browse(token), set()

    def note_controls():
        controls.update(page.locator("main :is(a, button)").all_inner_texts())

    for section in SECTIONS:
        go(page, section)
        note_controls()
    page.goto("/run?id=big")
    note_controls()

    admins = {"Stop run", "Approve more", "Create key", "Revoke", "Add cap", "Change", "Save policy", "Add webhook"}
    owners = {"Add member"}
    assert controls & (admins | owners) == {"viewer": set(), "admin": admins, "owner": admins | owners}[role]
    assert {"Filter", "Download CSV"} <= controls


def test_users_text_stays_text_and_its_links_work(new_team, browse):
    team = new_team(name=SCRIPT, key_name=HOSTILE[1])
    for text in HOSTILE:
        assert team.call(text, tags=f"who={text}") == 200
        team.charge(text, "0.5", text)
    team.do("POST", "/members", {"name": SCRIPT, "role": "admin"})
    team.settle()
    page = browse(team.token)

    links = dict(listed(page).evaluate_all("links => links.map(link => [link.textContent, link.href])"))
    for text in HOSTILE:
        page.goto(links[text])
        expect(page.locator("h1 .id")).to_have_text(text)
        expect(page).to_have_title(f"{text} (open) · runbreaker")
        expect(page.locator("#name .tag")).to_have_text(f"who={text}")
        expect(page.locator("#breakdown tbody th").first).to_have_text(text)

    page.goto("/run?id=..")
    page.get_by_role("link", name="Stop run").click()
    page.get_by_role("button", name="Stop run").click()
    expect(page.locator("h1")).to_have_text(".. Stopped")
    assert [team.call(".."), team.call(".")] == [402, 200]
    team.settle()

    go(page, "Runs")
    page.get_by_label("Search").fill(HOSTILE[1])
    page.get_by_role("button", name="Filter").click()
    expect(listed(page)).to_have_text([HOSTILE[1]])
    expect(page.get_by_label("Search")).to_have_value(HOSTILE[1])

    for section, text in (("Keys and caps", HOSTILE[1]), ("Members", SCRIPT), ("Changes", f"Added {SCRIPT} as Admin")):
        go(page, section)
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("main :is(script, img)").count() == 0

    go(page, "Spend")
    page.get_by_label("Group by", exact=True).select_option("tag:who")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#groups tbody th")).to_have_count(len(HOSTILE))
    assert sorted(page.locator("#groups tbody th").all_inner_texts()) == sorted(HOSTILE)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = {row["group"]: row["cost_usd"] for row in csv.DictReader(download.value.path().read_text().splitlines())}
    assert rows["'=1+1"] == rows[SCRIPT] == "0.510500"


def test_no_page_is_wider_than_its_window_even_with_the_longest_names(new_team, browse):
    long, run_id = "W" * 256, "W" * 128
    team = new_team(name=long, key_name=long)
    team.call("P" * 128)
    team.runaway(run_id, parent="P" * 128, tags=f"{'T' * 64}={long}")
    team.charge(run_id, "999999", long)
    team.call("open", "1000")
    member = team.do("POST", "/members", {"name": long, "role": "owner"})
    team.do("PUT", f"/keys/{team.key['id']}/caps/total", {"limit_usd": "1000000000"})
    team.do("PUT", f"/prices/{long}", {"input_per_mtok": "1", "output_per_mtok": "2"})
    team.settle()
    page, key = browse(member["token"]), team.key["id"]
    paths = [
        *("/runs", f"/run?id={run_id}", f"/run?id={'P' * 128}", f"/run/stop?id={run_id}", "/approvals?id=open"),
        *("/holds", "/estimates", "/what-if", "/approvals", "/run/raise?id=open", "/spend?group_by=key&then_by=model"),
        *("/spend", "/spend?group_by=key", f"/spend?group_by=tag:{'T' * 64}", "/keys", f"/caps?key={key}"),
        *(
            f"/keys/revoke?id={key}",
            "/policy",
            f"/prices?model={long}",
            "/webhooks",
            "/members",
            "/changes",
            "/nowhere",
        ),
    ]
    too_wide = []
    for path in paths:
        page.goto(path)
        for width in (320, PHONE["width"], 840, 1030, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            too_wide += [(path[:30], width)] * (overflow(page) > 0)
    assert too_wide == []


def test_runs_are_filtered_and_paged_without_javascript(team, browse):
    for number in range(52):
        team.charge(f"batch-{number:02}", "0.01", "tool")
    team.runaway("loop", tags="team=search")
    team.settle()
    page = browse(team.token, java_script_enabled=False)
    page.get_by_label("Search").fill("BATCH")
    page.get_by_label("Search").press("Enter")
    expect(listed(page).first).to_have_text("batch-51")
    expect(listed(page)).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(listed(page)).to_have_text(["batch-01", "batch-00"])

    page.get_by_role("link", name="Clear").click()
    page.get_by_label("State").select_option("tripped")
    page.get_by_label("Tag").fill("team")
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_role("alert")).to_have_text("Tag must be NAME=VALUE, such as team=search.")
    page.get_by_label("Tag").fill("team=search")
    page.get_by_role("button", name="Filter").click()
    expect(listed(page)).to_have_text(["loop"])
    expect(page.get_by_label("State")).to_have_value("tripped")


def test_live_updates_keep_focus_typing_and_selection(team, browse):
    team.call("first")
    team.settle()
    page = browse(team.token)
    page.get_by_label("Search").fill("half-typ")
    link = page.locator("#runs").get_by_role("link", name="first")
    link.focus()
    team.call("first")
    team.runaway("second")
    expect(listed(page)).to_have_text(["second", "first"])
    expect(page.locator("#runs tbody tr")).to_contain_text(["Tripped $0.0315", "Open $0.0210"])
    expect(link).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("half-typ")

    page.locator("#runs tbody tr").last.locator("td.number").first.select_text()
    team.call("first")
    expect(page.locator("#lately")).to_contain_text("$0.063")
    assert page.evaluate("getSelection().toString().trim()") == "$0.0210"
    expect(page.locator("#live")).to_have_text("Paused: text is selected")
    page.evaluate("getSelection().empty()")
    expect(page.locator("#runs tbody tr").last).to_contain_text("Open $0.0315")

    link.press("Enter")
    expect(page.get_by_role("link", name="Stop run")).to_be_visible()
    team.do("POST", "/runs/first/stop")
    expect(page.locator(".verdict")).to_contain_text("Owner stopped this run")
    expect(page.get_by_role("link", name="Stop run")).to_have_count(0)
    page.context.clear_cookies()
    expect(page.locator("#live")).to_have_text("Signed out: reload")


def test_the_curl_command_on_an_empty_page_makes_the_first_run(team, browse):
    page = browse(team.token)
    command = page.locator("#first-call").inner_text()
    go(page, "Spend")
    expect(page.locator("#first-call")).to_have_text(command)
    go(page, "Runs")
    assert command.startswith(f"curl {team.edge_url}/")
    subprocess.run(["env", f"RUNBREAKER_KEY={team.key['secret']}", "sh", "-c", command], check=True, timeout=60)
    expect(listed(page)).to_have_text(["first-run"])


def test_a_paused_runs_link_leads_to_that_run_going_on(team, browse):
    def call():
        return team.edge("/v1/chat/completions", call_c(), "night/7", "0.01", {"x-runbreaker-run-at-line": "pause"})

    assert call() == 200
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call)
        try:
            page = browse()
            page.goto("/run?id=night%2F7")
            sign_in(page, team.token)
            expect(page.locator("h1")).to_have_text("night/7 Paused")
            expect(page.locator(".verdict")).to_contain_text("This run is paused at $0.0105 of its $0.01 budget.")
            page.get_by_role("link", name="Raise budget").click()
            page.get_by_label("New budget").fill("0.01")
            page.get_by_role("button", name="Raise budget").click()
            expect(page.get_by_role("alert")).to_contain_text("Nothing was raised.")
            assert not waiting.done()
            page.get_by_label("New budget").fill("0.50")
            page.get_by_role("button", name="Raise budget").click()
            expect(page.get_by_role("status")).to_have_text("The run's budget is now $0.50. It goes on.")
            assert waiting.result(60) == 200
            expect(page.locator(".verdict")).to_have_text("This run is open, and has spent $0.021 of its $0.50 budget.")
        finally:
            team.do("POST", "/runs/night%2F7/stop")  # or a failure would leave the call waiting


def test_a_download_has_the_dates_that_were_just_typed(team, browse):
    team.call("r")
    team.settle()
    page = browse(team.token, java_script_enabled=False)
    page.goto("/spend")
    page.get_by_label("From").fill("2020-01-01")
    page.get_by_label("To", exact=True).fill("2020-01-31")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.suggested_filename == "spend_2020-01-01_to_2020-01-31_by_model.csv"
    assert len(download.value.path().read_text().splitlines()) == 1
