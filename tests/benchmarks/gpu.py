"""`make bench-gpu`: how fast a learner on a GPU is fed, beside TorchRL. docs/gpu.md has the method."""

import argparse
import gc
import sys
import time
from importlib import metadata

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import rollstore
from rollstore_contrib.trainers.torch import prefetch
from tests.benchmarks import report, workloads
from tests.benchmarks.measuring import ROLLSTORE, Row, compare, interleave, per_call

PLAIN = "`sample().to_torch(device)`"
PINNED = "TorchRL with pinning and prefetch"


def timed(action, calls, check=None):
    return per_call(action, calls, check, finish=torch.cuda.synchronize)


def filled(make, count):
    buffer = rollstore.open("queue://", capacity=count, on_full="evict")
    for start in range(0, count, 2000):
        buffer.write(rollstore.Batch(make(np.arange(start, start + 2000))))
    return buffer


def checker(make):
    return lambda batch: workloads.check_columns({name: batch[name].cpu() for name in make([0])}, make)


def dqn_step():
    layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
    net = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6))
    optimizer = torch.optim.Adam(net.cuda().parameters(), fused=True)

    def step(batch):
        with torch.no_grad():
            target = batch["reward"] + net(batch["next_obs"] / 255).max(1).values
        loss = (net(batch["obs"] / 255)[:, 0] - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return batch

    return step


def from_the_host(rounds, count=20_000):
    buffer, check, step = filled(workloads.atari, count), checker(workloads.atari), dqn_step()
    peer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(count), batch_size=512, pin_memory=True, prefetch=4
    )
    peer.extend(TensorDict(workloads.atari(np.arange(count)), [count]))
    with prefetch(buffer, 512, device="cuda") as batches:
        feeds = {
            ROLLSTORE: lambda: next(batches).to_torch(),
            PINNED: lambda: peer.sample().to("cuda", non_blocking=True),
            PLAIN: lambda: buffer.sample(512).to_torch("cuda"),
        }
        contenders = {name: timed(feed, 100, check) for name, feed in feeds.items()}
        yield from compare("512 A steps from host memory", "µs", contenders, {PINNED: 2, PLAIN: 1}, rounds)
    with prefetch(buffer, 512, device="cuda") as batches:
        fixed, work = feeds[PLAIN](), "a DQN step fed with them"
        fed = {name: timed(lambda feed=feed: step(feed()), 100, check) for name, feed in feeds.items()}
        figures = interleave(fed | {"no feed": timed(lambda: step(fixed), 100)}, rounds)
    yield Row(work, "no feed (a cost)", "µs", figures[ROLLSTORE], figures["no feed"], 1.25, is_cost=True)
    yield from (Row(work, name, "µs", figures[ROLLSTORE], figures[name]) for name in (PINNED, PLAIN))
    yield from beside_the_plain_loop("32 A steps from host memory", buffer, 32, check, rounds)
    small = filled(workloads.small, 1_000_000)
    yield from beside_the_plain_loop(
        "256 S records from host memory", small, 256, checker(workloads.small), rounds
    )


def beside_the_plain_loop(work, buffer, n, check, rounds):
    with prefetch(buffer, n, device="cuda") as batches:
        contenders = {
            ROLLSTORE: timed(lambda: next(batches).to_torch(), 500, check),
            PLAIN: timed(lambda: buffer.sample(n).to_torch("cuda"), 500, check),
        }
        return compare(work, "µs", contenders, {PLAIN: 1}, rounds)


def simulator_step(envs):
    """869 bytes for each environment."""
    reward = torch.arange(envs, dtype=torch.float32, device="cuda")
    obs = reward[:, None] + torch.arange(96, device="cuda")
    ended = reward % 100 == 99
    return {"obs": obs, "action": obs[:, :24] * 2, "reward": reward, "next_obs": obs + 1, "terminated": ended}


def simulator(rounds, envs=4096, n=32_768, capacity=4096 * 512):
    columns = simulator_step(envs)
    buffer = rollstore.open("queue://", device="cuda", capacity=capacity, on_full="evict")
    peer = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity, device="cuda"), batch_size=n)

    def ours():
        buffer.write(rollstore.Batch(columns))
        return buffer.sample(n).to_torch()

    def theirs():
        peer.extend(TensorDict(columns, [envs]))
        return peer.sample()

    def check(batch):
        assert all(torch.equal(batch[name], each[batch["reward"].long()]) for name, each in columns.items())

    # The round that warms up also fills both buffers.
    name, calls = "TorchRL on the device", capacity // envs
    contenders = {ROLLSTORE: timed(ours, calls, check), name: timed(theirs, calls, check)}
    return compare("GPU simulator: write 4,096, sample 32,768", "µs", contenders, {name: 1.5}, rounds)


def a_million_frames(envs=500, steps=2000):
    """Episodes of 1,000 steps of random frames, so that only a stack's own history can be shared."""
    gc.collect()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    buffer = rollstore.open(device="cuda", capacity=envs * steps, on_full="evict", frames={"obs": 0})

    def frames(count):
        return torch.randint(256, (envs, count, 84, 84), dtype=torch.uint8, device="cuda")

    for step in range(steps):
        obs = frames(4) if step % 1000 == 0 else next_obs  # noqa: F821 (set in the turn before)
        next_obs = torch.cat([obs[:, 1:], frames(1)], 1)
        ids = buffer.write(
            rollstore.Batch({"obs": obs, "reward": np.zeros(envs, "f4"), "next_obs": next_obs})
        )
    assert torch.equal(buffer.get(ids).to_torch()["obs"], obs) and len(buffer) == envs * steps
    write, size = (time.perf_counter() - start) / steps, torch.cuda.memory_allocated() - before
    sample = timed(lambda: buffer.sample(512).to_torch(), 1000)()
    return (
        f"A million A steps with shared frames take {size / 1e9:.2f} GB on the device. Writing {envs} "
        f"of them takes {write * 1e3:.1f} ms, and sampling 512 takes {sample / 1e3:.2f} ms."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and a PyTorch that is built for it.")
    torch.set_num_threads(4)
    print(report.table([*simulator(rounds), *from_the_host(rounds)]), a_million_frames(), sep="\n\n")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "torchrl", "numpy"))
    print(f"\nMeasured on an {torch.cuda.get_device_name()}, {versions}.")


if __name__ == "__main__":
    main()
