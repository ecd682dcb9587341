"""What edges and consoles ask of the ledger. The log of these is the only input the ledger has."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from runbreaker.schemas.directory import Cap, KeyEntry, MemberEntry, Policy, Price, WebhookEntry
from runbreaker.schemas.fields import (
    DEFAULT_HOLD_TTL,
    DEFAULT_RUN_TTL,
    MAX_TTL,
    MIN_RUN_TTL,
    Amount,
    Counter,
    Digest,
    Id,
    Limit,
    Name,
    Rate,
    ReplyTo,
    RunId,
    Seconds,
    Tags,
    Tokens,
    Window,
)

MAX_INSPECTED_RUNS = 500


class RunTerms(Struct, frozen=True):
    """A call's run headers. An empty id means no run; a null budget and an empty mode mean the policy's."""

    id: RunId = ""
    budget: Limit | None = None
    ttl: Annotated[int, Meta(ge=MIN_RUN_TTL, le=MAX_TTL)] = DEFAULT_RUN_TTL
    mode: Literal["", "line", "strict", "loose"] = ""
    parent_id: RunId = ""


class Quote(Struct, frozen=True):
    """What a call may cost. Only the edge has prices and only the ledger knows the mode, so this serves every mode.

    The hold is estimate, except under strict: there it is ceiling plus output_limit tokens at output_rate, and
    output_limit may be lowered as far as least_output. unbounded names the field that leaves no ceiling.
    free marks a model whose price is 0.
    """

    estimate: Amount
    ceiling: Amount = 0
    output_rate: Rate = 0
    output_limit: Tokens = 0
    least_output: Tokens = 0
    unbounded: Name = ""
    free: bool = False


class Bill(Struct, frozen=True):
    """What a call cost. code says why it did not end normally; pricing is JSON with the counts and rates used."""

    cost: Amount
    estimated: bool = False
    model: Name = ""
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cache_read_tokens: Tokens = 0
    cache_write_tokens: Tokens = 0
    code: Name = ""
    pricing: Annotated[str, Meta(max_length=16_384)] = ""


class Addressed(Struct, kw_only=True):
    """A command about one organization. With the sender's id, counter names it, so that a repeat has no effect."""

    counter: Counter = 0
    org_id: Id


class Request(Addressed, kw_only=True):
    """A command made with a key and the run headers. It opens its run if that is new, and is answered by a Verdict."""

    key_id: Id
    run: RunTerms = RunTerms()
    tags: Tags = {}


class Admit(Request, kw_only=True):
    """May this model call go upstream? With started, it is under no armed limit, has gone, and gets no answer."""

    model: Name = ""
    quote: Quote
    started: bool = False


class Check(Request, kw_only=True):
    """May this run go on? Holds nothing."""


class Spend(Request, kw_only=True):
    """Spend that is not a model call. request_hash tells a repeat from another use of the idempotency key."""

    amount: Amount
    label: Name = ""
    idempotency_key: Name = ""
    request_hash: Digest = ""


class Hold(Spend, kw_only=True):
    """Hold money for a paid tool. The verdict's call_id names the hold."""

    ttl: Seconds = DEFAULT_HOLD_TTL


class Charge(Spend, kw_only=True):
    """Record money already spent, on a closed run too."""


class Confirm(Addressed, kw_only=True):
    """The request with this counter waited, was admitted, and is about to go ahead. Answered by a Verdict."""


class Cancel(Addressed, kw_only=True):
    """The request with this counter never went ahead and never will."""


class Settle(Addressed, kw_only=True):
    """The call with this counter has ended. key_id and tags serve only if it overtakes a started call's Admit."""

    key_id: Id
    tags: Tags = {}
    bill: Bill


class Defer(Addressed, kw_only=True):
    """The call with this counter goes on at the provider. Its hold stays for ttl seconds, under response_id."""

    response_id: Name
    ttl: Seconds


class SettleHold(Addressed, kw_only=True):
    """Settle a tool's hold by hold_id, or a deferred call by response_id. Answered by Done."""

    key_id: Id
    hold_id: Name = ""
    response_id: Name = ""
    bill: Bill


class Finish(Addressed, kw_only=True):
    """Close a run as a success, by the key that opened it. Answered by a Report with the run, or by Done."""

    key_id: Id
    run_id: RunId


class Inspect(Addressed, kw_only=True):
    """Report the chain's head, these runs, and the caps of the organization and of these keys. Changes nothing."""

    run_ids: Annotated[list[RunId], Meta(max_length=MAX_INSPECTED_RUNS)] = []
    key_ids: Annotated[list[Id], Meta(max_length=MAX_INSPECTED_RUNS)] = []


class Change(Addressed, kw_only=True):
    """Something a member or the operator does. It is receipted with actor, a member's id, and answered by Done."""

    actor: Name


class CreateOrg(Change, kw_only=True):
    """Make an organization with its first Owner."""

    name: Name
    owner: MemberEntry


class CreateKey(Change, kw_only=True):
    """Make a key. The ledger sets its times and caps."""

    key: KeyEntry


class RevokeKey(Change, kw_only=True):
    """Revoke a key for good."""

    key_id: Id


class SetCap(Change, kw_only=True):
    """Set the cap for a window, or remove it if cap is null. An empty key_id means the organization's."""

    key_id: Name = ""
    window: Window
    cap: Cap | None = None


class SetPolicy(Change, kw_only=True):
    """Copy the named fields of policy into the organization's."""

    policy: Policy = field(default_factory=Policy)
    fields: Annotated[list[Name], Meta(max_length=32)]


class SetPrice(Change, kw_only=True):
    """Set the organization's own price for a model, or remove it if price is null."""

    model: Name
    price: Price | None = None


class AddMember(Change, kw_only=True):
    """Add a member."""

    member: MemberEntry


class RemoveMember(Change, kw_only=True):
    """Remove a member, unless they are the last Owner."""

    member_id: Id


class AddWebhook(Change, kw_only=True):
    """Add a webhook. The ledger sets created_at and after_seq."""

    webhook: WebhookEntry


class RemoveWebhook(Change, kw_only=True):
    """Remove a webhook."""

    webhook_id: Id


class Approve(Change, kw_only=True):
    """Let a run declare up to budget, above the self-declare threshold."""

    run_id: RunId
    budget: Limit


class Stop(Change, kw_only=True):
    """Close an open run."""

    run_id: RunId


class Correct(Change, kw_only=True):
    """Replace an estimated charge."""

    call_id: Name
    cost: Amount


class Heartbeat(Struct):
    """Renews the sender's lease. Of its counters up to issued, all but those in open are over. Answered by Done(0)."""

    beat: Counter
    issued: Counter
    open: Annotated[list[Counter], Meta(max_length=200_000)] = []


class Tick(Struct):
    """Lets time pass in the log."""


class AdoptRules(Struct):
    """From this command on, the partition is decided by this version of the rules."""

    version: Counter


Command = (
    Admit
    | Settle
    | Heartbeat
    | Tick
    | Confirm
    | Cancel
    | Check
    | Hold
    | Charge
    | Defer
    | SettleHold
    | Finish
    | Inspect
    | CreateOrg
    | CreateKey
    | RevokeKey
    | SetCap
    | SetPolicy
    | SetPrice
    | AddMember
    | RemoveMember
    | AddWebhook
    | RemoveWebhook
    | Approve
    | Stop
    | Correct
    | AdoptRules
)


class Commands(Struct):
    """One record of the command log. Answers go to reply_to, taken modulo the reply topic's partitions."""

    sender: Id
    reply_to: ReplyTo
    commands: list[Command]
