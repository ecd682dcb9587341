"""The protocol that an edge or a console keeps with the ledger. It has no I/O: `Link` drives it, as does the simulator.

Each command gets the next counter. A counter stays open until the log has the command that ends it, and heartbeats
list the open ones: that renews the lease on their holds, and lets the ledger forget the rest.

    request ──► admitted or refused
       └──► queued ──► refused
               └──► offered ──► Confirm ──► admitted or refused

A request that is given up at any point, by its caller or for want of an answer, is followed by a Cancel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, Protocol

from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.outbox import Outbox
from runbreaker.schemas.answers import Answer, Verdict
from runbreaker.schemas.commands import (
    Addressed,
    Admit,
    Cancel,
    Charge,
    Confirm,
    Defer,
    Heartbeat,
    Progress,
    Request,
    Settle,
)
from runbreaker.schemas.fields import partition_of

LEDGER_TIMEOUT: Final = 2.0
HEARTBEAT_SECONDS: Final = 0.5
URGENT_SECONDS: Final = 0.02
MAX_BACKLOG: Final = 100_000
_MAX_PROGRESS_BYTES: Final = 200_000  # in one heartbeat, so that its record fits the log; the rest go in the next


class TooManyWaitingError(Exception):
    """The request was queued, but this process already has as many waiting as it may."""


class Result(Protocol):
    """Where a command's last answer goes, such as an asyncio.Future. One that is done already is told nothing."""

    def done(self) -> bool: ...

    def set_result(self, answer: Any, /) -> None: ...

    def set_exception(self, error: Exception, /) -> None: ...


class Channel:
    """This sender's dealings with one partition."""

    __slots__ = ("beating", "heard_at", "open", "outbox", "progress", "unreported", "urgent")

    def __init__(self) -> None:
        self.outbox = Outbox()
        self.open: set[int] = set()
        self.progress: dict[int, Progress] = {}  # what no heartbeat has carried yet, oldest first
        self.urgent = False
        self.heard_at = 0.0
        self.unreported = False
        self.beating = False

    def close(self, counter: int) -> None:
        self.open.discard(counter)
        self.unreported = True
        if self.progress:
            self.progress.pop(counter, None)

    def take_progress(self) -> list[Progress]:
        taken, room = [], _MAX_PROGRESS_BYTES
        for progress in self.progress.values():
            room -= 20 + len(progress.provider_request_id.encode())
            if room < 0:
                break
            taken.append(progress)
        for progress in taken:
            del self.progress[progress.counter]
        self.urgent = self.urgent and bool(self.progress)
        return taken

    @property
    def has_news(self) -> bool:
        """A heartbeat would tell the ledger something, or be the first that it answers."""
        return bool(self.open) or self.unreported or not self.heard_at


class _Pending:
    """A command whose answer is awaited. A queued one also gives up when its partition falls silent."""

    __slots__ = ("channel", "command", "confirming", "deadline", "queued", "result", "withdraws")

    def __init__(self, channel: Channel, command: Addressed, result: Result, deadline: float, withdraws: bool) -> None:
        self.channel = channel
        self.command = command
        self.result = result
        self.deadline = deadline
        self.withdraws = withdraws
        self.queued = False
        self.confirming = False


