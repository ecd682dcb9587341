"""Replays command logs, and gives every byte that a worker would publish or store.

Each release runs this file too, as `python replay.py < logs > outputs`, so it imports only what all of them have.
"""

import sys
from collections import defaultdict

from msgspec import msgpack

from runbreaker.ledger.machine import Ledger
from runbreaker.schemas.answers import Answers
from runbreaker.schemas.codec import ANSWERS, COMMANDS, DIRECTORY, EVENTS, TRIPS, MalformedError
from runbreaker.schemas.directory import DirectoryRow
from runbreaker.schemas.events import Events
from runbreaker.schemas.trips import trip_of

PARTS = ("answers", "events", "trips", "directory", "checkpoints")
CHECKPOINT_EVERY = 5
RESTORE_EVERY = 50 * CHECKPOINT_EVERY


class Store:
    def __init__(self):
        self.tables = defaultdict(dict)

    def get(self, table, key):
        return self.tables[table].get(key)

    def scan(self, table):
        return [(key, value) for key, value in self.tables[table].items() if value is not None]


def replay(log):
    """`log` is pairs of a time and a record's bytes. Yields for each record a list of each of PARTS."""
    store = Store()
    ledger = Ledger(store)
    for offset, (time, value) in enumerate(log, 1):
        try:
            output = ledger.apply(COMMANDS.decode(value), time)
        except MalformedError as error:
            output = ledger.reject(str(error), time)
        level = [ledger.level] if hasattr(ledger, "level") else []  # the first release has no levels
        replies = [(("", 0), output.answers), *output.others.items()]
        yield [
            [[*address, ANSWERS.encode(Answers(0, answers), *level)] for address, answers in replies if answers],
            [EVENTS.encode(Events(output.receipts, output.runs), *level)] if output.receipts or output.runs else [],
            [TRIPS.encode(trip_of(receipt)) for receipt in output.receipts if receipt.event],
            [[name, entry and DIRECTORY.encode(DirectoryRow(entry), *level)] for name, entry in output.directory],
            [] if offset % CHECKPOINT_EVERY else _checkpoint(ledger, store),
        ]
        if offset % RESTORE_EVERY == 0:
            ledger = Ledger(store)


def _checkpoint(ledger, store):
    """The rows that it changes. A checkpoint may also repeat rows that were only read, and in any order."""
    rows = ledger.checkpoint().rows
    changed = [[table, key, value] for table, key, value in rows if store.get(table, key) != value]
    for table, key, value in changed:
        store.tables[table][key] = value
    ledger.checkpointed()
    return sorted(changed, key=lambda row: row[:2])


if __name__ == "__main__":
    sys.stdout.buffer.write(msgpack.encode([list(replay(log)) for log in msgpack.decode(sys.stdin.buffer.read())]))
