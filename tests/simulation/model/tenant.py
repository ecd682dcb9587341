"""What one organization's callers and members know of it, and the amounts and tags that they choose among."""

from collections import deque

CENT = 10**7
TOKEN = 10_000  # an output token's price; amounts are mostly round, so that spend often lands on a line exactly
TAGS = [{}, {}, {"team": "search"}, {"team": "ads", "customer": "acme"}, {"customer": "acme"}, {"customer": "zeta"}]
TAG_VALUES = {"team": ["search", "ads", "fixed"], "customer": ["acme", "zeta"]}
STORED = [f"file-{number}" for number in range(6)]  # the same in every organization


class Tenant:
    def __init__(self, org_id, pool):
        self.id = org_id
        self.keys = deque(maxlen=3)
        self.runs = deque(maxlen=pool)  # each a key, the run's terms, and a run token or None
        self.old_runs = deque(maxlen=200)
        self.calls = deque(maxlen=100)
        self.spends = deque(maxlen=8)
        self.named = 0

    def run_id(self, ahead=0):
        return f"run/{self.named + ahead}"  # the same in every organization
