"""An edge's or a console's conversation with the ledger, over any log.

Each command gets the next counter. A counter stays open until the log has the command that ends it, and heartbeats
list the open ones: that renews the lease on their holds, and lets the ledger forget the rest.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final

from runbreaker.log.interface import Log, LogUnavailableError
from runbreaker.log.outbox import Outbox
from runbreaker.schemas.answers import Answer, Done, Report, Verdict
from runbreaker.schemas.codec import check
from runbreaker.schemas.commands import (
    Admit,
    Cancel,
    Change,
    Charge,
    Check,
    Command,
    Commands,
    Confirm,
    Defer,
    Finish,
    Heartbeat,
    Hold,
    Inspect,
    Settle,
    SettleHold,
)
from runbreaker.schemas.directory import KeyEntry, MemberEntry
from runbreaker.schemas.fields import call_id_of, partition_of

LEDGER_TIMEOUT: Final = 2.0
CHANGE_TIMEOUT: Final = 10.0  # long enough to outlast a worker's failover
MAX_BACKLOG: Final = 100_000
MAX_SILENCE: Final = 300.0
_HEARTBEAT_SECONDS: Final = 0.5
_WATCH_SECONDS: Final = 0.05


class TooManyWaitingError(Exception):
    """The request was queued, but this process already has as many waiting as it may."""


class _Lane:
    """This sender's dealings with one partition."""

    __slots__ = ("beating", "heard_at", "open", "outbox", "unreported")

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.open: set[int] = set()
        self.heard_at = 0.0
        self.unreported = False
        self.beating = False

    def end(self, counter: int) -> None:
        self.open.discard(counter)
        self.unreported = True


class _Pending:
    """A command whose answer is awaited. A queued one also gives up when its partition falls silent."""

    __slots__ = ("answer", "confirming", "deadline", "lane", "queued")

    def __init__(self, lane: _Lane, answer: asyncio.Future[Answer], deadline: float, confirming: bool) -> None:
        self.confirming = confirming
        self.lane = lane
        self.answer = answer
        self.deadline = deadline
        self.queued = False


