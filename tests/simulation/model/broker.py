"""The simulated log and the network around it, which loses, repeats, delays and reorders what it carries."""

from functools import partial

from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.commands import AdoptRules, Commands, Heartbeat, Tick
from runbreaker.schemas.directory import BatchEntry, LevelEntry
from tests.simulation.auditor.state import require
from tests.simulation.model.history import History
from tests.simulation.model.world import HOUR, SECOND

LEAP = 8 * HOUR


class Broker:
    def __init__(self, world, worker):
        self.senders = {}
        self.commands = 0
        self.before_adoption = 0
        self.level = 1
        self.history = History()
        self.on_batch = None
        self.records = []  # each a time, a record or None for bytes that are no command, and its writer's level
        self._world = world
        self._worker = worker
        self._skew = 0  # log time less the world's: a gap passes for the log alone, as if all else was frozen
        self._gaps = []
        self._leaps_until = 0
        self._fooled = False  # by a leap that lasted
        self._down_until = 0
        self._tick_at = None
        self._beats = {}  # each sender's latest

    @property
    def time(self):
        return self._world.now + self._skew

    def encoded(self):
        return [(time, COMMANDS.encode(record, level) if record else b"poison") for time, record, level in self.records]

    def adopt(self, level):
        self._log(Commands("migrate", 0, [AdoptRules(level)]), self.level)
        if self.level < level:  # the log is away
            self._world.after(SECOND, self.adopt, level)

    def leap(self):
        """The log's clock is hours ahead for a while, and the writers' clocks are not."""
        world = self._world
        if self.level > 1 and world.now > self._leaps_until + 200 * SECOND:
            length = world.pick([1, 3, 3, 20, 45]) * SECOND
            self._leaps_until, self._fooled = world.now + length, self._fooled or length > 30 * SECOND

    def outage(self):
        self._down_until = self._world.now + self._world.pick([1, 3, 20, 130]) * SECOND

    def gap(self):
        """Most gaps end just short of a quarter hour, where windows turn, so that calls straddle the turn."""
        world = self._world
        length = world.pick([0, 0, 0, 1, 1, 5, 22, 23, 24, 24 * 6, 24 * 20]) * HOUR
        self._gaps = [(when, skipped) for when, skipped in self._gaps if when > world.now - HOUR // 4]
        if world.now < self._leaps_until:
            return  # it would make the leap look as if it had lasted
        if length + sum(skipped for _, skipped in self._gaps) > 27 * 24 * HOUR:
            return  # a command that is 30 days late is beyond what the ledger promises to remember
        self._gaps.append((world.now, length + HOUR))
        quarter = world.pick([HOUR // 4, HOUR, HOUR])
        self._skew += length + (-self.time - world.below(5 * SECOND)) % quarter
        self._tick_at = None
        self._plan_tick()

    def rest(self, days):
        """With nothing under way, so it may be longer than the ledger remembers anything."""
        self._skew += days * 24 * HOUR
        self._tick_at = None

    def append(self, sender, record, on_sent, batch):
        self._world.after(self._latency(), self._arrive, sender, record, sender.level, on_sent, batch)

    def _latency(self):
        world = self._world
        if not world.calm and world.chance(world.weather.delay):
            return world.below(world.pick([1, 4]) * SECOND)
        return world.below(world.weather.latency + 1)

    def _arrive(self, sender, record, level, on_sent, batch):
        world, weather = self._world, self._world.weather
        if world.now < self._down_until or world.chance(weather.lose):
            sender.after(200 + world.below(SECOND), on_sent, batch, False)
            return
        self._log(record, level)
        if world.chance(weather.repeat):  # an earlier try that was given up for lost
            world.after(world.below(world.pick([0.1, 3, 100]) * SECOND), self._log, record, level)
        sender.after(self._latency(), on_sent, batch, not world.chance(weather.repeat))

    def poison(self):
        self._log(None, self.level)

    def _log(self, record, level):
        world = self._world
        if world.now < self._down_until:
            return
        self.commands += len(record.commands) if record else 1
        stamp = self.time - (world.below(50) if world.chance(0.02) else 0)  # brokers' clocks differ
        if world.now < self._leaps_until and (record is None or record.clock):
            stamp += LEAP
        self.records.append((stamp, record, level))
        output = self._worker.apply(record, stamp)
        early = [receipt for receipt in output.receipts if receipt.recorded_at > self.time and not self._fooled]
        require(not early, "a leap of the clock was believed", *early)
        self._deliver(record, output)
        self._plan_tick()

    def _deliver(self, record, output):
        self.history.take_in(output)
        for name, entry in output.directory:
            if type(entry) is LevelEntry:
                self.level, self.before_adoption = entry.level, self.commands
                for sender in self.senders.values():
                    sender.after(self._world.below(3 * SECOND), sender.adopt, entry.level)
            elif type(entry) is BatchEntry:
                is_listed = partial(self._worker.directory.get, name)
                self._world.after(self._world.below(20 * SECOND), self.on_batch, entry, is_listed)
        if output.answers:
            self._reply(record.sender, output.answers, self._beat_at(record))
        for (sender, _), answers in output.others.items():
            self._reply(sender, answers)

    def _beat_at(self, record):
        """When the record's heartbeat was made, unless it has none or repeats one."""
        for command in record.commands:
            if type(command) is Heartbeat and command.beat > self._beats.get(record.sender, 0):
                self._beats[record.sender] = command.beat
                return getattr(self.senders.get(record.sender), "beat_at", 0)
        return 0

    def _reply(self, name, answers, beat_at=0):
        world, sender = self._world, self.senders.get(name)
        if sender is None or world.chance(world.weather.lose):
            return
        sender.after(self._latency(), sender.hear, answers, beat_at)
        if world.chance(world.weather.repeat):  # as a worker that replays the log would
            sender.after(world.below(3 * SECOND), sender.hear, answers, beat_at)

    def _plan_tick(self):
        due = self._worker.next_due()
        if due is None:
            return
        moment = max(due - self._skew, self._world.now + 1, self._down_until)
        if self._tick_at is None or moment < self._tick_at:
            self._tick_at = moment
            self._world.after(moment - self._world.now, self._tick, moment)

    def _tick(self, moment):
        if moment != self._tick_at:
            return
        self._tick_at = None
        due = self._worker.next_due()
        if due is not None and due <= self.time:
            self._log(Commands("ledger", 0, [Tick()], self.time if self.level > 1 else 0), self.level)
        self._plan_tick()
