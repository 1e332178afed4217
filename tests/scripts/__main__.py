"""Check that scripts written from seeds resume exactly. PYTHONPATH chooses the savegame that is tested."""

import argparse
import collections
import re
import sys
import textwrap
import time

from tests.scripts import cases, trials, writing
from tests.scripts.catalogue import IDIOMS
from tests.scripts.trials import FAILURES, Outcome


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.scripts", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many seeds")
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--show", metavar="SEED", help="print the script and the outputs of a seed, or of an idiom")
    parser.add_argument("--each", action="store_true", help="run each idiom alone")
    parser.add_argument("--shrink", action="store_true", help="with --show, show the smallest case with that outcome")
    parser.add_argument("--no-shrink", action="store_true", help="list failures as they were drawn, which is faster")
    return parser.parse_args()


def show(verdict):
    case = verdict.case
    files = writing.write(case, uses_savegame=True)
    for name, text in files.items():
        print(f"----- {name}\n{text}")
    print("----- command\n" + " ".join(trials.command_of(case, files)))
    stopped = [f"{stop.signal} at step {stop.step}" for stop in case.stops]
    for title, process in zip(["straight", *stopped, "to the end"], verdict.processes, strict=False):
        print(f"----- {title}: began at step {process.first_step}, exit code {process.code}")
        print(process.stderr, *process.result, sep=" ")
    print(f"----- {verdict.outcome.value}: {case}\n{verdict.detail}")


def print_groups(outcome, groups):
    """Print each group's title, its first seeds and the first one's detail."""
    if groups:
        print(f"\n{outcome.value}")
    for title, members in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        seeds = " ".join(str(verdict.case.seed) for verdict in members[:5])
        print(f"{len(members):5}  {title}  [seeds {seeds}]")
        detail = members[0].detail if outcome in FAILURES else str(members[0].case)
        print(textwrap.indent(detail[:300], " " * 9))


def titles_of(verdict):
    """Group failures by their case, and gaps by their text without the path."""
    if verdict.outcome in FAILURES:
        return [str(verdict.case)]
    return {re.sub(r"^\S+", "...", gap)[:200] for gap in verdict.detail.splitlines()}


def report(verdicts):
    for outcome in (Outcome.INEXACT, Outcome.FALSE_GAP, *FAILURES):
        groups = collections.defaultdict(list)
        for verdict in verdicts:
            for title in titles_of(verdict) if verdict.outcome is outcome else ():
                groups[title].append(verdict)
        print_groups(outcome, groups)


def main():
    arguments, began = parse_arguments(), time.monotonic()

    def examine(server, case):
        verdict = trials.judge(server, case, always_repeat=arguments.each)
        if arguments.show or arguments.each:
            return trials.shrink(server, verdict) if arguments.shrink else verdict
        return trials.shrink(server, verdict) if verdict.outcome in FAILURES and not arguments.no_shrink else verdict

    if arguments.show:
        chosen = [cases.alone(arguments.show) if arguments.show in IDIOMS else cases.draw(int(arguments.show))]
    elif arguments.each:
        chosen = [cases.alone(name) for name in IDIOMS]
    else:
        chosen = [cases.draw(seed) for seed in range(arguments.first, arguments.first + arguments.count)]

    verdicts = []
    for verdict in trials.on_servers(examine, chosen, min(arguments.jobs, len(chosen))):
        verdicts.append(verdict)
        if arguments.show:
            show(verdict)
        elif arguments.each and verdict.outcome is not Outcome.EXACT:
            print(f"{verdict.outcome.value:14} {verdict.case.parts[0].idiom:30} {verdict.detail[:200]!r}", flush=True)
        elif not arguments.each and len(verdicts) % 100 == 0:
            print(f"{len(verdicts)} of {len(chosen)}", file=sys.stderr)
    if not arguments.show and not arguments.each:
        report(verdicts)
    counts = collections.Counter(verdict.outcome for verdict in verdicts)
    totals = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome)
    print(f"\n{len(verdicts)} scripts in {time.monotonic() - began:.0f} s: {totals}")
    return int(any(counts[outcome] for outcome in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
