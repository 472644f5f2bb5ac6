"""DQN from pixels, on a buffer that stores each frame once although a step holds eight.

A paddle has to catch a ball that falls at a slant, so one frame does not show where it will land.
Needs the demo extra and PyTorch. Run it as `python dqn_pixels.py [SEED]`.
"""

import copy
import sys

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import FrameStackObservation
from torch import nn

import rollstore
from rollstore.units import NStep
from rollstore_contrib.trainers.gymnasium import RecordTransitions

STEPS, BATCH_SIZE = 9000, 64
CELLS, PIXELS = 8, 4  # the screen's width in cells, and a cell's in pixels


class Catch(gymnasium.Env):
    """Pays 1 if the paddle, which moves left, stays or moves right, ends under the ball, and else -1."""

    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * PIXELS, CELLS * PIXELS), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.drift = self.np_random.integers(CELLS), self.np_random.integers(-1, 2)
        self.row, self.paddle = 0, CELLS // 2
        return self.screen(), {}

    def step(self, action):
        if not 0 <= self.ball + self.drift < CELLS:
            self.drift = -self.drift
        self.row, self.ball = self.row + 1, self.ball + self.drift
        self.paddle = min(max(self.paddle + action - 1, 0), CELLS - 1)
        landed = self.row == CELLS - 1
        return self.screen(), landed * (1 if self.paddle == self.ball else -1), landed, False, {}

    def screen(self):
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[-1, self.paddle], cells[self.row, self.ball] = 160, 235
        noise = self.np_random.integers(20, size=self.observation_space.shape, dtype=np.uint8)
        return cells.repeat(PIXELS, 0).repeat(PIXELS, 1) + noise  # so no two frames are equal by chance


class QNetwork(nn.Sequential):
    def __init__(self):
        cells = nn.Conv2d(4, 8, PIXELS, stride=PIXELS)
        super().__init__(
            cells, nn.ReLU(), nn.Flatten(), nn.Linear(8 * CELLS**2, 128), nn.ReLU(), nn.Linear(128, 3)
        )

    def forward(self, stacks):
        return super().forward(torch.as_tensor(stacks) / 64)

    @torch.no_grad()
    def act(self, stack):
        return int(self(stack[None]).argmax())


def learn(network, target, optimizer, replay):
    batch = replay.sample(BATCH_SIZE, unit=NStep(3, gamma=0.95)).to_torch(float_dtype=torch.float32)
    with torch.no_grad():
        goals = batch["reward"] + batch["discount"] * target(batch["next_obs"]).amax(1)
    values = network(batch["obs"])[range(BATCH_SIZE), batch["action"]]
    optimizer.zero_grad()
    nn.functional.mse_loss(values, goals).backward()
    optimizer.step()


def train(seed, replay):
    torch.manual_seed(seed)
    rng, network = np.random.default_rng(seed), QNetwork()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    env = RecordTransitions(FrameStackObservation(Catch(), 4), replay)  # writes every step
    obs, _ = env.reset(seed=seed)
    for number in range(STEPS):
        explores = rng.random() < max(1 - 3 * number / STEPS, 0.05)
        obs, _, landed, _, _ = env.step(rng.integers(3) if explores else network.act(obs))
        if landed:
            obs, _ = env.reset()
        if number % 200 == 0:
            target = copy.deepcopy(network)
        if number >= 500 and number % 4 == 0:
            learn(network, target, optimizer, replay)
    return network


def share_caught(act, balls=200):
    env, caught = FrameStackObservation(Catch(), 4), 0
    for seed in range(10**6, 10**6 + balls):
        (obs, _), landed = env.reset(seed=seed), False
        while not landed:
            obs, reward, landed, _, _ = env.step(act(obs))
        caught += reward > 0
    return caught / balls


def main(seed=0):
    # The frames of `obs` are stacked along axis 0, and `next_obs` follows `obs`.
    with rollstore.open(frames={"obs": 0}, capacity=8000, on_full="evict", seed=seed) as replay:
        network = train(seed, replay)
    print(f"caught by a paddle that stays: {share_caught(lambda obs: 1):.0%}")
    print(f"caught by the network: {share_caught(network.act):.0%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
