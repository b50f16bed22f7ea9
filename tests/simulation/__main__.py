"""`python -m tests.simulation`: run many schedules on every core, or replay one with its trace."""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.schedule import simulator

BATCH = 250
FAILURES_SHOWN = 20


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Simulate spendgate under faults.")
    parser.add_argument("--schedules", type=int, default=2000, help="how many seeds to run (default: 2000)")
    parser.add_argument("--first", type=int, default=0, help="the first of those seeds (default: 0)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use (default: one per core)")
    parser.add_argument("--seed", type=int, help="replay this one schedule, and print its trace")
    args = parser.parse_args()
    if args.schedules < 1 or args.jobs < 1:
        parser.error("--schedules and --jobs must be at least 1")
    return soak(range(args.first, args.first + args.schedules), args.jobs) if args.seed is None else replay(args.seed)


def replay(seed):
    with simulator() as simulate:
        result = simulate(seed)
    for at, who, event, detail in result.trace:
        print(f"{at:8.3f}  {who:<12} {event}  {detail}".rstrip())
    if result.failure:
        traceback.print_exception(result.failure, file=sys.stdout)
    print(f"seed {seed} {'failed' if result.failure else 'passed'}")
    return 1 if result.failure else 0


def soak(seeds, jobs):
    started, seen, failed = time.monotonic(), Counter(), 0
    with ProcessPoolExecutor(jobs) as pool:
        batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
        for number, (events, failures) in enumerate(pool.map(run_batch, batches), 1):
            seen += events
            for seed, cause in failures:
                if (failed := failed + 1) <= FAILURES_SHOWN:
                    print(f"{cause}\n  replay: python -m tests.simulation --seed {seed}", flush=True)
            if number % 40 == 0:
                print(f"{number * BATCH:,} schedules so far, {failed} failed", file=sys.stderr)
    for event, times in sorted(seen.items()):
        print(f"{times:>10,}  {event}")
    print(f"{len(seeds):,} schedules in {time.monotonic() - started:.0f} s, {failed} failed")
    return 1 if failed else 0


def run_batch(seeds):
    seen, failures = Counter(), []
    with simulator() as simulate:
        for result in map(simulate, seeds):
            seen += result.seen
            if result.failure:
                failures.append((result.seed, f"{type(result.failure).__name__}: {result.failure}"))
    return seen, failures


if __name__ == "__main__":
    sys.exit(main())
