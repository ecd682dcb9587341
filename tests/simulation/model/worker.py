"""The ledger under test, run as a worker runs it: checkpoints overlap with commands, and it may crash at any time."""

import hashlib

import msgspec

from runbreaker.ledger.machine import Ledger
from runbreaker.ledger.state.store import TABLES
from tests.simulation.auditor.state import require

POISON = "not in Avro's single-object encoding"
KEPT = 3
_encode = msgspec.msgpack.encode


def _apply(ledger, record, time):
    output = ledger.apply(record, time) if record else ledger.reject(POISON, time)
    return output, _encode((output.answers, [*output.others.items()], output.receipts, output.runs, output.directory))


def _compare(record, first, again):
    if first != again:
        require(False, "replay differs", record, *map(msgspec.msgpack.decode, (first, again)))


class Disk:
    """A store that can be copied. It scans in an order of its own, as a real one may."""

    def __init__(self, tables=None):
        self._tables = {name: dict(tables[name]) if tables else {} for name in TABLES}

    def get(self, table, key):
        return self._tables[table].get(key)

    def scan(self, table):
        return sorted(self._tables[table].items(), reverse=True)

    def write(self, rows):
        for table, key, value in rows:
            if value is None:
                self._tables[table].pop(key, None)
            else:
                self._tables[table][key] = value

    def copy(self):
        return Disk(self._tables)


class SteadyWorker:
    """It never restarts, and so needs no second ledger."""

    def __init__(self, witness):
        self.witness = witness
        self.restores = 0
        self.directory = {}

    def next_due(self):
        return self.witness.next_due()

    def apply(self, record, time):
        output = self.witness.apply(record, time) if record else self.witness.reject(POISON, time)
        self.directory.update(output.directory)
        return output

    def checkpoint(self):
        pass

    def crash(self):
        pass


class Worker(SteadyWorker):
    def __init__(self, witness, world):
        super().__init__(witness)
        self.digest = hashlib.sha256()
        self._world = world
        self._disk = Disk()
        self._ledger = Ledger(self._disk)
        self._backups = [Disk()]
        self._log = []  # since the oldest backup: each record, its time, and the bytes of its output
        self._first = 0
        self._writing = None

    def next_due(self):
        return self._ledger.next_due()

    def apply(self, record, time):
        expected = _apply(self.witness, record, time)[1]
        output, written = _apply(self._ledger, record, time)
        _compare(record, expected, written)
        self._log.append((record, time, written))
        self.digest.update(written)
        self.directory.update(output.directory)
        if output.directory:
            self.checkpoint()
        return output

    def checkpoint(self):
        """The rows reach the disk a while later, and the ledger hears of that later still."""
        if self._writing is None:
            self._writing = self._ledger.checkpoint()
            self._world.after(self._world.below(300), self._write, self._writing)

    def _write(self, checkpoint):
        if checkpoint is self._writing:
            self._disk.write(checkpoint.rows)
            self._world.after(self._world.below(50), self._written, checkpoint)
            if self._world.chance(0.2):
                self._back_up()

    def _written(self, checkpoint):
        if checkpoint is self._writing:
            self._ledger.checkpointed()
            self._writing = None

    def _back_up(self):
        self._backups = [*self._backups, self._disk.copy()][-KEPT:]
        oldest = Ledger(self._backups[0]).next
        del self._log[: oldest - self._first]
        self._first = oldest

    def crash(self):
        """Start again from the last checkpoint or an older one. The replay must repeat every byte."""
        self.restores += 1
        if self._world.chance(0.2):
            del self._backups[1 + self._world.below(len(self._backups)) :]
            self._disk = self._backups[-1].copy()
        self._ledger, self._writing = Ledger(self._disk), None
        for record, time, written in self._log[self._ledger.next - self._first :]:
            _compare(record, written, _apply(self._ledger, record, time)[1])
        published = {name: entry for name, entry in self.directory.items() if entry is not None}
        require(dict(self._ledger.directory()) == published, "replay differs", "in the directory")
