"""The seed on which each bug shows soonest. The tests try it first, which only saves time.

`python -m tests.simulation.planted.seeds [NAME...]` looks for a better one wherever the noted seed has become slow.
"""

import json
import sys
from pathlib import Path

from tests.simulation.planted.bugs import BUGS
from tests.simulation.planted.faults import COMMANDS

NOTED = Path(__file__).with_suffix(".json")
SOON = 600  # commands


def seeds_for(name):
    return dict.fromkeys([json.loads(NOTED.read_bytes()).get(name, 0), *range(300)])


def quickest_seed(name):
    """The longer the search has taken, the slower a seed it settles for."""
    best, fewest = None, 2 * COMMANDS
    for tried, seed in enumerate(seeds_for(name)):
        if commands := BUGS[name].shows_after(seed, fewest):
            best, fewest = seed, commands
        if best is not None and fewest < SOON + 100 * tried:
            break
    print(f"{name}: seed {best}, after {fewest:,} commands", flush=True)
    return best


if __name__ == "__main__":
    for name in sys.argv[1:] or BUGS:
        noted = json.loads(NOTED.read_bytes()) | {name: quickest_seed(name) or 0}
        NOTED.write_text(json.dumps({each: noted.get(each, 0) for each in BUGS}, indent=2) + "\n")
