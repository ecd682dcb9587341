"""A change's receipt, with its settings as text, and its rows in the directory."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import asdict

from runbreaker.ledger.state.partition import DirectoryChange, State
from runbreaker.ledger.state.rows import Org
from runbreaker.schemas.answers import Done
from runbreaker.schemas.commands import Change
from runbreaker.schemas.directory import Entry, Price, row_name, tag_row_id
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.receipts import WAS, ChangeKind

Settings = dict[str, str]


def record(
    state: State,
    org: Org,
    command: Change,
    kind: ChangeKind,
    made: Settings,
    was: Settings | None = None,
    **fields: Any,
) -> None:
    if was and state.rules.receipts_tell_more:
        made = made | {WAS + name: text for name, text in was.items()}
    state.record(org, kind, [], made, actor=command.actor, **fields)


def publish(
    state: State, org: Org, command: Change, kind: str = "", row_id: str = "", entry: Entry | None = None
) -> Done:
    if kind:
        state.publish(command.org_id, kind, row_id, entry)
    return Done(command.counter, directory_seq=state.publish_org(org))


def directory(state: State) -> Iterator[DirectoryChange]:
    for _, key in state.keys.items():
        yield row_name(key.entry.org_id, "key", key.entry.id), key.entry
    for _, member in state.members.items():
        yield row_name(member.org_id, "member", member.id), member
    for _, price in state.prices.items():
        yield row_name(price.org_id, "price", price.model), price
    for _, webhook in state.webhooks.items():
        yield row_name(webhook.org_id, "webhook", webhook.id), webhook
    for _, caps in state.tag_caps.items():
        yield row_name(caps.org_id, "tag", tag_row_id(caps.name, caps.value)), caps
    for _, approval in state.approvals.items():
        yield row_name(approval.org_id, "approval", approval.run_id), approval
    for _, batch in state.batches.items():
        yield row_name(batch.org_id, "batch", batch.id), batch
    for org_id, org in state.orgs.items():
        yield row_name(org_id, "org", org_id), org.entry


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def describe_price(price: Price | None) -> Settings:
    rates = asdict(price) if price else {}
    return {f"{name}_per_mtok": format_usd(rate) for name, rate in rates.items() if rate is not None}
