"""`python -m tests.simulation --commands 10000000`: seed after seed, until that many ran at the newest level."""

import argparse
import gc
import resource
import sys
import time
import traceback
from collections import Counter

from tests.simulation.simulator import simulate

PER_SEED = 20_000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--commands", type=int, default=200_000, help="how many in all (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default: %(default)s)")
    parser.add_argument("--per-seed", type=int, default=PER_SEED, help="commands for each seed (default: %(default)s)")
    options = parser.parse_args()
    gc.set_threshold(100_000)
    seed, done, restores, seen, start = options.seed, 0, 0, Counter(), time.process_time()
    while done < options.commands:
        try:
            simulation = simulate(seed, options.per_seed)
        except Exception:
            traceback.print_exc()
            size = options.per_seed
            sys.exit(f"Seed {seed} FAILED. Repeat it with: --seed {seed} --per-seed {size} --commands {size}")
        done += simulation.broker.commands - simulation.broker.before_adoption
        restores += simulation.worker.restores
        seen += simulation.worker.witness.auditor.seen
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)
        print(
            f"seed {seed} clean; {done:,} commands, {time.process_time() - start:.0f} s of CPU, {memory} MB", flush=True
        )
        seed += 1
        gc.collect()
    print(", ".join(f"{name} {number:,}" for name, number in seen.most_common()))
    print(f"Clean: {done:,} commands, {restores:,} restores, seeds {options.seed} to {seed - 1}.")


if __name__ == "__main__":
    main()
