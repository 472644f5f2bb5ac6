"""The loops that trainers run, on 1,000,000 records written with episodes."""

import functools
import itertools

import numpy as np

import rollstore
from rollstore.strategies import Prioritized
from rollstore.units import Groups, NStep, Slices
from tests.benchmarks import replay_peers as peers
from tests.benchmarks.measuring import ROLLSTORE, attempt, compare, compare_costs, per_call
from tests.benchmarks.replay import CAPACITY, CPPRB, KINDS, SB3, TORCHRL, filled
from tests.benchmarks.workloads import check_columns, small

GAMMA = 0.99
PRIORITIES = np.random.default_rng(0).uniform(0.1, 2, 256)


class WithEpisodes(peers.Rollstore):
    def write(self, columns):
        self.buffer.write(rollstore.Batch(columns), episode=0)

    def write_step(self, step):
        self.buffer.write(step, episode=0)


def steps():
    """They go on where the filling stopped, in episodes of 100."""
    columns = small(np.arange(50_000, 51_000))
    return itertools.cycle([{name: column[i] for name, column in columns.items()} for i in range(1000)])


def check(batch):
    check_columns(batch, small)


def check_slices(batch):
    check(batch)
    assert (np.diff(batch["reward"]) == 1).all() and not batch["terminated"][:, :-1].any()


def check_returns(batch):
    first = batch["obs"][:, 0].astype(float)
    taken = np.minimum(100 - first % 100, 3)
    assert np.allclose(batch["reward"], sum(GAMMA**k * (first + k) * (k < taken) for k in range(3)))
    assert np.array_equal(batch["next_obs"], small(first + taken - 1)["next_obs"])


def loops(peer):
    """Each loop with its number of calls in a round, and its check. Peers have no windows."""
    step, ours = steps(), isinstance(peer, WithEpisodes)
    write = peer.write_step if ours else getattr(peer, "write_one", None)
    strategy, three_steps, slices = Prioritized(alpha=0.6, beta=0.4), NStep(3, GAMMA), Slices(16)

    def uniform():
        write(next(step))
        return peer.sample(32)

    def prioritized():
        write(next(step))
        if not ours:
            return peer.sample_and_update(32, PRIORITIES[:32])
        batch = peer.sample(32, strategy=strategy, unit=three_steps)
        peer.buffer.update_priorities(batch.ids, PRIORITIES[:32])
        return batch

    def sequences():
        write(next(step))
        return peer.sample(64, unit=slices) if ours else peer.sample(1024)

    return {
        "sample 256": (lambda: peer.sample(256), 1000, check),
        "write 1, sample 32": (uniform, 2000, check),
        "write 1, 64 slices of 16 (peers: 1,024 steps)": (sequences, 500, check_slices if ours else check),
        "write 1": (lambda: write(next(step)), 10_000, lambda _: check(peer.sample(256))),
        "prioritized sample 256, update": (lambda: peer.sample_and_update(256, PRIORITIES), 300, check),
        "write 1, prioritized 3-step sample 32, update (peers: 1-step)": (
            prioritized,
            1000,
            check_returns if ours else check,
        ),
    }


def _table(plan, rounds, **settings):
    kinds = {ROLLSTORE: WithEpisodes} | {name: KINDS[name] for targets in plan.values() for name in targets}
    buffers, failures = attempt(
        {name: functools.partial(filled, kind, CAPACITY, **settings) for name, kind in kinds.items()}
    )
    calls = {name: loops(buffer) for name, buffer in buffers.items()}
    for loop, targets in plan.items():
        contenders = {
            name: per_call(*calls[name][loop], getattr(buffers[name], "finish", None))
            for name in [ROLLSTORE, *targets]
            if name in calls
        }
        broken = {name: why for name, why in failures.items() if name in targets}
        yield from compare(f"S {loop}", "µs", contenders, targets, rounds, broken)


def _leases(unit, size):
    """Leases 256 records from a queue that stays 20,480 long. Only the lease is on the clock."""
    queue, keys, records = rollstore.open("queue://"), itertools.count(), small(np.arange(256))

    def write():
        groups = None if unit is None else np.repeat([next(keys) for _ in range(256 // size)], size)
        queue.write(rollstore.Batch(records), group=groups)

    def lease():
        return queue.lease(256 // size, unit=unit)

    def acknowledge(lease):
        assert np.array_equal(lease.batch["reward"], records["reward"])
        lease.ack()
        write()

    for _ in range(80):
        write()
    one = per_call(lease, 1, acknowledge)
    return lambda: np.mean([one() for _ in range(100)])


def run(folder, rounds):
    others = {SB3: None, TORCHRL: None}
    plan = {
        "sample 256": {CPPRB: 2.5, **others},
        "write 1, sample 32": {CPPRB: 2, **others},
        "write 1, 64 slices of 16 (peers: 1,024 steps)": {CPPRB: 2, **others},
        "write 1": {SB3: 1, CPPRB: 3},
    }
    yield from _table(plan, rounds)
    plan = {
        "prioritized sample 256, update": {CPPRB: 3, TORCHRL: None},
        "write 1, prioritized 3-step sample 32, update (peers: 1-step)": {CPPRB: 2, TORCHRL: None},
    }
    yield from _table(plan, rounds, prioritized=True)
    work, beside = "S lease of 32 groups of 8", "256 single records"
    yield compare_costs(work, beside, "µs", _leases(Groups(), 8), _leases(None, 1), 2, rounds)
