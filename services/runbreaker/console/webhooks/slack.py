"""An event as a Slack message. Users' text goes only where Slack reads no markup, so it cannot mention or link."""

import html
from typing import Any, Final
from urllib.parse import quote

from runbreaker.console.display import count, exact, usd
from runbreaker.console.exports.cloudevents import TEST_TYPE, Event
from runbreaker.console.links import url
from runbreaker.log.directory import Org

_MOST_CHARACTERS: Final = 3000  # in one block
_OF_RUNS: Final = {
    "run.warned": "is nearing its budget",
    "run.tripped": "tripped at its budget",
    "run.expired": "ran out of time",
    "run.stopped": "was stopped by a member",
    "run.refused": "is closed, and was refused a call",
    "run.looping": "is looping",
    "run.paused": "is paused at its budget, and waits for a raise or a stop",
}
_TRIPS: Final = {
    "loop": "was stopped for looping",
    "max_calls": "tripped at its limit of calls",
    "no_room": "tripped, with no room for its next call",
}


def message(event: Event, org: Org, console_url: str | None) -> dict[str, Any]:
    headline, figures, page, label = _words(event, org)
    facts = [figures] if figures else []
    if key := org.keys.get(event.data.key_id or ""):
        facts.append(f"Key: {key.name} (…{key.hint})")
    if event.data.tags:
        facts.append("Tags: " + ", ".join(f"{name}={value}" for name, value in event.data.tags.items()))
    facts.append(f"Organization: {org.entry.name}")
    lines = [_inert(line) for line in (headline, *facts)]
    blocks: list[dict[str, Any]] = [
        {"type": "section", "text": _plain(text)} for text in (lines[0], "\n".join(lines[1:]))
    ]
    if console_url:
        link = f"{console_url}{page}{'&' if '?' in page else '?'}org={quote(org.entry.org_id)}"
        lines.append(f"<{html.escape(link, quote=False)}|{label}>")
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": lines[-1], "verbatim": True}})
    # `text` is what a notification shows.
    quiet = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return {"text": "\n".join(lines), "blocks": blocks, **quiet}


def _words(event: Event, org: Org) -> tuple[str, str, str, str]:
    """The headline, the figures, the console's page for it, and that link's label."""
    data = event.data
    figures = f"Spent: {usd(data.spent_usd, against=data.budget_usd)} of {exact(data.budget_usd)}"
    observed = "" if data.armed else " Nothing is refused."
    if event.type == TEST_TYPE:
        return "This is a test. runbreaker can post here.", "", "/webhooks", "Open the webhooks"
    if event.type == "model.unpriced":
        return f"The model {data.model} has no price, so its calls are refused.", "", "/policy", "Set a price"
    if event.type == "edge.lost":
        headline = f"An edge was lost with {count(data.calls or 0, 'call')} under way."
        return headline, f"Charged as estimates: {usd(data.spent_usd)}", "/estimates", "See the estimates"
    if data.scope == "run":
        what = (event.type == "run.tripped" and _TRIPS.get(data.code or "")) or _OF_RUNS[event.type]
        return f"The run {data.run_id} {what}.{observed}", figures, url("/run", id=data.run_id), "Open the run"
    whose, page = "The organization", "/keys"
    if data.scope == "key":
        whose = f"The key {key.name if (key := org.keys.get(data.key_id or '')) else data.key_id}"
    elif data.scope == "tag":
        member = org.members.get(data.value or "")
        whose, page = (
            f"The tag {data.tag}={data.value}" + (f" ({member.name})" if member else ""),
            url("/tag", name=data.tag),
        )
    what = "reached" if event.type == "cap.reached" else "is nearing"
    return f"{whose} {what} its {data.window} cap.{observed}", figures, page, "Open the caps"


def _inert(text: str) -> str:
    """One line, with the three characters that Slack reads as controls escaped."""
    return html.escape("".join(each if each.isprintable() else " " for each in text), quote=False)


def _plain(text: str) -> dict[str, object]:
    fitted = text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"
    return {"type": "plain_text", "text": fitted, "emoji": False}
