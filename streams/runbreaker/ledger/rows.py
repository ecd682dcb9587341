"""The ledger's state, as it is stored in checkpoints.

Rows are msgpack arrays, so a released field never moves: add new ones at the end, with a default.
"""

from typing import Final, Literal

from msgspec import Struct, field

from runbreaker.ledger.names import cap_scope
from runbreaker.schemas.commands import Quote
from runbreaker.schemas.directory import Cap, KeyEntry, OrgEntry
from runbreaker.schemas.fields import Mode, RunState

FORMAT: Final = 1
RULES: Final = 1


def in_order(tags: dict[str, str]) -> dict[str, str]:
    """Checkpoints sort every map. Tags are kept sorted too, or a restored ledger would write them in another order."""
    return dict(sorted(tags.items())) if len(tags) > 1 else tags


class Row(Struct, array_like=True, gc=False):
    pass


class Chain(Row):
    """The last receipt."""

    seq: int = 0
    hash: str = ""


class Sweep(Row):
    """The ends of a queue of rows that are all kept equally long, and when the first may go."""

    first: int = 0
    end: int = 0
    due: int = 0


class Head(Row):
    """The partition's place in the log. `aged` follows `now`, but skips the gaps in which no record came."""

    format: int = FORMAT
    rules: int = RULES
    next: int = 0
    now: int = 0
    aged: int = 0
    tickets: int = 0
    rejections: Chain = field(default_factory=Chain)
    sweeps: dict[str, Sweep] = {}


class Run(Row):
    """An envelope. spent, held and doubtful include sub-runs; doubtful is the part of spent that dead edges left."""

    org_id: str
    id: str
    key_id: str
    mode: Mode
    ancestors: list[str]
    tags: dict[str, str]
    budget: int
    declared: int
    clamp_reason: str
    opened_at: int
    expires_at: int
    state: RunState = "open"
    closed_at: int = 0
    spent: int = 0
    own_spent: int = 0
    held: int = 0
    doubtful: int = 0
    warned: int = 0
    refused: bool = False


class Period(Row):
    """An account's current window. Its figures are the account's, less what belongs to earlier windows."""

    start: int = 0
    end: int = 0
    spent_before: int = 0
    held_before: int = 0
    doubtful_before: int = 0
    warned: int = 0
    reached: bool = False


class Account(Row):
    """A key's or an organization's spend. Every window is kept, so a cap set at noon counts the morning."""

    zone_seq: int = 0
    periods: dict[str, Period] = {}
    rolled_at: int = 0
    rolls_at: int = 0
    spent: int = 0
    held: int = 0
    doubtful: int = 0


class ZoneChange(Row):
    """The policy's time zone became `name`, by the receipt `seq`."""

    seq: int
    time: int
    name: str


class Org(Row):
    """An account follows the changes of time zone when it is next used, so the last of them are kept."""

    entry: OrgEntry
    chain: Chain = field(default_factory=Chain)
    account: Account = field(default_factory=Account)
    owners: int = 0
    zone_seq: int = 0
    zones: list[ZoneChange] = []

    @property
    def caps(self) -> list[Cap]:
        return self.entry.caps

    @property
    def scope(self) -> str:
        return cap_scope(self.entry.org_id)


class Key(Row):
    entry: KeyEntry
    account: Account = field(default_factory=Account)

    @property
    def caps(self) -> list[Cap]:
        return self.entry.caps

    @property
    def scope(self) -> str:
        return cap_scope(self.entry.org_id, self.entry.id)


Holder = Key | Org  # what has an account, and may have caps


class Call(Row):
    """A request that waits or holds money. calls.py has its phases."""

    id: str
    sender: str
    counter: int
    kind: Literal["call", "check", "hold", "charge"]
    org_id: str
    key_id: str
    run_id: str
    tags: dict[str, str]
    quote: Quote
    ticket: int
    model: str = ""
    label: str = ""
    clamp_reason: str = ""
    phase: Literal["new", "waiting", "offered", "admitted", "detached"] = "new"
    hold: int = 0
    output_limit: int | None = None
    loose: bool = False
    admitted_at: int = 0
    deadline: int = 0
    due: int = 0
    blocked_by: str = ""
    ttl: int = 0
    idempotency_key: str = ""
    request_hash: str = ""
    repeated: bool = False


class ExpiringRow(Row):
    """A row that is forgotten at `until`."""

    until: int


class Lease(ExpiringRow):
    """Which of a sender's counters are new: those above floor and not in seen, and those in missing."""

    reply_to: int = 0
    renewed: int = 0
    beat: int = 0
    floor: int = 0
    seen: set[int] = set()
    missing: set[int] = set()


class Booking(ExpiringRow):
    """A charge that may be corrected or asked for again. awaited: it lapsed, and its real bill has not come."""

    call: Call
    cost: int
    estimated: bool
    awaited: bool = False
    doubtful: bool = False


class Reference(ExpiringRow):
    """The call that an idempotency key or a provider's response id stands for."""

    call_id: str
    request_hash: str = ""
    hold: int = 0
