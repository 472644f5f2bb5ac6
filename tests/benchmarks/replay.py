"""Replay in memory, beside cpprb, Stable-Baselines3 and TorchRL."""

import functools

import numpy as np

from tests.benchmarks import replay_peers as peers
from tests.benchmarks.measuring import ROLLSTORE, attempt, compare, per_call
from tests.benchmarks.workloads import atari, check_columns, small

CAPACITY = 1_000_000
CPPRB, SB3, TORCHRL, RING = "cpprb", "Stable-Baselines3", "TorchRL", "bare NumPy ring"
KINDS = {
    ROLLSTORE: peers.Rollstore,
    CPPRB: peers.Cpprb,
    SB3: peers.StableBaselines3,
    TORCHRL: peers.TorchRL,
    RING: peers.NumPyRing,
}


def filled(kind, capacity, make=small, **settings):
    """Full, and already evicting."""
    buffer, part = kind(capacity, make([0]), **settings), min(capacity // 20, 50_000)
    for start in range(0, capacity + part, part):
        buffer.write(make(np.arange(start, start + part) % CAPACITY))
    return buffer


def operations(buffer, make=small):
    """The measured calls on one buffer, by name."""
    many, priorities = make(np.arange(256)), np.random.default_rng(0).uniform(0.1, 2, 256)
    one = {name: column[7] for name, column in many.items()}
    check, finish = functools.partial(check_columns, make=make), getattr(buffer, "finish", None)

    def check_stored(_):
        check(buffer.sample(256))

    def write_and_sample():
        buffer.write_one(one)
        return buffer.sample(32)

    return {
        "write 1": per_call(lambda: buffer.write_one(one), 10_000, check_stored, finish),
        "write 256": per_call(lambda: buffer.write(many), 2500, check_stored, finish),
        "sample 256": per_call(lambda: buffer.sample(256), 1000, check),
        "sample 32": per_call(lambda: buffer.sample(32), 300, check),
        "write 1 and sample 32 in turn": per_call(write_and_sample, 1000, check),
        "prioritized sample 256 and update": per_call(
            lambda: buffer.sample_and_update(256, priorities), 200, check
        ),
    }


def _table(workload, make, capacity, plan, rounds, **settings):
    """`plan` gives each operation's peers and their targets."""
    names = dict.fromkeys([ROLLSTORE, *(name for targets in plan.values() for name in targets)])
    makers = {name: functools.partial(filled, KINDS[name], capacity, make, **settings) for name in names}
    buffers, failures = attempt(makers)
    calls = {name: operations(buffer, make) for name, buffer in buffers.items()}
    for operation, targets in plan.items():
        contenders = {name: calls[name][operation] for name in [ROLLSTORE, *targets] if name in calls}
        broken = {name: why for name, why in failures.items() if name in targets}
        yield from compare(f"{workload} {operation}", "µs", contenders, targets, rounds, broken)


def run(folder, rounds):
    yield from _table("S", small, CAPACITY, {"write 256": {CPPRB: 1.5, TORCHRL: None, RING: None}}, rounds)
    yield from _table("A", atari, 20_000, {"sample 32": {CPPRB: 1.0, RING: None}}, rounds)

    on_disk = filled(peers.Rollstore, CAPACITY, target=folder / "replay.db")
    on_disk.sample(200_000)  # touches every chunk
    buffers = {ROLLSTORE: on_disk, "the queue backend": filled(peers.Rollstore, CAPACITY)}
    contenders = {name: operations(buffer)["sample 256"] for name, buffer in buffers.items()}
    yield from compare(
        "S sample 256 from SQLite, cache warm", "µs", contenders, {"the queue backend": 0.6}, rounds
    )
    on_disk.buffer.close()