class Sender:
    """Its driver writes each channel's outbox to the log, passes answers to `hear`, calls `beat` every
    HEARTBEAT_SECONDS, and calls `expire` at least as often. `clock` gives seconds, and never steps back."""

    def __init__(self, partitions: int, clock: Callable[[], float], max_waiting: int) -> None:
        self.channels = [Channel() for _ in range(partitions)]
        self.waiting = 0
        self._clock = clock
        self._max_waiting = max_waiting
        self._pending: dict[int, _Pending] = {}
        self._issued = 0
        self._beats = 0

    @property
    def idle(self) -> bool:
        """Neither `beat` nor `expire` has anything to do before the next command."""
        return not self._pending and not any(channel.has_news for channel in self.channels)

    @property
    def urgent(self) -> bool:
        """Some progress should not wait for the next `beat`: call `beat(early=True)` in URGENT_SECONDS."""
        return any(channel.urgent for channel in self.channels)

    def request(self, command: Request, result: Result) -> None:
        """`result` gets the final verdict. An admitted Admit stays open until `end`."""
        if type(command) is Charge:  # the money is spent already, so it is never withdrawn
            self.ask(command, result, LEDGER_TIMEOUT)
            return
        channel = self._open(command)
        self._pending[command.counter] = _Pending(channel, command, result, self._clock() + LEDGER_TIMEOUT, True)
        channel.outbox.put(command)  # type: ignore[arg-type]  # every concrete Request is a Command

    def ask(self, command: Addressed, result: Result, timeout: float) -> None:
        """`result` gets the answer. The command is sent even if that is given up."""
        channel = self._open(command)
        self._pending[command.counter] = _Pending(channel, command, result, self._clock() + timeout, False)
        channel.outbox.put(command, partial(channel.close, command.counter))  # type: ignore[arg-type]

    def withdraw(self, command: Request) -> None:
        """The caller has left, perhaps just as the verdict came."""
        if pending := self._pending.get(command.counter):
            self._forget(pending)
        if type(command) is not Charge:
            self._cancel(command)

    def begin(self, command: Admit) -> None:
        """Announce a `started` call, which gets no answer."""
        self._open(command).outbox.put(command, urgent=False)

    def end(self, command: Settle | Defer | Cancel, on_logged: Callable[[], None] | None = None) -> None:
        """End the call that has `command.counter`. It is sent at once if someone waits for `on_logged`."""
        channel = self._channel(command.org_id)
        if on_logged is None:
            channel.outbox.put(command, partial(channel.close, command.counter), False)
            return

        def logged() -> None:
            channel.close(command.counter)
            on_logged()

        channel.outbox.put(command, logged)

    def progress(self, org_id: str, progress: Progress, urgent: bool) -> None:
        """The next heartbeat carries an open call's latest progress, once."""
        channel = self._channel(org_id)
        if progress.counter in channel.open:
            channel.progress[progress.counter] = progress
            channel.urgent |= urgent

    def hear(self, partition: int, answers: Sequence[Answer]) -> None:
        """Answers may be lost, or repeated by a worker that replays the log."""
        now = self.channels[partition].heard_at = self._clock()
        for answer in answers:
            pending = self._pending.get(answer.counter)
            if pending is None or pending.result.done():
                continue
            if type(answer) is Verdict and answer.outcome in ("queued", "offered"):
                if not pending.confirming:
                    self._wait(pending, answer, now)
                continue
            self._forget(pending)
            if pending.withdraws and not _goes_upstream(pending.command, answer):
                pending.channel.close(answer.counter)
            pending.result.set_result(answer)

    def expire(self) -> None:
        """Give up on overdue answers. One sweep costs less than a timer for each call."""
        now = self._clock()
        silent_since = now - LEDGER_TIMEOUT - HEARTBEAT_SECONDS
        for pending in [
            each
            for each in self._pending.values()
            if now > each.deadline or (each.queued and each.channel.heard_at < silent_since)
        ]:
            self._give_up(pending, LogUnavailableError("the ledger did not answer in time"))

    def beat(self, *, early: bool = False) -> None:
        for channel in self.channels:
            if (channel.urgent if early else channel.has_news) and not channel.beating:
                self._beats += 1
                channel.beating, channel.unreported = True, False
                heartbeat = Heartbeat(self._beats, self._issued, list(channel.open), channel.take_progress())
                channel.outbox.put(heartbeat, partial(setattr, channel, "beating", False))

    def _channel(self, org_id: str) -> Channel:
        return self.channels[partition_of(org_id, len(self.channels))]

    def _open(self, command: Addressed) -> Channel:
        channel = self._channel(command.org_id)
        if len(channel.outbox) >= MAX_BACKLOG:
            raise LogUnavailableError(f"{MAX_BACKLOG:,} commands are already waiting for the log")
        command.counter = self._issued = self._issued + 1
        channel.open.add(command.counter)
        return channel

    def _wait(self, pending: _Pending, verdict: Verdict, now: float) -> None:
        if verdict.outcome == "offered":
            self.waiting -= pending.queued
            pending.queued, pending.confirming, pending.deadline = False, True, now + LEDGER_TIMEOUT
            pending.channel.outbox.put(Confirm(counter=verdict.counter, org_id=pending.command.org_id))
        elif pending.queued:
            return
        elif self.waiting >= self._max_waiting:
            self._give_up(pending, TooManyWaitingError(f"{self._max_waiting:,} calls are already waiting"))
        else:
            pending.queued, pending.deadline = True, now + verdict.wait_seconds + 2 * LEDGER_TIMEOUT
            self.waiting += 1

    def _forget(self, pending: _Pending) -> None:
        del self._pending[pending.command.counter]
        self.waiting -= pending.queued

    def _give_up(self, pending: _Pending, error: Exception) -> None:
        self._forget(pending)
        if pending.withdraws:
            self._cancel(pending.command)
        if not pending.result.done():
            pending.result.set_exception(error)

    def _cancel(self, command: Addressed) -> None:
        channel, counter = self._channel(command.org_id), command.counter
        channel.outbox.put(Cancel(counter=counter, org_id=command.org_id), partial(channel.close, counter))


def _goes_upstream(command: Addressed, answer: Answer) -> bool:
    return type(command) is Admit and type(answer) is Verdict and answer.outcome == "admitted"
