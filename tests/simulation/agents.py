"""What callers do through the simulated edges: model calls, checks, tool holds and charges, on runs or without."""

from collections import deque
from functools import partial
from itertools import count

from msgspec.structs import replace

from runbreaker.schemas.commands import (
    Admit,
    Bill,
    Cancel,
    Charge,
    Check,
    Defer,
    Finish,
    Hold,
    Inspect,
    Quote,
    RunTerms,
    Settle,
    SettleHold,
)
from runbreaker.schemas.fields import call_id_of

CENT = 10**7
TOKEN = 10_000  # an output token's price; amounts are mostly round, so that spend often lands on a line exactly
BUDGETS = [None, *(cents * CENT for cents in (0, 2, 5, 10, 10, 25, 25, 50, 50, 100, 100, 200, 5000))]
MODES = ["", "line", "line", "strict", "strict", "loose"]
HOPELESS = {"budget_exceeded", "run_expired", "run_stopped", "invalid_api_key", "invalid_run_parent"}
TAGS = [{}, {}, {"team": "search"}, {"team": "ads", "customer": "acme"}]


class Tenant:
    """What one organization's callers and members know of it."""

    def __init__(self, org_id, pool):
        self.id = org_id
        self.keys = deque(maxlen=3)
        self.runs = deque(maxlen=pool)  # each a key and the run's terms
        self.old_runs = deque(maxlen=200)
        self.calls = deque(maxlen=100)
        self.spends = deque(maxlen=8)
        self.named = 0

    def run_id(self, ahead=0):
        return f"run/{self.named + ahead}"  # the same in every organization


