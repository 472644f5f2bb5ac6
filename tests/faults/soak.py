"""Injects faults into buffers that are in use, on every durable backend, and checks what the workers saw.

    python -m tests.faults.soak [--faults 1220] [--seed 0] [--site redis]

The seed fixes the faults and the records. How the processes interleave is up to the machine.
"""

import argparse
import contextlib
import dataclasses
import math
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.faults import history, sites
from tests.faults.crew import Crew, Stalled
from tests.faults.faults import Faults
from tests.support.ray_cluster import keep_on_loopback

# Smaller where a new process takes long to open the buffer, so that all end at about the same time.
_SHARES = {
    "sqlite": 19,
    "jsonl": 19,
    "redis": 22,
    "postgresql": 18,
    "mysql": 14,
    "duckdb": 4,
    "jsonl-s3": 3,
    "duckdb-ray": 2,
    "queue-served": 10,
    "sqlite-served": 5,
    "redis-served": 4,
}


@dataclasses.dataclass
class Result:
    faults: Counter
    calls: list
    violations: list

    def count(self, kind):
        return sum(call.kind == kind and call.succeeded for call in self.calls)

    def summary(self):
        errors = Counter(call.error for call in self.calls if call.error)
        return (
            f"{self.faults.total()} faults, {self.count('write')} writes, "
            f"{self.count('ack')} acknowledgements, {len(self.violations)} violations\n"
            f"  faults: {dict(self.faults)}\n  calls that failed: {dict(errors)}"
        )


def soak(site, seed, faults=0, kinds=None):
    """Each kind of fault until it has hit once, then random ones until that many have hit."""
    rng, hits, problems, name = random.Random(f"{site.name} {seed}"), Counter(), [], "the start"
    with contextlib.closing(Crew(site.settings, seed)) as crew:
        teams = [["writer", "reader"]] if site.one_process else [["writer"], ["reader"]] * (2 - site.in_ray)
        for roles in teams:
            crew.add(*roles)
        menu = [each for each in Faults(site, crew, rng).menu() if kinds is None or each[0] in kinds]
        first = rng.sample(menu, len(menu))
        try:
            crew.await_recovery()
            while first or hits.total() < faults:
                name, _, inject = first[-1] if first else rng.choices(menu, [each[1] for each in menu])[0]
                if inject() is not False:
                    hits[name] += 1
                    del first[-1:]
                    if hits.total() % 20 == 0:
                        print(f"{site.name}: {hits.total()} of {faults}", file=sys.stderr, flush=True)
                if rng.random() < 0.7:  # otherwise the next fault meets the recovery from this one
                    crew.await_recovery()
            crew.await_recovery()
            crew.finish()
        except Stalled as error:
            last = next((call.message for call in reversed(crew.calls) if call.message), "none")
            problems.append(f"stalled after {name}: {error}. The last error: {last}")
    return Result(hits, crew.calls, [*problems, *history.violations(crew.calls)])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--site", choices=list(_SHARES), action="append")
    parser.add_argument("--faults", type=int, default=1220, help="in all")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    keep_on_loopback()
    began, names = time.monotonic(), arguments.site or list(_SHARES)

    def run(site):
        share = _SHARES[site.name] / sum(_SHARES[name] for name in names)
        result = soak(site, arguments.seed, math.ceil(share * arguments.faults))
        lines = [
            f"{site.name}, at {time.monotonic() - began:.0f} s: {result.summary()}",
            *result.violations[:3],
        ]
        print("\n  ".join(lines), flush=True)
        return result

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(names)) as pool:
        # All before the first worker, which inherits the environment that they set.
        ready = [stack.enter_context(sites.site(name)) for name in names]
        results = list(pool.map(run, ready))
    total = Result(
        sum((result.faults for result in results), Counter()),
        [call for result in results for call in result.calls],
        [violation for result in results for violation in result.violations],
    )
    print(f"in all, after {time.monotonic() - began:.0f} s: {total.summary()}")
    return bool(total.violations)


if __name__ == "__main__":
    sys.exit(main())
