"""Simulated time, and the weather of one seed: how often each thing goes wrong."""

import heapq
import random
from dataclasses import dataclass
from datetime import datetime
from itertools import count

from runbreaker.log.sender import Limits

SECOND = 1000
HOUR = 3600 * SECOND

# Each zone, with moments at which its calendar is awkward.
ZONES = {
    "UTC": ["2026-12-31T23:58+00:00", "2028-02-28T23:58+00:00"],
    "America/New_York": ["2026-03-08T06:58+00:00", "2026-11-01T05:58+00:00", "2026-11-01T03:58+00:00"],
    "Europe/London": ["2026-03-29T00:58+00:00", "2026-10-25T00:58+00:00"],
    "Australia/Lord_Howe": ["2026-04-04T14:58+00:00", "2026-10-03T15:28+00:00"],  # shifts by half an hour
    "America/Santiago": ["2026-04-05T02:58+00:00", "2026-09-06T03:58+00:00"],  # skips midnight
    "Atlantic/Azores": ["2026-03-29T00:58+00:00", "2026-10-24T23:58+00:00", "2026-10-25T00:58+00:00"],  # repeats it
    "Asia/Kathmandu": ["2026-05-31T18:13+00:00"],
    "Pacific/Chatham": ["2026-04-04T13:58+00:00", "2026-09-26T13:58+00:00"],  # shifts at a quarter to the hour
}


@dataclass(frozen=True)
class Weather:
    """Chances are for each message; rates are for each simulated second. Every seed turns some faults off, since
    one fault that is always on can hide the effects of another."""

    edges: int
    orgs: int
    arrivals: float
    pool: int
    nesting: float
    changes: float
    latency: int
    lose: float
    repeat: float
    delay: float
    reorder: bool
    deaths: float
    pauses: float
    outages: float
    gaps: float
    crashes: float
    overruns: float
    limits: Limits
    thrift: int  # how many times its cost a quote usually is
    leaps: float
    rests: int  # days for which nothing happens, once
    skips_levels: bool  # it goes from level 1 straight to the newest

    @classmethod
    def draw(cls, rng):
        return cls(
            edges=rng.choice([1, 2, 3, 5, 12]),
            orgs=rng.choice([1, 1, 2, 3]),
            arrivals=rng.choice([5, 15, 40, 100]),
            pool=rng.choice([2, 5, 12]),
            nesting=rng.choice([0, 0.3, 0.3, 0.9]),
            changes=rng.choice([0.2, 1, 3]),
            latency=rng.choice([1, 10, 80]),
            lose=rng.choice([0, 0.005, 0.05]),
            repeat=rng.choice([0, 0.01, 0.1]),
            delay=rng.choice([0, 0.005, 0.03]),
            reorder=rng.random() < 0.5,
            deaths=rng.choice([0, 0.02, 0.2]),
            pauses=rng.choice([0, 0.02, 0.1]),
            outages=rng.choice([0, 0.01, 0.03]),
            gaps=rng.choice([0, 0.01, 0.1]),
            crashes=rng.choice([0.02, 0.1, 0.3]),
            overruns=rng.choice([0, 0, 0.1]),
            thrift=rng.choice([1, 1, 8]),
            leaps=rng.choice([0, 0.01, 0.05]),
            rests=rng.choice([0, 0, 0, 31, 400]),
            skips_levels=rng.random() < 0.25,
            limits=Limits(rng.choice([2, 2, 15]), rng.choice([10, 10_000, 10_000]), rng.choice([4, 128, 128])),
        )


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.weather = Weather.draw(self.rng)
        self.zone = self.rng.choice(list(ZONES))
        self.now = int(datetime.fromisoformat(self.rng.choice(ZONES[self.zone])).timestamp() * SECOND)
        self.now += self.below(100 * SECOND)
        self.calm = False  # no new work and no new faults, so that everything under way can end
        self._agenda = []
        self._order = count()

    def chance(self, probability):
        return self.rng.random() < probability

    def below(self, limit):
        return int(self.rng.random() * limit)

    def pick(self, choices):
        return choices[int(self.rng.random() * len(choices))]

    def after(self, delay, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action, arguments))

    def every(self, rate, action):
        """Do `action` at random, `rate` times a second, until the calm."""

        def again():
            if not self.calm:
                action()
                self.after(int(self.rng.expovariate(rate) * SECOND), again)

        if rate:
            self.after(int(self.rng.expovariate(rate) * SECOND), again)

    def run(self, until=lambda: False):
        agenda = self._agenda
        while agenda and not until():
            self.now, _, action, arguments = heapq.heappop(agenda)
            action(*arguments)
