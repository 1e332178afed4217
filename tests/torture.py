"""Kills, real power cuts and a soak: `python -m tests.torture --help`. Needs Linux, and root for the power cuts."""

import argparse
import logging
import random
import signal
import sys
import tempfile
from pathlib import Path

from tests.durability import crashes, mounts, soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=__doc__.partition(":")[0])
    parser.add_argument("--kills", type=int, default=1000, help="SIGKILLs of a saving process (default: 1000)")
    parser.add_argument("--power-cuts", type=int, default=50, help="on a loop-mounted ext4, as root (default: 50)")
    parser.add_argument("--soak", type=int, default=5000, help="saves keeping three, and keeping all (default: 5000)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--directory", type=Path, help="where to work (default: the system's temporary folder)")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that nothing stays mounted
    logging.getLogger("savegame").setLevel(logging.WARNING)  # no line for each of thousands of starts
    print(f"seed {options.seed}", flush=True)
    trials = [
        (soak.keeping_three, options.soak),  # first, since it only counts the calls of threads that it sees start
        (soak.keeping_all, options.soak),
        (crashes.kills, options.kills),
        (crashes.power_cuts, options.power_cuts),
    ]
    for trial, count in trials:
        if count > 0:
            with tempfile.TemporaryDirectory(prefix="savegame-torture-", dir=options.directory) as folder:
                try:
                    figures = trial(Path(folder).resolve(), count, options.seed)
                    result = "passed; " + ", ".join(f"{name}: {value}" for name, value in figures.items())
                except mounts.Unavailable as reason:
                    result = f"skipped; {reason}"
            print(f"{trial.__name__.replace('_', ' ')} {result}", flush=True)


if __name__ == "__main__":
    main()
