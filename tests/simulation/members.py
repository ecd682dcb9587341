"""What members do through the simulated console: keys, caps, policy, approvals, stops and corrections."""

from functools import partial
from itertools import count

from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Report
from runbreaker.schemas.directory import Cap, KeyEntry, MemberEntry, Policy, Price, WebhookEntry
from runbreaker.schemas.money import MAX_LIMIT
from tests.simulation.agents import CENT, TAGS
from tests.simulation.world import SECOND, ZONES

WINDOWS = ["hour", "hour", "day", "day", "week", "month", "total"]


class Members:
    def __init__(self, world, console, tenants):
        self._world = world
        self._console = console
        self._tenants = tenants
        self._names = count()
        self._acts = [self._cap] * 4 + [self._policy, self._approve, self._stop, self._correct] * 2
        self._acts += [self._key, self._housekeeping]
        for tenant in tenants:
            self._create(tenant)

    def act(self):
        self._world.pick(self._acts)(self._world.pick(self._tenants))

    def _ask(self, tenant, kind, then=None, **fields):
        self._console.ask(kind(org_id=tenant.id, actor="ada", **fields), then)

    def _member(self, tenant, role):
        name = f"member{next(self._names) % 3}"
        return MemberEntry(tenant.id, name, name, role, f"{tenant.id}/{name}")

    def _create(self, tenant):
        self._ask(
            tenant, c.CreateOrg, partial(self._found, tenant), name=tenant.id, owner=self._member(tenant, "owner")
        )

    def _found(self, tenant, done):
        if done is None:
            self._create(tenant)
            return
        self._ask(tenant, c.SetPolicy, policy=Policy(timezone=self._world.zone), fields=["timezone"])
        self._key(tenant)
        self._key(tenant)

    def _key(self, tenant):
        if len(tenant.keys) == tenant.keys.maxlen:
            self._ask(tenant, c.RevokeKey, key_id=tenant.keys.popleft())
        name = f"key{next(self._names)}"
        key = KeyEntry(tenant.id, name, name, name, tags=self._world.pick([*TAGS, {"team": "fixed"}]))
        self._ask(tenant, c.CreateKey, lambda done: done and tenant.keys.append(name), key=key)

    def _cap(self, tenant):
        """A cap is of interest only near what is spent, so set it high, read the spend, and bring it down."""
        world = self._world
        key_id, window = world.pick(["", *tenant.keys]), world.pick(WINDOWS)
        set_cap = partial(self._ask, tenant, c.SetCap, key_id=key_id, window=window)

        def lower(report):
            rows = report.caps if isinstance(report, Report) else []
            spent = sum(row.spent for row in rows if (row.key_id, row.cap.window) == (key_id, window))
            limit = 0 if world.chance(0.03) else spent + world.pick([0, 5, 20, 50, 50, 200, 500]) * CENT
            set_cap(cap=Cap(window, limit, armed=world.chance(0.8), mode=world.pick(["line", "line", "loose"])))
            world.after(world.below(world.pick([2, 6, 20]) * SECOND), partial(set_cap, cap=None))

        def read(_):
            self._console.ask(c.Inspect(org_id=tenant.id, key_ids=[key_id] if key_id else []), lower)

        set_cap(read, cap=Cap(window, MAX_LIMIT))

    def _policy(self, tenant):
        world = self._world
        choices = {
            "self_declare_threshold": [20 * CENT, 60 * CENT, 2500 * CENT],
            "default_budget": [5 * CENT, 40 * CENT, 2500 * CENT],
            "default_mode": ["line", "strict", "loose"],
            "on_expiry": ["refuse", "observe"],
            "max_wait_seconds": [0, 1, 5, 300, 300],
            "warn_at": [[], [800_000], [900_000, 500_000, 1_000_000]],
            "timezone": [world.zone] * 4 + [world.pick(list(ZONES)), "Nowhere/Land"],
        }
        fields = world.rng.sample(list(choices), 2)
        policy = Policy(**{name: world.pick(choices[name]) for name in fields})
        self._ask(tenant, c.SetPolicy, policy=policy, fields=fields)

    def _approve(self, tenant):
        run_id = tenant.run_id(self._world.below(6) - 3)
        self._ask(tenant, c.Approve, run_id=run_id, budget=self._world.pick([10, 30, 80, 4000, 9000]) * CENT)

    def _stop(self, tenant):
        self._ask(tenant, c.Stop, run_id=tenant.run_id(1 - self._world.below(10)))

    def _correct(self, tenant):
        """A member's guess at which calls are estimates is mostly wrong, so guess often."""
        for _ in range(min(len(tenant.calls), 6)):
            cost = self._world.pick([0, CENT // 2, 3 * CENT])
            self._ask(tenant, c.Correct, call_id=self._world.pick(tenant.calls), cost=cost)

    def _housekeeping(self, tenant):
        world = self._world
        name = f"hook{world.below(2)}"
        kind, fields = world.pick(
            [
                (c.SetPrice, {"model": "org/m", "price": world.pick([None, Price(3, 15)])}),
                (c.AddMember, {"member": self._member(tenant, world.pick(["owner", "viewer"]))}),
                (c.RemoveMember, {"member_id": f"member{world.below(3)}"}),
                (c.AddWebhook, {"webhook": WebhookEntry(tenant.id, name, "https://hooks.example/", name)}),
                (c.RemoveWebhook, {"webhook_id": name}),
                (c.CreateOrg, {"name": "again", "owner": self._member(tenant, "owner")}),
            ]
        )
        self._ask(tenant, kind, **fields)
