"""Each level's stored command logs, with the digests of their output.

`python -m tests.simulation.stored` rewrites the newest level's, after a change to its messages or rules that is meant.
A released level's files never change.
"""

import hashlib
import json
import lzma
import sys
from pathlib import Path

from msgspec import msgpack

from runbreaker.schemas.codec import COMMANDS
from runbreaker.schemas.levels import LEVEL
from tests.simulation.fuzz import Fuzzer
from tests.simulation.replay import PARTS, replay
from tests.simulation.simulator import Simulation
from tests.support.tools.release import COMMITS

FOLDER = Path(__file__).with_name("logs")


def simulated_log(seed, commands, level):
    """Above level 1 it begins at level 1, and adopts newer ones with calls in flight."""
    return Simulation(seed, level).run(commands).broker.encoded()


def fuzzed_log(seed, records, level):
    fuzzer = Fuzzer(seed, level)
    drawn = [fuzzer.opening(0), *(fuzzer.record() for _ in range(records))]
    return [(time, COMMANDS.encode(record, level)) for record, time in drawn]


def digests_of(outputs):
    """`outputs` has what `replay` gave for each log."""
    return {
        name: hashlib.sha256(msgpack.encode([record[number] for log in outputs for record in log])).hexdigest()
        for number, name in enumerate(PARTS)
    }


def read(level):
    """The level's logs, and their digests."""
    logs = msgpack.decode(lzma.decompress((FOLDER / f"level.{level}.msgpack.xz").read_bytes()))
    return logs, json.loads((FOLDER / f"level.{level}.json").read_bytes())


def write(level):
    logs = [simulated_log(seed, 1000, level) for seed in range(4)] + [fuzzed_log(seed, 300, level) for seed in range(3)]
    (FOLDER / f"level.{level}.msgpack.xz").write_bytes(lzma.compress(msgpack.encode(logs)))
    digests = digests_of([list(replay(log)) for log in logs])
    (FOLDER / f"level.{level}.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    if LEVEL in COMMITS:
        sys.exit(f"Level {LEVEL} is released, so its files stay as they are. Make the change in a new level.")
    write(LEVEL)
