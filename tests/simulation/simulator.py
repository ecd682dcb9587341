"""One seed's simulation, from an empty ledger to the moment when nothing is left under way."""

from itertools import count

from runbreaker.schemas.commands import Inspect
from runbreaker.schemas.levels import LEVEL
from tests.simulation.model.agents import Agents
from tests.simulation.model.broker import Broker
from tests.simulation.model.members import Members
from tests.simulation.model.process import Process
from tests.simulation.model.provider import Provider
from tests.simulation.model.tenant import Tenant
from tests.simulation.model.worker import SteadyWorker, Worker
from tests.simulation.model.world import SECOND, World
from tests.simulation.witness import Witness

EARLY = 6000  # commands; a longer seed spends the rest at the newest level
RESTARTING = 3  # one seed in so many also crashes and restores a second ledger, which nearly doubles its cost


def simulate(seed, commands):
    return Simulation(seed, restarts=seed % RESTARTING == 0).run(commands)


class Simulation:
    """It begins at level 1 and ends at `level`. Each adoption comes at once or with calls in flight."""

    def __init__(self, seed, level=LEVEL, witness=None, restarts=True):
        self._level = level
        self.world = world = World(seed)
        witness = witness or Witness()
        self._provider = witness.auditor.promise.provider = Provider(world)
        self.worker = Worker(witness, world) if restarts else SteadyWorker(witness)
        self.broker = Broker(world, self.worker)
        self._names = count()
        self._edges = [self._new_edge() for _ in range(world.weather.edges)]
        self._tenants = [Tenant(f"org{number}", world.weather.pool) for number in range(world.weather.orgs)]
        self._console = Process(world, self.broker, "console")

    def run(self, commands):
        """Raises Violation if the auditor finds fault."""
        world, weather, broker = self.world, self.world.weather, self.broker
        agents = Agents(world, self._edges, self._tenants, self._provider)
        members = Members(world, self._console, self._tenants, broker)
        broker.on_batch = agents.poll
        self._start_work(agents, members)
        for level in range(2, self._level + 1):
            if level == self._level or not weather.skips_levels:
                self._adopt(level, broker.commands + min(commands, EARLY) * world.pick([0, 0.05, 0.2]))
        if weather.rests:
            self._work_until(commands * 0.6)
            broker.rest(weather.rests)
            self._start_work(agents, members)
        self._work_until(max(commands, broker.commands + commands * 0.2))
        self.worker.crash()
        self._inspect_all()
        self.worker.witness.auditor.finish()
        return self

    def _adopt(self, level, after_commands):
        self.world.run(until=lambda: self.broker.commands >= after_commands)
        self.broker.adopt(level)

    def _start_work(self, agents, members):
        world, weather = self.world, self.world.weather
        world.calm = False
        world.every(weather.arrivals, agents.act)
        world.every(weather.changes, members.act)
        world.every(weather.deaths, self._kill_edge)
        world.every(weather.pauses, lambda: world.pick(self._edges).pause(world.pick([1, 5, 40, 70]) * SECOND))
        world.every(weather.outages, self.broker.outage)
        world.every(weather.gaps, self.broker.gap)
        world.every(weather.leaps, self.broker.leap)
        world.every(weather.crashes, self.worker.crash)
        world.every(1, self.worker.checkpoint)
        world.every(0.02, self.broker.poison)

    def _work_until(self, commands):
        """Then let all that is under way end."""
        self.world.run(until=lambda: self.broker.commands >= commands)
        self.world.calm = True
        self.world.run()

    def _new_edge(self):
        return Process(self.world, self.broker, f"edge{next(self._names)}")

    def _kill_edge(self):
        index = self.world.below(len(self._edges))
        self._edges[index].die()
        self._edges[index] = self._new_edge()

    def _inspect_all(self):
        """Has the ledger state every run's figures, for the auditor to compare with its own."""
        for tenant in self._tenants:
            ids = [tenant.run_id(-back) for back in range(tenant.named)]
            for start in range(0, len(ids), 500):
                self._console.ask(Inspect(org_id=tenant.id, run_ids=ids[start : start + 500]))
        self.world.run()
