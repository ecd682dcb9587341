"""A simulated edge or console. It keeps to the protocol of `runbreaker.log.link`, in simulated time."""

from dataclasses import dataclass

from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Admit, Cancel, Commands, Confirm, Heartbeat
from tests.simulation.world import SECOND

TIMEOUT = 2 * SECOND
BEAT = SECOND // 2


@dataclass(slots=True)
class Pending:
    command: object
    then: object
    deadline: int
    withdraws: bool
    queued: bool = False
    confirming: bool = False


class Sender:
    def __init__(self, world, broker, name):
        self.id = name
        self.alive = True
        self._world = world
        self._broker = broker
        self._issued = self._beats = self._sending = self._heard_at = self._paused_until = 0
        self._open = set()
        self._pending = {}
        self._outbox = []
        self._unreported = self._beating = self._awake = False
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

    def die(self):
        self.alive = False
        del self._broker.senders[self.id]

    def request(self, command, then):
        """`then(verdict)` with the final verdict, or with None if the request was given up."""
        self._number(command)
        self._pending[command.counter] = Pending(command, then, self._world.now + TIMEOUT, True)
        self._put(command)

    def hang_up(self, counter):
        """The caller left before the final verdict."""
        if counter in self._pending:
            self._give_up(self._pending[counter])

    def begin(self, command):
        self._number(command)
        self._put(command)

    def end(self, command):
        self._put(command, ends=True)

    def ask(self, command, then=None):
        self._number(command)
        self._pending[command.counter] = Pending(command, then, self._world.now + TIMEOUT, False)
        self._put(command, ends=True)

    def hear(self, answers):
        now = self._heard_at = self._world.now
        for answer in answers:
            pending = self._pending.get(answer.counter)
            if pending is None:
                continue
            outcome = answer.outcome if type(answer) is Verdict else ""
            if outcome == "queued":
                if not pending.queued and not pending.confirming:
                    pending.queued, pending.deadline = True, now + answer.wait_seconds * SECOND + 2 * TIMEOUT
            elif outcome == "offered":
                if not pending.confirming:
                    pending.queued, pending.confirming, pending.deadline = False, True, now + TIMEOUT
                    self._put(Confirm(counter=answer.counter, org_id=pending.command.org_id))
            else:
                del self._pending[answer.counter]
                if outcome == "refused" or (outcome and type(pending.command) is not Admit):
                    self._close(answer.counter)
                if pending.then:
                    pending.then(answer)

    def _number(self, command):
        command.counter = self._issued = self._issued + 1
        self._open.add(command.counter)
        if not self._awake:
            self._awake = True
            self.after(self._world.below(BEAT), self._beat)

    def _close(self, counter):
        self._open.discard(counter)
        self._unreported = True

    def _give_up(self, pending):
        command = pending.command
        del self._pending[command.counter]
        if pending.withdraws:
            self._put(Cancel(counter=command.counter, org_id=command.org_id), ends=True)
        if pending.then:
            pending.then(None)

    def _beat(self):
        now = self._world.now
        silent = self._heard_at < now - TIMEOUT - BEAT
        for pending in [each for each in self._pending.values() if now > each.deadline or (silent and each.queued)]:
            self._give_up(pending)
        if not self._beating and (self._open or self._unreported):
            self._beats += 1
            self._beating, self._unreported = True, False
            self._put(Heartbeat(self._beats, self._issued, sorted(self._open)))
        self._awake = bool(self._open or self._unreported or self._pending)
        if self._awake:
            self.after(BEAT, self._beat)

    def _put(self, command, ends=False):
        self._outbox.append((command, ends))
        self._send()

    def _send(self):
        """A link has one record under way at a time. The ledger may not count on that, so some seeds allow more."""
        if self._outbox and self._sending < (4 if self._world.weather.reorder else 1):
            batch, self._outbox = self._outbox[:64], self._outbox[64:]
            self._sending += 1
            self._broker.append(self, Commands(self.id, 0, [command for command, _ in batch]), self._sent, batch)

    def _sent(self, batch, logged):
        self._sending -= 1
        if not logged:
            self._outbox[:0] = batch
        else:
            for command, ends in batch:
                if ends:
                    self._close(command.counter)
                elif type(command) is Heartbeat:
                    self._beating = False
        self._send()
