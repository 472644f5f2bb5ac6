"""A recurrent Q-learner that must remember a cue, trained on short slices with stored states.

A corridor shows left or right at its first step, and asks for that side at its last. Most slices that hold
the question start after the cue, so they start from the state that is stored with their first step. The
corridors are collected once, with an untrained network. Each update writes the new states and priorities back
to their steps, which keeps the stored states near those that the network has now.

Needs PyTorch. Run it as `python recurrent.py [SEED]`.
"""

import sys

import numpy as np
import torch

import rollstore
from rollstore.strategies import Prioritized
from rollstore.units import Episodes, Slices

ENVIRONMENTS, HIDDEN, UPDATES, GAMMA = 64, 32, 300, 0.95
SHORTEST, LONGEST = 3, 14
LENGTH, BURN_IN = 4, 2


class Corridors:
    """An observation is the cue, or 0 after the first step, and whether this step asks for it."""

    def __init__(self, rng):
        self.rng, self.time = rng, np.zeros(ENVIRONMENTS, int)
        self.cue, self.length = self.draw()

    def draw(self):
        return self.rng.integers(2, size=ENVIRONMENTS), self.rng.integers(SHORTEST, LONGEST + 1, ENVIRONMENTS)

    def observe(self):
        cue = np.where(self.time == 0, 2 * self.cue - 1, 0)
        return np.stack([cue, self.time == self.length - 1], axis=1).astype(np.float32)

    def step(self, action):
        ended = self.time == self.length - 1
        reward = np.where(action == self.cue, 1, -1) * ended
        self.time = np.where(ended, 0, self.time + 1)
        self.cue, self.length = np.where(ended, self.draw(), (self.cue, self.length))
        return reward.astype(np.float32), ended


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.values = torch.nn.GRUCell(2, HIDDEN), torch.nn.Linear(HIDDEN, 2)


@torch.no_grad()
def collect(network, rng, steps, explore):
    """Arrays of the shape [time, environment, ...]. `state` is what the network had before each step."""
    corridors, state, rows = Corridors(rng), torch.zeros(ENVIRONMENTS, HIDDEN), []
    for _ in range(steps):
        obs = corridors.observe()
        after = network.cell(torch.from_numpy(obs), state)
        action = rng.integers(2, size=ENVIRONMENTS) if explore else network.values(after).argmax(1).numpy()
        reward, ended = corridors.step(action)
        rows.append(
            {"obs": obs, "state": state.numpy(), "action": action, "reward": reward, "terminated": ended}
        )
        state = after * torch.from_numpy(~ended)[:, None]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def learn(network, optimizer, replay):
    # One more step than is trained, for the value of the last one's successor.
    unit = Slices(LENGTH + 1, pad=True, burn_in=BURN_IN, priority="max")
    batch = replay.sample(128, strategy=Prioritized(), unit=unit)
    steps, real = batch.to_torch(), torch.from_numpy(batch.mask())
    states = [steps["state"][:, 0]]
    for t in range(BURN_IN + LENGTH + 1):
        with torch.set_grad_enabled(t >= BURN_IN):
            after = network.cell(steps["obs"][:, t], states[-1])
        states.append(torch.where(real[:, t, None], after, states[-1]))  # padding leaves the state alone
    states = torch.stack(states, dim=1)

    trained = slice(BURN_IN, BURN_IN + LENGTH)
    values = network.values(states[:, 1:])
    following = values[:, BURN_IN + 1 :].detach().amax(2) * ~steps["terminated"][:, trained]
    taken = values[:, trained].gather(2, steps["action"][:, trained, None])[..., 0]
    errors = (taken - steps["reward"][:, trained] - GAMMA * following) * real[:, trained]
    optimizer.zero_grad()
    (errors.square().sum(1) * torch.from_numpy(batch.weights)).mean().backward()
    optimizer.step()

    replay.update_priorities(batch.step_ids[:, trained], errors.detach().abs() + 0.05)
    replay.update(batch.step_ids, {"state": states[:, :-1].detach()})


@torch.no_grad()
def staleness(network, replay):
    """How far the stored states are from those that the network gets by going through whole episodes."""
    (batch,) = replay.scan(len(replay), unit=Episodes())
    obs, stored = (torch.from_numpy(batch.padded(name, by="unit")) for name in ("obs", "state"))
    states = [torch.zeros(len(obs), HIDDEN)]
    for t in range(obs.shape[1] - 1):
        states.append(network.cell(obs[:, t], states[-1]))
    return (torch.stack(states, dim=1) - stored)[batch.mask(by="unit")].abs().mean()


def main(seed):
    torch.manual_seed(seed)
    rng, network = np.random.default_rng(seed), Network()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    rollout = rollstore.Batch.from_block(collect(network, rng, 30, explore=True))
    with rollstore.open(seed=seed) as replay, rollstore.open() as untouched:
        replay.write(rollout)
        untouched.write(rollout)
        for _ in range(UPDATES):
            learn(network, optimizer, replay)
        print(f"error of the states that were written back: {staleness(network, replay):.4f}")
        print(f"error of the states as collected: {staleness(network, untouched):.4f}")
    played = collect(network, rng, 100, explore=False)
    print(f"right answers: {(played['reward'][played['terminated']] > 0).mean():.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