class Agents:
    def __init__(self, world, edges, tenants):
        self._world = world
        self._edges = edges
        self._tenants = tenants
        self._names = count()
        self._acts = [self._call] * 24 + [self._burst, self._started, self._check, self._check, self._charge]
        self._acts += [self._hold] * 3 + [self._repeat_spend, self._look]

    def act(self):
        world = self._world
        tenant, edge = world.pick(self._tenants), world.pick(self._edges)
        if tenant.keys and not edge.paused:
            key_id, run = self._choose_run(tenant)
            world.pick(self._acts)(
                edge, tenant, {"org_id": tenant.id, "key_id": key_id, "run": run, "tags": world.pick(TAGS)}
            )

    def _choose_run(self, tenant):
        world = self._world
        roll = world.rng.random()
        if roll < 0.08:
            return world.pick(tenant.keys), RunTerms()
        if roll < 0.13 or not tenant.runs:
            return self._new_run(tenant)
        key_id, run = world.pick(tenant.old_runs if roll < 0.16 else tenant.runs)
        if roll > 0.97:
            key_id = world.pick(tenant.keys)
        if world.chance(0.015):
            run = replace(run, budget=world.pick(BUDGETS), mode=world.pick(MODES), ttl=60)
        return key_id, run

    def _new_run(self, tenant):
        world = self._world
        parent = ""
        if tenant.runs and world.chance(world.weather.nesting):
            parent = world.pick([tenant.runs[-1], world.pick(tenant.runs), world.pick(tenant.runs)])[1].id
        elif world.chance(0.01):
            parent = world.pick(["unknown", tenant.run_id(1)])
        tenant.named += 1
        run = RunTerms(tenant.run_id(), world.pick(BUDGETS), world.pick([60, 60, 90, 3600]), world.pick(MODES), parent)
        entry = world.pick(tenant.keys), run
        tenant.runs.append(entry)
        tenant.old_runs.append(entry)
        return entry

    def _quote(self):
        world = self._world
        if world.chance(0.02):
            return Quote(0, output_limit=1000, least_output=256, free=True)
        fixed, limit = (
            world.pick([CENT // 4, CENT // 2, CENT, 1 + world.below(CENT)]),
            world.pick([100, 750, 1000, 8000]),
        )
        return Quote(
            estimate=fixed + limit * TOKEN,
            ceiling=fixed * world.pick([1, 2]),
            output_rate=TOKEN * 10**6 + world.pick([0, 0, 0, 1]),
            output_limit=limit,
            least_output=min(limit, 256),
            unbounded="tools" if world.chance(0.02) else "",
        )

    def _bill(self, hold):
        world = self._world
        if world.chance(world.weather.overruns):
            cost = hold * 2
        else:
            cost = world.pick([hold, hold, hold // 2, hold // 10, world.below(hold), 0])
        return Bill(cost, estimated=world.chance(0.05), model="m", input_tokens=1000, output_tokens=cost // TOKEN)

    def _duration(self):
        return self._world.below(self._world.pick([50, 500, 1000, 3000, 3000, 20_000]))

    def _request(self, edge, command, then):
        hang_up = edge.request(command, partial(self._decided, command, then))
        if self._world.chance(0.03):
            edge.after(self._duration(), hang_up)

    def _decided(self, command, then, verdict):
        if verdict is None:
            return
        if verdict.outcome == "admitted":
            if then:
                then(command, verdict)
        elif verdict.code in HOPELESS and verdict.scope in ("", "run") and self._world.chance(0.7):
            runs = next(tenant.runs for tenant in self._tenants if tenant.id == command.org_id)
            for entry in [entry for entry in runs if entry[1].id == command.run.id]:
                runs.remove(entry)

    def _call(self, edge, tenant, who):
        self._request(edge, Admit(**who, model="m", quote=self._quote()), partial(self._upstream, edge, tenant))

    def _burst(self, edge, tenant, who):
        for _ in range(self._world.pick([3, 8, 20])):
            if not (edge := self._world.pick(self._edges)).paused:
                self._call(edge, tenant, who)

    def _started(self, edge, tenant, who):
        """Under no armed limit, as far as this edge has heard."""
        command = Admit(**who | {"run": RunTerms()}, model="m", quote=self._quote(), started=True)
        edge.begin(command)
        edge.after(self._duration() // 10, self._settle, edge, command, self._bill(command.quote.estimate))

    def _upstream(self, edge, tenant, command, verdict):
        world = self._world
        tenant.calls.append(call_id_of(edge.id, command.counter))
        if world.chance(0.02):
            edge.end(Cancel(counter=command.counter, org_id=tenant.id))
        elif world.chance(0.04):
            edge.after(self._duration(), self._defer, edge, command, verdict.hold)
        else:
            edge.after(self._duration(), self._settle, edge, command, self._bill(verdict.hold))

    def _settle(self, edge, command, bill):
        edge.end(
            Settle(counter=command.counter, org_id=command.org_id, key_id=command.key_id, tags=command.tags, bill=bill)
        )

    def _defer(self, edge, command, hold):
        response_id = f"resp_{next(self._names)}"
        ttl = self._world.pick([2, 10, 60])
        edge.end(Defer(counter=command.counter, org_id=command.org_id, response_id=response_id, ttl=ttl))
        self._settle_later(command, hold, response_id=response_id)

    def _settle_later(self, command, hold, **name):
        """Perhaps never, perhaps twice, and through any edge."""
        world = self._world
        bill = self._bill(hold)
        for _ in range(world.pick([0, 1, 1, 1, 1, 1, 2])):
            settle = SettleHold(org_id=command.org_id, key_id=command.key_id, bill=bill, **name)
            world.after(self._duration(), self._ask, settle)

    def _ask(self, command):
        edge = self._world.pick(self._edges)
        edge.after(0, edge.ask, command)

    def _check(self, edge, tenant, who):
        self._request(edge, Check(**who), None)

    def _spend(self, kind, tenant, who, **more):
        world = self._world
        command = kind(**who, amount=world.pick([0, 1, CENT, CENT, 4 * CENT]), label="image", **more)
        if world.chance(0.6):
            command.idempotency_key = command.request_hash = f"once-{next(self._names)}"
            tenant.spends.append(command)
        return command

    def _hold(self, edge, tenant, who):
        command = self._spend(Hold, tenant, who, ttl=self._world.pick([1, 5, 30]))
        self._request(edge, command, partial(self._use_tool, tenant))

    def _use_tool(self, tenant, command, verdict):
        tenant.calls.append(verdict.call_id)
        self._settle_later(command, command.amount, hold_id=verdict.call_id)

    def _charge(self, edge, tenant, who):
        self._request(edge, self._spend(Charge, tenant, who), None)

    def _repeat_spend(self, edge, tenant, who):
        if tenant.spends:
            command = replace(self._world.pick([tenant.spends[-1], self._world.pick(tenant.spends)]))
            if self._world.chance(0.2):
                command.amount, command.request_hash = command.amount + 1, "another body"
            self._request(edge, command, partial(self._use_tool, tenant) if type(command) is Hold else None)

    def _look(self, edge, tenant, who):
        run_id = who["run"].id
        if run_id and self._world.chance(0.4):
            edge.ask(Finish(org_id=tenant.id, key_id=who["key_id"], run_id=run_id))
        else:
            edge.ask(Inspect(org_id=tenant.id, run_ids=[run_id or "unknown"], key_ids=list(tenant.keys)))
