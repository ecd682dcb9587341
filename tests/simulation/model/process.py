"""A simulated edge or console: the real sender, driven in simulated time as `Link` drives it in real time."""

from runbreaker.log.sender import HEARTBEAT_SECONDS, URGENT_SECONDS, Sender
from runbreaker.schemas.commands import Commands
from runbreaker.schemas.levels import LEVEL, fits
from tests.simulation.model.world import SECOND

BEAT = int(HEARTBEAT_SECONDS * SECOND)


class Callback:
    """Calls `then` with the answer, or with None if that was given up."""

    def __init__(self, then):
        self._then = then
        self._done = False

    def done(self):
        return self._done

    def set_result(self, answer):
        self._done = True
        if self._then:
            self._then(answer)

    def set_exception(self, error):
        self.set_result(None)


class Process:
    def __init__(self, world, broker, name):
        self.id = name
        self.alive = True
        self.level = broker.level
        self._world = world
        self._broker = broker
        self._sender = Sender(1, lambda: world.now / SECOND, world.weather.limits)
        self._outbox = self._sender.channels[0].outbox
        self._outbox.on_put = self._send
        self._sending = self._paused_until = 0
        self._awake = False
        self.calls = {}  # those that a provider is answering
        self.beat_at = 0  # when the latest heartbeat was made
        self._in_touch_at = 0  # the same, of those that were answered
        broker.senders[name] = self

    def after(self, delay, action, *arguments):
        """Like the world's, but a dead process does nothing and a paused one does it late."""
        self._world.after(delay, self._wake, action, arguments)

    def _wake(self, action, arguments):
        if not self.alive:
            return
        if self._world.now < self._paused_until:
            self._world.after(self._paused_until - self._world.now, self._wake, action, arguments)
        else:
            action(*arguments)

    @property
    def paused(self):
        return self._world.now < self._paused_until

    def pause(self, duration):
        self._paused_until = self._world.now + duration

    def adopt(self, level):
        self.level = max(self.level, level)

    def die(self):
        self.alive = False
        for call in self.calls:
            call.lose_connection()
        del self._broker.senders[self.id]

    def request(self, command, then):
        """`then(verdict)` with the final verdict, or with None. Returns what a caller who leaves first does."""
        if not self._may_write(command):
            return lambda: None
        result = Callback(then)
        pending = self._sender.request(command, result)

        def hang_up():
            if not result.done():
                result.set_result(None)
                self._sender.withdraw(pending)

        return hang_up

    def begin(self, command):
        """Announce a call without asking, as the edges of earlier releases do under no limit."""
        self._sender._open(self._sender.channels[0], command)
        self._outbox.put(command)

    def end(self, command):
        self._sender.end(command)

    def ask(self, command, then=None):
        if self._may_write(command):
            self._sender.ask(command, Callback(then))

    def progress(self, org_id, progress, urgent=True):
        urgent = urgent and bool(progress.hold)
        self._sender.progress(org_id, progress, urgent)
        if urgent:
            self.after(int(URGENT_SECONDS * SECOND), self._report, True)

    def watch(self, org_id, counter, on_verdict):
        self._sender.watch(org_id, counter, on_verdict)

    @property
    def silence(self):
        return self._sender.silent_for("") * SECOND

    def note_gap(self, call):
        reply = call.reply
        reply.out_of_touch = max(reply.out_of_touch, self._world.now - max(self._in_touch_at, reply.began_at))

    def hear(self, answers, beat_at):
        """`beat_at` is given if these answer a heartbeat."""
        if beat_at > self._in_touch_at:
            for call in self.calls:
                self.note_gap(call)
            self._in_touch_at = beat_at
        self._sender.hear(0, answers)

    def _may_write(self, command):
        return self.level == LEVEL or fits(command, self.level)

    def _report(self, early):
        for call in list(self.calls):
            call.report()
        channel = self._sender.channels[0]
        was_beating = channel.beating
        self._sender.beat(early=early)
        if channel.beating and not was_beating:
            self.beat_at = self._world.now

    def _beat(self):
        """An idle process sleeps, so that the simulation can end."""
        self._sender.expire()
        self._report(False)
        self._awake = not self._sender.idle
        if self._awake:
            self.after(BEAT, self._beat)

    def _send(self, urgent=True):
        """A link has one record under way at a time. The ledger may not count on that, so some seeds allow more."""
        if not self._awake and not self._sender.idle:
            self._awake = True
            self.after(self._world.below(BEAT), self._beat)
        if self._sending < (4 if self._world.weather.reorder else 1) and (outgoing := self._outbox.take()):
            self._sending += 1
            clock = self._broker.time if self.level > 1 else 0
            record = Commands(self.id, 0, [command for command, _ in outgoing], clock)
            self._broker.append(self, record, self._sent, outgoing)

    def _sent(self, outgoing, logged):
        self._sending -= 1
        (self._outbox.logged if logged else self._outbox.put_back)(outgoing)
        self._send()
