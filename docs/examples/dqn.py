"""DQN on CartPole with prioritized 3-step replay, where a quarter of each batch is expert data.

Needs the demo extra. Run it as `python dqn.py [SEED]`.
"""

import copy
import itertools
import sys

import gymnasium
import numpy as np

import rollstore
from rollstore.strategies import Prioritized
from rollstore.units import NStep

STEPS, BATCH_SIZE, LEARNING_RATE = 12_000, 128, 2e-3


class QNetwork:
    """One hidden layer, trained with RMSprop."""

    def __init__(self, rng):
        self.layers = [rng.normal(0, 2, (4, 64)), rng.normal(0, 0.3, 64), np.zeros((64, 2)), np.zeros(2)]
        self.squares = [np.ones_like(layer) for layer in self.layers]

    def hidden(self, obs):
        return np.maximum(obs @ self.layers[0] + self.layers[1], 0)

    def __call__(self, obs):
        return self.hidden(obs) @ self.layers[2] + self.layers[3]

    def act(self, obs):
        return int(self(obs).argmax())

    def descend(self, obs, actions, errors):
        hidden, outer = self.hidden(obs), np.eye(2)[actions] * errors[:, None]
        inner = outer @ self.layers[2].T * (hidden > 0)
        gradients = [obs.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]
        for layer, square, gradient in zip(self.layers, self.squares, gradients, strict=True):
            square += 0.01 * (gradient**2 - square)
            layer -= LEARNING_RATE * gradient / (np.sqrt(square) + 1e-8)


def play(act, seed):
    """The transitions of one episode."""
    env = gymnasium.make("CartPole-v1")
    obs, _ = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        action = act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        obs = next_obs


def mean_return(network, seeds):
    return np.mean([sum(step["reward"] for step in play(network.act, seed)) for seed in seeds])


def learn(network, target, replay, beta):
    batch = replay.sample(BATCH_SIZE, strategy=Prioritized(alpha=0.6, beta=beta), unit=NStep(3, gamma=0.98))
    rows, best = np.arange(len(batch)), network(batch["next_obs"]).argmax(1)
    # `reward` is the discounted sum of up to 3 steps, and `discount` is 0 after a termination.
    goals = batch["reward"] + batch["discount"] * target(batch["next_obs"])[rows, best]
    errors = network(batch["obs"])[rows, batch["action"]] - goals
    network.descend(batch["obs"], batch["action"], batch.weights * errors)
    replay.update_priorities(batch.ids, abs(errors))  # each id finds its own buffer


def train(seed, expert, online):
    rng = np.random.default_rng(seed)
    network = QNetwork(rng)
    replay = rollstore.mix([(expert, 0.25), (online, 0.75)])

    def explore(obs):
        return int(rng.integers(2)) if rng.random() < 0.2 else network.act(obs)

    steps = itertools.chain.from_iterable(play(explore, int(rng.integers(100, 10**9))) for _ in range(STEPS))
    best_score, best = 0, network
    for number, step in enumerate(itertools.islice(steps, STEPS)):
        online.write(step, episode=0)  # an end flag closes the episode, and the key starts the next
        if number % 200 == 0:
            target = copy.deepcopy(network)
        if number >= 500 and number % 4 == 0:
            learn(network, target, replay, beta=0.4 + 0.6 * number / STEPS)
        if number % 2000 == 1999:  # DQN has ups and downs, so keep the best network
            score = mean_return(network, seeds=range(20, 23))
            print(f"step {number + 1}: return {score:.0f}")
            if score > best_score:
                best_score, best = score, copy.deepcopy(network)
    return best


def main(seed=0):
    with (
        rollstore.open("queue://", seed=seed) as expert,
        rollstore.open("queue://", seed=seed, capacity=10_000, on_full="evict") as online,
    ):
        for episode in range(5):  # the expert pushes the cart to where the pole is falling
            expert.write(play(lambda obs: int(obs @ [0.1, 0.3, 3, 1] > 0), 50 + episode), episode=episode)
        network = train(seed, expert, online)
    print(f"greedy mean return over 20 episodes: {mean_return(network, seeds=range(20)):.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
