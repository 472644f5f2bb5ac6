"""Runs contenders in turn, round after round, so that a change in the machine's speed hits all alike."""

import dataclasses
import gc
import multiprocessing
import statistics
import sys
import time

ROLLSTORE = "Rollstore"
processes = multiprocessing.get_context("forkserver")


@dataclasses.dataclass
class Row:
    """Rollstore beside one other figure. `ratios` has one value for each round."""

    work: str
    beside: str
    unit: str
    ours: list[float]
    theirs: list[float]
    target: float | None = None
    is_cost: bool = False  # then the ratio is ours over theirs and must stay below the target
    failure: str | None = None

    @property
    def ratios(self):
        upright = self.is_cost or self.unit.endswith("/s")
        return [a / b if upright else b / a for a, b in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def met(self):
        return self.ratio <= self.target if self.is_cost else self.ratio >= self.target


def interleave(contenders, rounds):
    """Each contender is a function that returns one figure. The first round only warms up."""
    figures = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            gc.collect()
            figures[name].append(contenders[name]())
    return {name: values[1:] for name, values in figures.items()}


def compare(work, unit, contenders, targets, rounds, failures=None):
    print(f"{work} ...", file=sys.stderr)
    figures = interleave(contenders, rounds)
    ours = figures.pop(ROLLSTORE)
    rows = [Row(work, name, unit, ours, theirs, targets.get(name)) for name, theirs in figures.items()]
    return rows + [
        Row(work, name, unit, ours, [], targets.get(name), failure=why)
        for name, why in (failures or {}).items()
    ]


def compare_costs(work, beside, unit, larger, smaller, target, rounds):
    print(f"{work} ...", file=sys.stderr)
    figures = interleave({"larger": larger, "smaller": smaller}, rounds)
    return Row(work, beside, unit, figures["larger"], figures["smaller"], target, is_cost=True)


def per_call(action, calls, check=None, finish=None):
    """A contender that gives microseconds for each call. `finish` completes deferred work on the clock."""

    def run():
        start = time.perf_counter()
        for _ in range(calls):
            result = action()
        if finish:
            finish()
        elapsed = time.perf_counter() - start
        if check:
            check(result)
        return elapsed / calls * 1e6

    return run


def cpu_per_call(action, calls, check=None):
    """Like `per_call`, in CPU time."""

    def run():
        start = time.process_time()
        for _ in range(calls):
            result = action()
        elapsed = time.process_time() - start
        if check:
            check(result)
        return elapsed / calls * 1e6

    return run


def attempt(makers):
    """Build the peers that can run here, and say why the others cannot."""
    made, failures = {}, {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except (ImportError, OSError, RuntimeError) as error:
            failures[name] = f"{type(error).__name__}: {str(error).splitlines()[0][:120]}"
    return made, failures


def in_new_process(action, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(action, args)


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6