class Link:
    """Every method that takes a command raises MalformedError, and sends nothing, if a value is out of bounds."""

    def __init__(self, log: Log, *, max_waiting: int = 10_000) -> None:
        self.id = secrets.token_hex(8)
        self.directory = log.directory
        self.waiting = 0
        self._log = log
        self._max_waiting = max_waiting
        self._reply_to = secrets.randbits(16)
        self._lanes: list[_Lane] = []
        self._pending: dict[int, _Pending] = {}
        self._issued = 0
        self._beats = 0
        self._ready = False

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        await self._log.start(self.id, self._reply_to, self._on_answers)
        self._lanes = [_Lane(Outbox(partial(self._append, number))) for number in range(self._log.partitions)]
        self._tasks = [asyncio.create_task(self._beat()), asyncio.create_task(self._watch())]

    async def stop(self, timeout: float = 10.0) -> None:
        """Give the log `timeout` seconds to take what is left, then disconnect."""
        deadline = time.monotonic() + timeout
        while self.backlog and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()
        for lane in self._lanes:
            lane.outbox.close()
        await self._log.stop()

    @property
    def ready(self) -> bool:
        """Every partition's ledger has answered once."""
        self._ready = self._ready or (bool(self._lanes) and all(lane.heard_at for lane in self._lanes))
        return self._ready

    @property
    def backlog(self) -> int:
        """Commands that the log has not yet taken."""
        return sum(len(lane.outbox) for lane in self._lanes)

    def call_id(self, counter: int) -> str:
        return call_id_of(self.id, counter)

    async def key(self, secret: str) -> KeyEntry | None:
        """The working key with this secret. One made a moment ago on any console is found."""
        key = self.directory.key(secret)
        if key is None:
            await self._refresh_directory()
            key = self.directory.key(secret)
        return None if key is None or key.revoked_at else key

    async def member(self, token: str) -> MemberEntry | None:
        """The present member with this token. One added a moment ago on any console is found."""
        member = self.directory.member(token)
        if member is None:
            await self._refresh_directory()
            member = self.directory.member(token)
        return None if member is None or member.removed_at else member

    async def request(self, command: Admit | Check | Hold | Charge) -> Verdict:
        """The final verdict, `admitted` or `refused`, after any wait. An admitted Admit must be ended with `end`.

        If this raises or is cancelled, the request is withdrawn. A Charge is not: the money is spent already.
        """
        lane = self._open(command)
        counter = command.counter
        if isinstance(command, Charge):
            verdict = await self._exchange(lane, counter, command, LEDGER_TIMEOUT, ends=True)
            assert isinstance(verdict, Verdict)
            return verdict
        try:
            verdict = await self._exchange(lane, counter, command, LEDGER_TIMEOUT)
            if isinstance(verdict, Verdict) and verdict.outcome == "offered":
                confirm = Confirm(counter=counter, org_id=command.org_id)
                verdict = await self._exchange(lane, counter, confirm, LEDGER_TIMEOUT)
        except BaseException:
            lane.outbox.put(Cancel(counter=counter, org_id=command.org_id), partial(lane.end, counter))
            raise
        assert isinstance(verdict, Verdict)
        if verdict.outcome == "refused" or not isinstance(command, Admit):
            lane.end(counter)
        return verdict

    def begin(self, command: Admit) -> None:
        """Announce a `started` call without waiting; end it with `end`. Raises if it might never be receipted."""
        if self._log.silent_for() > MAX_SILENCE:
            raise LogUnavailableError(f"the log has been out of reach for over {MAX_SILENCE:.0f} seconds")
        self._open(command).outbox.put(command, linger=self._log.settle_linger)

    def end(self, command: Settle | Defer | Cancel) -> None:
        """End the call that has `command.counter`. The command is kept until the log has it."""
        check(command)
        lane = self._lane(command.org_id)
        lane.outbox.put(command, partial(lane.end, command.counter), self._log.settle_linger)

    async def end_and_wait(self, command: Settle | Defer) -> None:
        """`end`, giving the log up to LEDGER_TIMEOUT to take the command. Raises nothing if it takes longer."""
        check(command)
        lane, logged = self._lane(command.org_id), asyncio.Event()

        def on_logged() -> None:
            lane.end(command.counter)
            logged.set()

        lane.outbox.put(command, on_logged)
        with suppress(TimeoutError):
            async with asyncio.timeout(LEDGER_TIMEOUT):
                await logged.wait()

    async def ask(
        self, command: SettleHold | Finish | Inspect | Change, timeout: float = LEDGER_TIMEOUT
    ) -> Done | Report:
        """The ledger's answer. After LogUnavailableError the command is still sent, and may yet take effect."""
        lane = self._open(command)
        sent: Command = command  # type: ignore[assignment]  # every concrete Change is a Command
        answer = await self._exchange(lane, command.counter, sent, timeout, ends=True)
        assert not isinstance(answer, Verdict)
        return answer

    async def change(self, command: Change) -> Done:
        """`ask`, and wait until this process's directory shows the change."""
        deadline = time.monotonic() + CHANGE_TIMEOUT
        done = await self.ask(command, CHANGE_TIMEOUT)
        assert isinstance(done, Done)
        while done.directory_seq > (org.entry.seq if (org := self.directory.orgs.get(command.org_id)) else 0):
            if time.monotonic() > deadline:
                raise LogUnavailableError("the ledger made the change, but the directory does not show it yet")
            await asyncio.sleep(0.005)
        return done

    def _lane(self, org_id: str) -> _Lane:
        return self._lanes[partition_of(org_id, len(self._lanes))]

    def _open(self, command: Admit | Check | Hold | Charge | SettleHold | Finish | Inspect | Change) -> _Lane:
        check(command)
        lane = self._lane(command.org_id)
        if len(lane.outbox) >= MAX_BACKLOG:
            raise LogUnavailableError(f"{MAX_BACKLOG:,} commands are already waiting for the log")
        command.counter = self._issued = self._issued + 1
        lane.open.add(command.counter)
        return lane

    async def _exchange(
        self, lane: _Lane, counter: int, command: Command, timeout: float, *, ends: bool = False
    ) -> Answer:
        pending = _Pending(lane, self._loop.create_future(), time.monotonic() + timeout, isinstance(command, Confirm))
        self._pending[counter] = pending
        lane.outbox.put(command, partial(lane.end, counter) if ends else None)
        try:
            return await pending.answer
        finally:
            del self._pending[counter]
            self.waiting -= pending.queued

    def _append(self, partition: int, commands: list[Command]) -> Awaitable[object]:
        return self._log.append(partition, Commands(self.id, self._reply_to, commands))

    def _on_answers(self, partition: int, answers: Sequence[Answer]) -> None:
        now = self._lanes[partition].heard_at = time.monotonic()
        for answer in answers:
            pending = self._pending.get(answer.counter)
            if pending is None or pending.answer.done():
                continue
            if not isinstance(answer, Verdict):
                pending.answer.set_result(answer)
            elif pending.confirming and answer.outcome in ("queued", "offered"):
                continue  # a repeat, from a worker that is replaying the log
            elif answer.outcome != "queued":
                pending.answer.set_result(answer)
            elif not pending.queued and self.waiting >= self._max_waiting:
                pending.answer.set_exception(TooManyWaitingError(f"{self._max_waiting:,} calls are already waiting"))
            elif not pending.queued:
                pending.queued = True
                pending.deadline = now + answer.wait_seconds + 2 * LEDGER_TIMEOUT
                self.waiting += 1

    async def _refresh_directory(self) -> None:
        try:
            async with asyncio.timeout(LEDGER_TIMEOUT):
                await self._log.refresh_directory()
        except TimeoutError:
            raise LogUnavailableError("the directory could not be read") from None

    async def _watch(self) -> None:
        """Gives up on overdue answers. One sweep costs less than a timer for each call."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now = time.monotonic()
            silent_since = now - LEDGER_TIMEOUT - _HEARTBEAT_SECONDS
            for pending in self._pending.values():
                overdue = now > pending.deadline or (pending.queued and pending.lane.heard_at < silent_since)
                if overdue and not pending.answer.done():
                    pending.answer.set_exception(LogUnavailableError("the ledger did not answer in time"))

    async def _beat(self) -> None:
        while True:
            for lane in self._lanes:
                if not lane.beating and (lane.open or lane.unreported or not lane.heard_at):
                    self._beats += 1
                    lane.beating, lane.unreported = True, False
                    heartbeat = Heartbeat(self._beats, self._issued, list(lane.open))
                    lane.outbox.put(heartbeat, partial(setattr, lane, "beating", False))
            await asyncio.sleep(_HEARTBEAT_SECONDS)
