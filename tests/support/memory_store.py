"""A store for the ledger's checkpoints that touches no disk."""

from runbreaker.ledger.state.store import TABLES


class MemoryStore:
    def __init__(self):
        self.tables = {name: {} for name in TABLES}

    def get(self, table, key):
        return self.tables[table].get(key)

    def scan(self, table):
        return self.tables[table].items()

    def write(self, rows):
        for table, key, value in rows:
            if value is None:
                self.tables[table].pop(key, None)
            else:
                self.tables[table][key] = value
