"""All that the judge is shown. Times are Unix seconds and money is in nano-dollars."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from runbreaker.schemas.codec import EVENTS


@dataclass
class Attempt:
    """A model call or a use of a paid tool, as its caller saw it. `tag` is on its receipts and the provider's bill."""

    tag: str
    kind: str  # plain, stream, hang-up, hold, charge or check
    org_id: str
    key_id: str
    run_id: str
    limited: bool  # a run or an armed cap applies
    edge: int = 0
    life: int = 0  # the id of the edge's process
    began: float = field(default_factory=time.time)
    ended: float = 0
    status: int = 0  # 0: no answer, or one that broke off
    refusal: str = ""
    scope: str = ""
    tokens: int = 0  # of output, that the provider is asked to write
    cut: str = ""  # the code with which the edge ended its stream early
    decided: bool = False  # by the ledger, even if with a 503: it waited too long, or a dead edge's holds keep it out


@dataclass
class Billed:
    at: float
    cost: int


@dataclass
class Partition:
    commands: list  # (time in milliseconds, value), from offset 0
    events: list  # values


@dataclass
class Evidence:
    attempts: list
    bill: dict  # tag -> [Billed]: the provider's own, and the tools'
    healthy: set  # runs whose true spend stays below their budget
    revoked: dict  # key id -> when the console said so
    killed: set  # lives of edges
    frozen: set  # likewise
    ledger_wait: float
    partitions: list
    replies: list  # (time in milliseconds, key, value)
    published: list  # (organization, seq, type, run id), as a subscriber got them
    verified: tuple  # the exit status and output of `runbreaker verify`
    history: tuple  # the count and the cost of all receipts, by `runbreaker sql`

    @cached_property
    def events(self):
        return [EVENTS.decode(value) for partition in self.partitions for value in partition.events]

    @cached_property
    def receipts(self):
        """Each once, in its organization's order."""
        named = {(receipt.org_id, receipt.seq): receipt for events in self.events for receipt in events.receipts}
        return [named[name] for name in sorted(named)]
