"""Episodes of many environments, windows of a few fields, and hindsight replay."""

import functools
import itertools

import numpy as np
import psutil

import rollstore
from rollstore import Batch
from rollstore.units import Slices, Window
from rollstore_contrib.hindsight import Hindsight
from tests.benchmarks.measuring import ROLLSTORE, Row, attempt, compare, compare_costs, cpu_per_call
from tests.benchmarks.workloads import small

ENVIRONMENTS, EPISODE = 4096, 50
IMAGE = (224, 224, 3)


def vector_writes(url, label, capacity, calls, rounds):
    """Each episode lasts 100 steps, and they end in turn. The buffers are full, so every write evicts."""
    keys, columns = np.arange(ENVIRONMENTS), small(np.arange(ENVIRONMENTS))
    steps = [Batch(columns | {"terminated": (keys + t) % 100 == 99}) for t in range(100)]

    def writing(name, episode):
        buffer, turns = (
            rollstore.open(url, name=name, capacity=capacity, on_full="evict"),
            itertools.cycle(steps),
        )
        for _ in range(capacity // ENVIRONMENTS + 1):
            buffer.write(next(turns), episode=episode)
        return buffer, lambda: buffer.write(next(turns), episode=episode)

    (linked, with_episodes), (plain, without) = writing("linked", keys), writing("plain", None)
    with linked, plain:
        contenders = cpu_per_call(with_episodes, calls), cpu_per_call(without, calls)
        work = f"Write a step of 4,096 environments with episode=, {label}"
        row = compare_costs(work, "without", "µs", *contenders, 2, rounds)
        assert (np.diff(linked.sample(64, unit=Slices(4)).step_ids) == ENVIRONMENTS).all()
    return row


def action_chunks(folder):
    """The cache is off, so all that the window needs is read from the file."""
    rng = np.random.default_rng(0)
    with rollstore.open(folder / "robot.db") as buffer:
        for first in range(0, 600, 100):
            actions = np.arange(first, first + 100, dtype=np.float32)[:, None] + np.zeros(7, np.float32)
            images = rng.integers(256, size=(100, *IMAGE), dtype=np.uint8)
            buffer.write(
                Batch({"image": images, "action": actions, "truncated": np.arange(100) == 99}), episode=0
            )
    unit, draws = Window({"image": [0], "action": range(1, 51)}), 40
    with rollstore.open(folder / "robot.db", cache_bytes=0, seed=0) as buffer:
        before = psutil.Process().io_counters().read_chars
        for _ in range(draws):
            batch = buffer.sample(1, unit=unit)
            first = int(batch.ids[0])
            assert batch["image"].shape == (1, 1, *IMAGE)
            assert batch["action"][0, :, 0].tolist() == [
                min(first + k, first // 100 * 100 + 99) for k in range(1, 51)
            ]
        read = (psutil.Process().io_counters().read_chars - before) / draws / 1e3
    work = "Read for one image and 50 future actions, SQLite without cache"
    return Row(work, "one image", "kB", [read], [np.prod(IMAGE) / 1e3], 1.5, is_cost=True)


def reward_of(achieved, desired, infos):
    return (np.linalg.norm(achieved - desired, axis=-1) < 0.05).astype(np.float32) - 1


def goal_steps(envs, t, rng):
    def observation(at):
        achieved = np.stack([np.arange(envs), np.full(envs, at), np.zeros(envs)], axis=1).astype(np.float32)
        state = rng.random((envs, 25), np.float32)
        return {
            "observation": state,
            "achieved_goal": achieved,
            "desired_goal": np.full((envs, 3), -1, np.float32),
        }

    ends = np.full(envs, t % EPISODE == EPISODE - 1)
    action, reward = rng.random((envs, 4), np.float32), np.full(envs, -1, np.float32)
    return {
        "obs": observation(t),
        "next_obs": observation(t + 1),
        "action": action,
        "reward": reward,
        "truncated": ends,
    }


def check_goals(achieved, desired, rewards):
    achieved, desired, rewards = map(np.asarray, (achieved, desired, rewards))
    new = desired[:, 0] >= 0
    ahead = (desired - achieved)[new]
    assert 0.6 < new.mean() < 0.95 and (ahead[:, 0] == 0).all() and (ahead[:, 1] >= 0).all()
    assert (ahead[:, 1] < EPISODE).all() and (rewards.reshape(-1) == reward_of(achieved, desired, None)).all()


def her_of_stable_baselines(envs, capacity):
    import gymnasium
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    def box(size):
        return gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)

    class Reach(gymnasium.Env):
        observation_space = gymnasium.spaces.Dict(
            observation=box(25), achieved_goal=box(3), desired_goal=box(3)
        )
        action_space = box(4)
        compute_reward = staticmethod(reward_of)

    return HerReplayBuffer(
        capacity, Reach.observation_space, Reach.action_space, DummyVecEnv([Reach]), "cpu", n_envs=envs
    )


def hindsight(capacity, rounds, envs=16):
    """Shapes as in the Fetch tasks. Both are full, write one step of all environments, and give tensors."""
    buffer, unit = rollstore.open(capacity=capacity, on_full="evict", seed=0), Hindsight(reward_of)
    peers, failures = attempt({"Stable-Baselines3": lambda: her_of_stable_baselines(envs, capacity)})
    rng, keys, infos = np.random.default_rng(0), np.arange(envs), [{} for _ in range(envs)]
    episode = [goal_steps(envs, t, rng) for t in range(EPISODE)]
    own_steps, their_steps = itertools.cycle(episode), itertools.cycle(episode)

    def write():
        buffer.write(Batch(next(own_steps)), episode=keys)

    def add(peer):
        step = next(their_steps)
        peer.add(step["obs"], step["next_obs"], step["action"], step["reward"], step["truncated"], infos)

    for _ in range(capacity // envs + EPISODE):
        write()
        for peer in peers.values():
            add(peer)

    def ours(writes):
        if writes:
            write()
        batch = buffer.sample(256, unit=unit)
        return batch.to_torch() if peers else batch

    def check(batch):
        check_goals(batch["next_obs"]["achieved_goal"], batch["obs"]["desired_goal"], batch["reward"])

    def check_theirs(found):
        check_goals(
            found.next_observations["achieved_goal"], found.observations["desired_goal"], found.rewards
        )

    def theirs(peer, writes):
        if writes:
            add(peer)
        return peer.sample(256)

    for writes, work in ((False, "Sample 256"), (True, "Write 16, sample 256")):
        contenders = {ROLLSTORE: cpu_per_call(functools.partial(ours, writes), 100, check)}
        for name, peer in peers.items():
            contenders[name] = cpu_per_call(functools.partial(theirs, peer, writes), 100, check_theirs)
        work += f" with hindsight, {capacity:,} stored"
        yield from compare(work, "µs", contenders, {"Stable-Baselines3": 1}, rounds, failures)


def run(folder, rounds):
    return [
        vector_writes("queue://", "in memory", 1_000_000, 250, rounds),
        vector_writes(folder / "vector.db", "SQLite", 100_000, 20, rounds),
        action_chunks(folder),
        *hindsight(20_000, rounds),
        *hindsight(1_000_000, rounds),
    ]
