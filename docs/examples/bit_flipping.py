"""DQN on bit flipping, the task of Andrychowicz et al. (2017), with and without hindsight replay.

Each action flips one bit, and only matching all the goal's bits is rewarded. With 20 bits, exploring almost
never gets there, so plain replay has nothing to learn from.

Run it as `python bit_flipping.py [SEED]`.
"""

import copy
import sys

import numpy as np

import rollstore
from rollstore_contrib.hindsight import Hindsight

BITS, ENVIRONMENTS, HIDDEN = 20, 16, 128
ROUNDS, UPDATES, BATCH_SIZE, GAMMA, LEARNING_RATE = 150, 20, 128, 0.9, 2e-3


def reached(achieved, desired, infos=None):
    return (achieved == desired).all(axis=1)


def reward_of(achieved, desired, infos=None):
    return reached(achieved, desired).astype(np.float32) - 1


class QNetwork:
    """One hidden layer over the bits and the goal, trained with RMSprop."""

    def __init__(self, rng):
        shapes = [(2 * BITS, HIDDEN), (HIDDEN,), (HIDDEN, BITS), (BITS,)]
        self.layers = [rng.normal(0, 0.05, shape).astype(np.float32) for shape in shapes]
        self.squares = [np.full_like(layer, 1e-3) for layer in self.layers]

    def forward(self, obs):
        inputs = np.concatenate([obs["achieved_goal"], obs["desired_goal"]], axis=1) * np.float32(2) - 1
        hidden = np.maximum(inputs @ self.layers[0] + self.layers[1], 0)
        return inputs, hidden, hidden @ self.layers[2] + self.layers[3]

    def __call__(self, obs):
        return self.forward(obs)[2]

    def descend(self, obs, actions, targets):
        inputs, hidden, values = self.forward(obs)
        outer = np.eye(BITS, dtype=np.float32)[actions] * (values - targets[:, None]) / len(actions)
        inner = outer @ self.layers[2].T * (hidden > 0)
        gradients = [inputs.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]
        for layer, square, gradient in zip(self.layers, self.squares, gradients, strict=True):
            square += 0.01 * (gradient**2 - square)
            layer -= LEARNING_RATE * gradient / (np.sqrt(square) + 1e-8)


def play(network, rng, count, epsilon, replay=None):
    """One episode in each of `count` environments. Returns the share that reached their goal."""
    bits, goals = rng.integers(2, size=(2, count, BITS), dtype=np.uint8)
    running = np.arange(count)
    for step in range(BITS):
        obs = {"achieved_goal": bits, "desired_goal": goals}
        explores = rng.random(len(running)) < epsilon
        action = np.where(explores, rng.integers(BITS, size=len(running)), network(obs).argmax(1))
        bits = bits ^ np.eye(BITS, dtype=np.uint8)[action]
        done = reached(bits, goals)
        if replay is not None:
            steps = {"obs": obs, "action": action, "next_obs": obs | {"achieved_goal": bits}}
            ends = {"terminated": done, "truncated": np.full(len(running), step == BITS - 1)}
            replay.write(rollstore.Batch(steps | ends | {"reward": reward_of(bits, goals)}), episode=running)
        bits, goals, running = bits[~done], goals[~done], running[~done]
    return 1 - len(running) / count


def success_rate(unit, seed):
    rng = np.random.default_rng(seed)
    network = QNetwork(rng)
    with rollstore.open(capacity=20_000, on_full="evict", seed=seed) as replay:
        for _ in range(ROUNDS):
            play(network, rng, ENVIRONMENTS, 0.2, replay)
            target = copy.deepcopy(network)
            for _ in range(UPDATES):
                batch = replay.sample(BATCH_SIZE, unit=unit)
                following = np.minimum(target(batch["next_obs"]).max(1), 0) * ~batch["terminated"]
                network.descend(batch["obs"], batch["action"], batch["reward"] + GAMMA * following)
    return play(network, rng, 200, 0)


if __name__ == "__main__":
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    hindsight = Hindsight(reward_of, compute_terminated=reached)
    print(f"goals reached with hindsight replay: {success_rate(hindsight, seed):.2f}")
    print(f"goals reached with plain replay: {success_rate(None, seed):.2f}")
