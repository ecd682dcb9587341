"""A message or a row may change only with a new level, and a lower level is never sent what it cannot read."""

import hashlib

import pytest

from runbreaker.schemas import commands as c
from runbreaker.schemas.codec import COMMANDS, MalformedError
from runbreaker.schemas.directory import KeyEntry, KeyRuns, MemberEntry, Policy, WebhookEntry
from runbreaker.schemas.errors import UpgradeNotAdoptedError
from runbreaker.schemas.levels import LEVEL, description, description_path, require_level
from tests.schemas.formats import RELEASED, describe

BY = {"org_id": "o", "actor": "a"}
WITH = {"org_id": "o", "key_id": "k"}
DEVELOPER = c.AddMember(**BY, member=MemberEntry("o", "m", "M", "developer", "hash"))
LOOP_HOOK = c.AddWebhook(**BY, webhook=WebhookEntry("o", "w", "url", "salt", ["run.tripped", "run.looping"]))


def test_no_schema_literal_bound_default_or_row_differs_from_its_level():
    present, recorded = describe(), description(LEVEL)
    changed = sorted(name for name in present | recorded if present.get(name) != recorded.get(name))
    advice = "Raise LEVEL, then run" if LEVEL in RELEASED else f"Level {LEVEL} is unreleased, so run"
    assert not changed, f"{', '.join(changed)} changed. {advice} `python -m tests.schemas.formats`."


@pytest.mark.parametrize("level", range(1, LEVEL))
def test_a_released_level_never_changes(level):
    assert hashlib.sha256(description_path(level).read_bytes()).hexdigest() == RELEASED[level]


@pytest.mark.parametrize("level", range(1, LEVEL))
def test_a_later_level_only_adds_fields_and_literals(level):
    """An older record is read with today's types, so a moved bound would make two workers disagree about it."""
    present = describe()
    for name, old in description(level).items():
        new = present[name]
        assert new.get("required") == old.get("required"), name
        assert new.get("names", [])[: len(old.get("names", []))] == old.get("names", []), name
        pairs = [(shape, new["properties"][field]) for field, shape in old.get("properties", {}).items()]
        for before, after in [*pairs, *zip(old.get("prefixItems", []), new.get("prefixItems", []), strict=False)]:
            assert widened(before, after), (name, before, after)


def widened(before, after):
    if "enum" in before:
        kept = after.get("type") == "string" or set(before["enum"]) <= set(after["enum"])
        return kept and before.get("default") == after.get("default")
    if "items" in before:
        return widened(before["items"], after["items"]) and before | {"items": 0} == after | {"items": 0}
    if isinstance(before.get("default"), dict) and "$ref" in before:
        return before["$ref"] == after["$ref"] and before["default"].items() <= after["default"].items()
    return before == after


@pytest.mark.parametrize(
    "command",
    [
        c.OpenRun(**WITH, token_hash="h"),
        c.Check(**WITH, run=c.RunTerms("r", max_calls=3)),
        c.Check(**WITH, token=c.RunToken("r", "h")),
        c.Admit(**WITH, quote=c.Quote(0, unpriced=True)),
        c.SetPolicy(**BY, fields=["on_loop"]),
        c.SetCap(**BY, window="day", tag="customer"),
        c.CreateKey(**BY, key=KeyEntry("o", "k", "K", "hash", runs=KeyRuns("session"))),
        DEVELOPER,
        LOOP_HOOK,
    ],
    ids=lambda command: type(command).__name__,
)
def test_what_level_1_cannot_say_is_refused_and_not_dropped(command):
    require_level(command, 2)
    with pytest.raises(UpgradeNotAdoptedError, match="migrate --adopt"):
        require_level(command, 1)


def test_a_call_goes_to_level_2_without_what_level_3_added():
    admit = c.Admit(**WITH, quote=c.Quote(1, worst=9, opening=2, limited=3), stream=True)
    require_level(admit, 2)
    sent = COMMANDS.decode(COMMANDS.encode(c.Commands("e", 0, [admit]), 2))
    assert sent.commands == [c.Admit(**WITH, quote=c.Quote(1))]


def test_what_only_informs_is_dropped_at_level_1():
    admit = c.Admit(**WITH, quote=c.Quote(1), provider="openai", agent_id="a", step=c.Step(1, 2))
    policy = c.SetPolicy(**BY, policy=Policy(default_mode="strict"), fields=["default_mode"])
    for command in admit, policy:
        require_level(command, 1)
    sent = COMMANDS.decode(COMMANDS.encode(c.Commands("e", 0, [admit, policy], clock=5), 1))
    assert sent == c.Commands("e", 0, [c.Admit(**WITH, quote=c.Quote(1)), policy])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (DEVELOPER, "Invalid enum value 'developer' - at `$.member.role`"),
        (LOOP_HOOK, "Invalid enum value 'run.looping' - at `$.webhook.types[1]`"),
    ],
)
def test_a_level_1_record_with_a_later_literal_is_rejected_in_the_words_of_the_release(command, words):
    with pytest.raises(MalformedError) as raised:
        COMMANDS.decode(COMMANDS.encode(c.Commands("e", 0, [command]), 1))
    assert str(raised.value) == words


def test_watched_holds_go_to_level_2_as_limit():
    terms = c.RunTerms("watched", holds="watched")
    check = c.Check(**WITH, run=terms)
    policy = c.SetPolicy(**BY, policy=Policy(default_holds="watched"), fields=["default_holds"])
    key = c.CreateKey(**BY, key=KeyEntry("o", "k", "K", "hash", runs=KeyRuns("session", holds="watched")))
    for command in check, policy, key:
        require_level(command, 2)
    assert (check.run.holds, policy.policy.default_holds, key.key.runs.holds) == ("limit",) * 3
    assert (check.run.id, terms.holds) == ("watched", "watched")
