"""Injects faults into buffers that are in use, on every durable backend, and checks what the workers saw.

    python -m tests.faults.soak [--faults 1500] [--minutes 25] [--seed 0] [--site redis] [--workload marks]

A scenario is a workload on a site. The seed fixes the faults and the records. How the processes interleave is
up to the machine. The exit status is 1 after a violation, a crash, or fewer faults than were asked for.
"""

import argparse
import contextlib
import dataclasses
import math
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait

from tests.faults import history, sites
from tests.faults.crew import Crew, Stalled
from tests.faults.faults import Faults
from tests.faults.workloads import WORKLOADS, Drainer
from tests.support.ray_cluster import keep_on_loopback

_EVERY = list(WORKLOADS)
# Each site's share of the faults, and its workloads. The slowest come first, and have the smallest shares.
_SITES = {
    "postgresql-failover": (1.2, ["queue", "scores", "marks"]),
    "redis-failover": (1.2, ["queue", "scores", "marks"]),
    "duckdb-ray": (0.2, ["queue"]),
    "jsonl-s3": (0.4, ["queue"]),
    "duckdb": (1.5, ["queue", "updates", "frames"]),
    "mysql": (5, ["queue", "scores", "marks"]),
    "redis-served": (3, ["queue", "scores"]),
    "sqlite-served": (11, _EVERY),
    "postgresql": (11, _EVERY),
    "redis": (18, _EVERY),
    "jsonl": (12, _EVERY),
    "queue-served": (12, _EVERY),
    "sqlite": (23, _EVERY),
}
_ROUND = 200  # the most faults on one buffer before it is emptied and checked
_TRIES = 20


@dataclasses.dataclass
class Result:
    faults: Counter = dataclasses.field(default_factory=Counter)
    succeeded: Counter = dataclasses.field(default_factory=Counter)
    failed: Counter = dataclasses.field(default_factory=Counter)
    violations: list = dataclasses.field(default_factory=list)

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def summary(self):
        kinds = Counter(name.partition(" in ")[0] for name in self.faults.elements())
        return (
            f"{self.faults.total()} faults, {self.succeeded.total()} calls, {len(self.violations)} violations"
            f"\n    {_listed(kinds)}"
        )


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def _plan(menu, count, rng):
    """Faults that end workers tend to come first, so that they do not hide what the others left behind."""
    chosen = rng.choices(menu, [fault.weight for fault in menu], k=count) if count else menu
    return sorted(chosen, key=lambda fault: rng.random() - 0.5 * fault.ends_workers)


def soak(site, workload, seed, count=0, kinds=None, on_hit=lambda: True):
    """That many random faults, or else each of `kinds` once. It ends early if `on_hit` returns False."""
    rng, result, name = random.Random(f"{site.name} {workload} {seed}"), Result(), "the start"
    work = WORKLOADS[workload]
    with contextlib.closing(Crew(site.settings, work, seed)) as crew:
        roles = list(dict.fromkeys(work.roles)) if site.one_process or site.in_ray else work.roles
        for team in [roles] if site.one_process else [[role] for role in roles]:
            crew.add(*team)
        menu = [fault for fault in Faults(site, crew, rng).menu() if kinds is None or fault.name in kinds]
        try:
            crew.await_recovery()
            for name, _, inject in _plan(menu, count, rng):
                if not any(inject() is not False for _ in range(_TRIES)):
                    raise Stalled(f"it hit nothing in {_TRIES} tries")
                result.faults[name] += 1
                if not on_hit():
                    break
                if rng.random() < 0.5:  # otherwise the next fault meets the recovery from this one
                    crew.await_recovery()
            crew.await_recovery()
            crew.finish(alone=site.one_process)
        except Stalled as error:
            last = next((call.message for call in reversed(crew.calls) if call.message), "none")
            result.violations.append(f"stalled: after {name}: {error}. The last error: {last}")
    result.succeeded.update(call.kind for call in crew.calls if call.succeeded)
    result.failed.update(call.error for call in crew.calls if call.error)
    result.violations += history.violations(crew.calls, consumed=work.last is Drainer)
    return result


class Campaign:
    """Runs scenarios side by side, each in rounds on a site of their own."""

    def __init__(self, counts, seed, seconds):
        self._counts, self._seed = counts, seed
        self._began, self._seconds = time.monotonic(), seconds
        self._hits, self._lock = 0, threading.Lock()
        self.results = defaultdict(Result)

    @property
    def _elapsed(self):
        return time.monotonic() - self._began

    def _count_hit(self):
        with self._lock:
            self._hits += 1
        return self._elapsed < self._seconds

    def _run_scenario(self, scenario):
        (name, workload), count = scenario, self._counts[scenario]
        rounds = math.ceil(count / _ROUND)
        for number in range(rounds):
            if self._elapsed >= self._seconds:
                return
            seed, share = f"{self._seed}.{number}", (count + number) // rounds
            try:
                with sites.site(name) as site:
                    result = soak(site, workload, seed, share, on_hit=self._count_hit)
            except Exception:
                result = Result(violations=[f"crashed: {traceback.format_exc()}"])
            self.results[scenario].add(result)
            lines = [
                f"{self._elapsed:.0f} s: {workload} on {name}: {result.summary()}",
                *result.violations[:3],
            ]
            print("\n    ".join(lines), flush=True)

    def run(self, jobs):
        in_ray = [scenario for scenario in self._counts if sites.runs_in_ray(scenario[0])]
        for scenario in in_ray:  # only the main thread can start a cluster
            self._run_scenario(scenario)
        with ThreadPoolExecutor(jobs) as pool:
            running = [pool.submit(self._run_scenario, each) for each in self._counts if each not in in_ray]
            try:
                while wait(running, 30).not_done:
                    print(f"{self._elapsed:.0f} s: {self._hits} of {sum(self._counts.values())}", flush=True)
            finally:
                self._seconds = 0

    def report(self):
        """Prints the results, and gives their sum."""
        total = Result()
        print("\nBy scenario:")
        for name, workload in self._counts:
            result = self.results[name, workload]
            total.add(result)
            print(f"  {workload} on {name}: {result.summary()}", *result.violations[:3], sep="\n    ")
        print(f"\nFaults by the call that they landed in: {_listed(total.faults)}")
        print(
            f"\nCalls that succeeded: {_listed(total.succeeded)}\nCalls that failed: {_listed(total.failed)}"
        )
        print(f"\nIn all, after {self._elapsed:.0f} s: {total.summary()}", flush=True)
        return total


def shared_out(faults, names, workloads):
    """The number of faults for each scenario. Rounding adds a few."""
    weights = {
        (name, workload): share / len(own)
        for name, (share, own) in _SITES.items()
        for workload in own
        if name in names and workload in workloads
    }
    return {scenario: math.ceil(faults * own / sum(weights.values())) for scenario, own in weights.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--site", choices=list(_SITES), action="append")
    parser.add_argument("--workload", choices=_EVERY, action="append")
    parser.add_argument("--faults", type=int, default=1500, help="in all")
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which no fault is added")
    parser.add_argument("--jobs", type=int, default=6, help="scenarios at a time")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    counts = shared_out(arguments.faults, arguments.site or _SITES, arguments.workload or _EVERY)
    if not counts:
        parser.error("none of these sites runs any of these workloads")
    keep_on_loopback()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's servers would ignore it
    campaign = Campaign(counts, arguments.seed, 60 * arguments.minutes)
    try:
        campaign.run(arguments.jobs)
    finally:
        total = campaign.report()
    return bool(total.violations) or total.faults.total() < arguments.faults


if __name__ == "__main__":
    sys.exit(main())
