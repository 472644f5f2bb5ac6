"""The collectors and the learner. Experience passes between them only through the buffer."""

import contextlib
import threading
from pathlib import Path

import gymnasium
import numpy as np

from rollstore import Batch, Buffer, EndOfStream, LeaseLostError
from rollstore_contrib.demo._logs import fingerprints, note
from rollstore_contrib.demo._policy import Policy

COLLECTORS = 2
POLICY_FILE = "policy.npz"
_ENVIRONMENT = "CartPole-v1"


def collect(buffer: Buffer, folder: Path, number: int, start: int, stop: int) -> None:
    """Play whole episodes with the newest policy, from step `start` until step `stop` is passed."""
    env, rng, role = gymnasium.make(_ENVIRONMENT), np.random.default_rng(), collector_role(number)
    while start < stop:
        policy = Policy.load(folder / POLICY_FILE)
        episode = Batch.from_records(policy.play(env, int(rng.integers(1000, 1 << 31)), rng))
        episode = episode.with_columns(serial=(start + np.arange(len(episode))) * COLLECTORS + number)
        records = fingerprints(episode)
        note(folder, role, "offered", records)
        buffer.write(episode, episode=0, version=policy.version)
        note(folder, role, "stored", records, episode_return=episode["reward"].sum())
        start += len(episode)


def collector_role(number: int) -> str:
    return f"collector-{number}"


def learn(buffer: Buffer, folder: Path, batch_size: int, doomed_at: int | None) -> None:
    """Train to the end of the stream, or stop at version `doomed_at` with a lease, to be killed."""
    policy = Policy.load(folder / POLICY_FILE)
    while True:
        try:
            lease = buffer.lease(batch_size)
        except EndOfStream:
            return
        records = fingerprints(lease.batch)
        if policy.version == doomed_at:
            note(folder, "learner", "held", records)
            threading.Event().wait()
        if len(records) > batch_size // 4:  # a tiny last batch would give a wild step
            policy = policy.improved(lease.batch)
            policy.save(folder / POLICY_FILE)
        note(folder, "learner", "trained", records)
        # A learner that stalls for longer than lease_seconds gets the same records once more.
        with contextlib.suppress(LeaseLostError):
            lease.ack()


def greedy_returns(folder: Path, episodes: int) -> list[float]:
    """How the saved policy plays from starts that no collector has used."""
    policy, env = Policy.load(folder / POLICY_FILE), gymnasium.make(_ENVIRONMENT)
    return [sum(step["reward"] for step in policy.play(env, seed)) for seed in range(episodes)]
