"""Feeds mutations of real stored bytes to the code that reads them.

    python -m tests.faults.fuzz --cases 5000

Half of the mutations keep the old checksum, and must be refused. The others get a valid one, and must end
within bounds of CPU time and memory, with a result or a RollstoreError, and import or run nothing.
"""

import argparse
import json
import logging
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import psutil

import rollstore
from tests.faults.fuzz_targets import TARGETS, make_targets

CPU_SECONDS, MEMORY_BYTES = 1, 1 << 30


class OutOfBounds(BaseException):
    """Not an Exception, so that the code under test cannot turn it into one of its own errors."""


class Guard:
    """Bounds this whole process, for good."""

    def __init__(self):
        self.armed = False
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        signal.signal(signal.SIGPROF, self._too_slow)
        sys.addaudithook(self._audit)

    def _too_slow(self, *_):
        raise OutOfBounds(f"it took more than {CPU_SECONDS} s of CPU time")

    def _audit(self, event, arguments):
        if self.armed and event in ("import", "exec", "pickle.find_class", "os.system", "subprocess.Popen"):
            raise OutOfBounds(f"it caused {event} of {arguments[0]}")

    def outcome(self, target, rng, sealed):
        self.armed = True
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, CPU_SECONDS)
        try:
            target(rng, sealed)
        except rollstore.RollstoreError as error:
            if isinstance(error.__cause__, MemoryError):
                raise error.__cause__ from None
            return "refused"
        finally:
            self.armed = False
            signal.setitimer(signal.ITIMER_PROF, 0)
        if not sealed:
            raise OutOfBounds("it was accepted with a wrong checksum")
        return "read"


def fuzz(targets, seeds):
    """How the cases of each target ended, and the finds."""
    logging.disable()
    warnings.simplefilter("ignore")
    counts, finds = {name: Counter() for name in targets}, []
    with tempfile.TemporaryDirectory() as folder:
        made = make_targets(folder)
        guard = Guard()
        for name in targets:
            for seed in seeds:
                try:
                    counts[name][guard.outcome(made[name], random.Random(seed), seed % 2)] += 1
                except (Exception, OutOfBounds) as error:
                    stack = [f for f in traceback.extract_tb(error.__traceback__) if "fuzz" not in f.filename]
                    where = " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in stack[:-4:-1])
                    finds.append(f"{name} {seed}: {where}: {error!r:.150}")
    return {"counts": counts, "finds": finds}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", choices=TARGETS, action="append")
    parser.add_argument("--cases", type=int, default=5000, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    arguments = parser.parse_args()
    result = fuzz(arguments.target or TARGETS, range(arguments.seed, arguments.seed + arguments.cases))
    print(json.dumps(result, indent=1))
    return bool(result["finds"])


if __name__ == "__main__":
    sys.exit(main())
