"""The requests that turn one configuration into another."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from runbreaker.cli.remote.configuration.source import Path, Source
from runbreaker.cli.remote.configuration.state import Body, Caps, Key, State, Webhook, concealed
from runbreaker.cli.remote.configuration.writing import brief, public_url


@dataclass
class Step:
    """One request. `query` has the ids for the dashes in `path`."""

    verb: Literal["add", "change", "remove"]
    what: str
    method: str
    path: str
    query: dict[str, str] = field(default_factory=dict)
    body: Body | None = None
    changes: list[str] = field(default_factory=list)
    place: Path = ()


def plan(source: Source, present: State, wanted: State) -> list[Step]:
    """Removals come last, so that nothing is left without its limit on the way. They are of what the file lacks."""
    steps = []
    if edits := _edits(present.policy, wanted.policy):
        steps.append(Step("change", "the policy", "PATCH", "/policy", {}, edits, _changes(present.policy, edits)))
    steps += _table(present.prices, wanted.prices, "the price of {}", "/prices/-", "model", {})
    steps += _caps(present.caps, wanted.caps, "the organization", "/org", {})
    for name, value in present.tags | wanted.tags:
        had, has = (state.tags.get((name, value), {}) for state in (present, wanted))
        if value:
            steps += _caps(had, has, f"{name}={value}", "/tags/-/values/-", {"name": name, "value": value})
        else:
            steps += _caps(had, has, f"each value of {name}", "/tags/-", {"name": name})
    steps += _keys(source, present.keys, wanted.keys)
    steps += _webhooks(source, present.webhooks, wanted.webhooks)
    return sorted(steps, key=lambda step: step.verb == "remove")


def _table(
    present: dict[str, Body], wanted: dict[str, Body], what: str, path: str, by: str, query: dict[str, str]
) -> Iterator[Step]:
    for name, body in wanted.items():
        if body != (had := present.get(name)):
            changes = _changes(had, body)
            yield Step(
                "change" if had else "add", what.replace("{}", name, 1), "PUT", path, query | {by: name}, body, changes
            )
    for name in present:
        if name not in wanted:
            yield Step("remove", what.replace("{}", name, 1), "DELETE", path, query | {by: name})


def _caps(present: Caps, wanted: Caps, owner: str, path: str, query: dict[str, str]) -> Iterator[Step]:
    return _table(present, wanted, f"the {{}} cap of {owner}", f"{path}/caps/-", "window", query)


def _keys(source: Source, present: list[Key], wanted: list[Key]) -> Iterator[Step]:
    matches = _match_keys(source, present, wanted)
    for key, had in zip(wanted, matches, strict=True):
        what = f"the key {key.body['name']}"
        if had is None:
            body = key.body | {"caps": key.caps}
            shown = {name: value for name, value in body.items() if name != "name"}
            yield Step("add", what, "POST", "/keys", {}, body, _changes(None, shown))
            continue
        if edits := _edits(had.body, key.body):
            yield Step("change", what, "PATCH", "/keys/-", {"key_id": had.id}, edits, _changes(had.body, edits))
        yield from _caps(had.caps, key.caps, what, "/keys/-", {"key_id": had.id})
    kept = {had.id for had in matches if had}
    for had in present:
        if had.id not in kept:
            yield Step("remove", f"the key {had.body['name']} ({had.id})", "DELETE", "/keys/-", {"key_id": had.id})


def _match_keys(source: Source, present: list[Key], wanted: list[Key]) -> list[Key | None]:
    """By id where this organization has it, and otherwise by name, in the order of an export."""
    seen = set()
    for index, key in enumerate(wanted):
        if (identity := key.id or (key.body["name"],)) in seen:
            raise source.error(("keys", index), "This key is given twice. Keys that share a name each need their `id`.")
        seen.add(identity)
    spare = {key.id: key for key in present}
    matches = [spare.pop(key.id, None) for key in wanted]
    by_name: dict[str, list[Key]] = {}
    for key in spare.values():
        by_name.setdefault(key.body["name"], []).append(key)
    named = [index for index, match in enumerate(matches) if match is None]
    for index in named:
        twins = by_name.get(wanted[index].body["name"])
        matches[index] = twins.pop(0) if twins else None
    for index in named:
        if (match := matches[index]) and (left := by_name[match.body["name"]]):
            ids = ", ".join(key.id for key in (match, *left))
            raise source.error(("keys", index), f"Several keys have this name. Give it the `id` of one: {ids}.")
    return matches


def _webhooks(source: Source, present: list[Webhook], wanted: list[Webhook]) -> Iterator[Step]:
    spare, rest = {webhook.id: webhook for webhook in present}, []

    def candidates(webhook: Webhook) -> list[Webhook]:
        url = webhook.body["url"]
        found = [each for each in spare.values() if url in (each.body["url"], concealed(each.body["url"]))]
        return [each for each in found if each.id == webhook.id] or found

    # Those that an id or a whole URL names take their match first, and then those that need no change.
    for index, webhook in sorted(enumerate(wanted), key=lambda row: (row[1].id not in spare, _hidden(row[1]))):
        same = [each for each in candidates(webhook) if each.body == webhook.body | {"url": each.body["url"]}]
        if same:
            del spare[same[0].id]
        else:
            rest.append((index, webhook))
    for index, webhook in rest:
        found, place = candidates(webhook), ("webhooks", index, "url")
        if _hidden(webhook) and len(found) != 1:
            message = (
                "This URL is cut short, and no one webhook here fits it. Give it whole, or by `url_env: VARIABLE`."
            )
            raise source.error(place, message)
        what = f"the webhook {public_url(webhook)}"
        if not found:
            shown = {name: value for name, value in webhook.body.items() if name != "url"}
            yield Step("add", what, "POST", "/webhooks", {}, webhook.body, _changes(None, shown), place=place)
            continue
        had = spare.pop(found[0].id)
        body = webhook.body | {"url": had.body["url"]}
        yield Step("change", what, "POST", "/webhooks", {}, body, _changes(had.body, body), place=place)
        yield Step("change", f"{what}: the old one, {had.id}, ends", "DELETE", "/webhooks/-", {"webhook_id": had.id})
    for had in spare.values():
        yield Step(
            "remove", f"the webhook {public_url(had)} ({had.id})", "DELETE", "/webhooks/-", {"webhook_id": had.id}
        )


def _hidden(webhook: Webhook) -> bool:
    return str(webhook.body["url"]).endswith("/…")


def _edits(present: Body, wanted: Body) -> Body:
    return {name: value for name, value in wanted.items() if value != present.get(name)}


def _changes(present: Body | None, wanted: Body) -> list[str]:
    def text(name: str, value: object) -> str:
        return json.dumps(brief(name, value), ensure_ascii=False)

    if present is None:
        return [f"{name}: {text(name, value)}" for name, value in wanted.items() if value or name == "armed"]
    return [
        f"{name}: {text(name, present[name])} -> {text(name, value)}" for name, value in _edits(present, wanted).items()
    ]
