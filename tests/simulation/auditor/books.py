"""The auditor's own account of each organization, kept the slow and plain way."""

from dataclasses import dataclass, field
from datetime import datetime

from runbreaker.schemas.directory import Policy
from runbreaker.schemas.zones import zone

SECOND = 1000
DAY = 86_400 * SECOND
WINDOWS = ("hour", "day", "week", "month", "total")


class Violation(AssertionError):
    """The ledger broke the rule named `rule`."""

    def __init__(self, rule, facts):
        super().__init__(f"{rule}: {facts}")
        self.rule = rule


def require(truth, rule, *facts):
    if not truth:
        raise Violation(rule, "\n  ".join(map(str, facts)))


def window_names(time, timezone):
    """Two moments share a window if the calendar on the wall names it the same. A repeated hour is two hours."""
    wall = datetime.fromtimestamp(time // SECOND, zone(timezone))
    day = wall.date()
    hour_began = time // SECOND - wall.minute * 60 - wall.second
    return hour_began, day, day.isocalendar()[:2], (day.year, day.month), None


@dataclass(slots=True, eq=False)
class Meter:
    """`doubtful` is the part of `spent` that is only a dead edge's holds."""

    spent: int = 0
    held: int = 0
    doubtful: int = 0

    @property
    def certain(self):
        return self.spent - self.doubtful


@dataclass(slots=True, eq=False, kw_only=True)
class Run(Meter):
    id: str
    key_id: str
    mode: str
    budget: int
    declared: int
    cut_by_policy: bool
    tags: dict
    expires_at: int
    chain: list = field(default_factory=list, repr=False)  # itself, then its ancestors
    state: str = "open"
    tripping: bool = False  # for want of room, at some point among this command's verdicts
    own_spent: int = 0
    announced: set = field(default_factory=set)
    # For the overshoot bound: spend that no hold covered, and the most that the budget and a hold have been.
    uncovered: int = 0
    top_budget: int = 0
    top_hold: int = 0


@dataclass(slots=True, eq=False)
class Account:
    """A key, or the organization as a whole."""

    scope: str
    tags: dict = field(default_factory=dict)
    revoked: bool = False
    caps: dict = field(default_factory=dict)
    meters: dict = field(default_factory=lambda: {window: Meter() for window in WINDOWS})


@dataclass(slots=True, eq=False)
class Call:
    """A request. Its state is new, queued, offered, held, timed (a hold with a TTL), booked or over.

    A booked call may yet be corrected: its cost is an `estimate`, or it `lapsed` and its real bill has not come.
    """

    id: str
    sender: str
    request: object
    key: Account | None = field(repr=False)
    chain: list = field(default_factory=list)
    state: str = "new"
    hold: int = 0  # while it waits, the hold that it asks for
    meters: list = field(default_factory=list, repr=False)
    cost: int = 0
    doubtful: bool = False
    estimate: bool = False
    lapsed: bool = False
    forsaken: bool = False  # a waiting check whose sender fell silent: it may have been dropped, with no receipt
    withdrawn: bool = False
    shared: bool = False  # a repeat under its idempotency key was told of it
    queue: tuple = field(default=(), repr=False)
    deadline: int = 0
    charged_at: int = 0


class Org:
    def __init__(self, org_id):
        self.id = org_id
        self.seq = 0
        self.hash = ""
        self.policy = Policy()
        self.account = Account("org")
        self.keys = {}
        self.runs = {}
        self.approvals = {}
        self.calls = {}
        self.waiters = {}  # in the order of their arrival
        self.deferred = {}
        self.idempotent = {}
        self.changed = False  # since the waiters were last looked at
        self._windows = None

    def turn_windows(self, time):
        names = window_names(time, self.policy.timezone)
        for window, old, new in zip(WINDOWS, self._windows or names, names, strict=True):
            if old != new:
                self.changed = True
                for account in (self.account, *self.keys.values()):
                    account.meters[window] = Meter()
        self._windows = names

    def rename_windows(self, time):
        """A new time zone resets nothing: the windows under way go on, and end when that zone's do."""
        self._windows = window_names(time, self.policy.timezone)

    def caps_over(self, call):
        for account in (call.key, self.account):
            for cap in account.caps.values():
                yield account.scope, cap, account.meters[cap.window]

    def first_with_key(self, call, now):
        """The request of the last 24 hours that had this one's idempotency key, unless it was withdrawn."""
        request = call.request
        first, time = self.idempotent.get((request.key_id, getattr(request, "idempotency_key", "")), (None, 0))
        return first if first and not first.withdrawn and now < time + DAY else None

    def remember_key(self, call, now):
        if call.request.idempotency_key:
            require(self.first_with_key(call, now) is None, "idempotency key took effect twice", call)
            self.idempotent[call.request.key_id, call.request.idempotency_key] = call, now

    def place(self, call, hold, state):
        self.calls[call.id] = call
        call.hold, call.state = hold, state
        call.meters = [*call.chain, *call.key.meters.values(), *self.account.meters.values()]
        for meter in call.meters:
            meter.held += hold
        for run in call.chain:
            run.top_hold = max(run.top_hold, hold)

    def release(self, call):
        self.changed |= call.state != "new"
        if call.state in ("offered", "held", "timed"):
            for meter in call.meters:
                meter.held -= call.hold
        self.waiters.pop(call.id, None)
        self.calls.pop(call.id, None)
        call.state = "over"

    def spend(self, call, cost, doubtful, covered):
        """Make `cost` the call's whole cost, in the windows of its admission."""
        self.changed = True
        difference = cost - call.cost
        doubt = cost * doubtful - call.cost * call.doubtful
        for meter in call.meters:
            meter.spent += difference
            meter.doubtful += doubt
        for run in call.chain:
            run.uncovered += max(cost - covered, 0)
        if call.chain:
            call.chain[0].own_spent += difference
        call.cost, call.doubtful = cost, doubtful
