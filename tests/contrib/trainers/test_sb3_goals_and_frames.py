"""Stable-Baselines3 with hindsight replay, and with frames that are stored once."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollstore
from tests.contrib.trainers.test_sb3 import distinct_samples

pytestmark = pytest.mark.torch


@pytest.fixture
def sb3(torch):
    return pytest.importorskip("stable_baselines3")


@pytest.fixture
def ours(sb3):
    from rollstore_contrib.trainers import sb3 as integration

    return integration


class Walk(gymnasium.Env):
    """Walks on for three steps, towards a goal that it never reaches. `info` may hold a toll."""

    observation_space = spaces.Dict(
        {key: spaces.Box(0, 999, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Discrete(2)

    def __init__(self, start):
        self.place = start

    def observe(self):
        values = {"observation": self.place, "achieved_goal": self.place, "desired_goal": 999}
        return {key: np.float32([value]) for key, value in values.items()}

    def reset(self, *, seed=None, options=None):
        self.place = self.place // 10 * 10 + 10
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        return self.observe(), self.place - 999, False, self.place % 10 == 3, {"toll": self.place}

    def compute_reward(self, achieved, desired, infos):
        return (achieved - desired)[:, 0] - [info.get("toll", 0) for info in infos]


@pytest.mark.parametrize(
    ("arguments", "normalize"),
    [
        ({}, False),
        ({}, True),
        ({"goal_selection_strategy": "final", "copy_info_dict": True}, False),
        ({"goal_selection_strategy": "Episode", "handle_timeout_termination": False}, False),
    ],
)
def test_relabelled_samples_are_those_of_the_built_in_buffer(sb3, ours, storage, arguments, normalize):
    def collected(replay_class, **more):
        env = sb3.common.vec_env.DummyVecEnv([functools.partial(Walk, start) for start in (0, 100)])
        env = sb3.common.vec_env.VecNormalize(env) if normalize else env
        replay = {"replay_buffer_class": replay_class, "replay_buffer_kwargs": arguments | more}
        return sb3.DQN("MultiInputPolicy", env, buffer_size=99, seed=0, **replay).learn(16)

    theirs, model = collected(sb3.HerReplayBuffer), collected(ours.RollstoreHerReplayBuffer, buffer=storage)
    (layout, rows), (expected_layout, expected_rows) = distinct_samples(model), distinct_samples(theirs)
    assert layout == expected_layout
    np.testing.assert_allclose(rows, expected_rows, atol=1e-6)
    goals = model.replay_buffer.sample(4000).observations["desired_goal"]
    assert float((goals == 999).float().mean()) == pytest.approx(0.2, abs=0.03)


def test_hindsight_solves_bit_flipping_and_goes_on_after_a_restart(sb3, ours, tmp_path):
    from stable_baselines3.common.envs import BitFlippingEnv
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    env = Monitor(BitFlippingEnv(8, max_steps=8))
    options = {"learning_rate": 2e-3, "batch_size": 128, "target_update_interval": 200, "gamma": 0.9}
    model = sb3.DQN(
        "MultiInputPolicy", env, replay_buffer_class=ours.RollstoreHerReplayBuffer, seed=0, **options
    )
    model.learn(3000).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    model = sb3.DQN.load(tmp_path / "model", env)
    model.load_replay_buffer(tmp_path / "replay")
    assert model.learn(3000, reset_num_timesteps=False).replay_buffer.size() == 6000
    _, lengths = evaluate_policy(model, env, 40, return_episode_rewards=True)
    assert np.mean(np.array(lengths) < 8) >= 0.8  # by chance, 1 in 40


def test_hindsight_without_goals_or_with_a_wrong_strategy_is_refused(ours):
    with pytest.raises(rollstore.ConfigError, match="achieved_goal"):
        ours.RollstoreHerReplayBuffer(9, spaces.Box(0, 1), Walk.action_space, None)
    with pytest.raises(rollstore.ConfigError, match="'next'"):
        ours.RollstoreHerReplayBuffer(
            9, Walk.observation_space, Walk.action_space, None, goal_selection_strategy="next"
        )


class Noise(gymnasium.Env):
    """Frames that never repeat, in episodes of 15 steps that end at a time limit."""

    action_space = spaces.Discrete(2)

    def __init__(self, nested):
        screen = spaces.Box(0, 255, (48, 48, 1), np.uint8)
        self.observation_space = spaces.Dict(screen=screen, speed=spaces.Box(0, 1)) if nested else screen

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 0.0, False, self.time == 15, {}


@pytest.mark.parametrize("nested", [False, True])
def test_stacked_frames_are_stored_once_and_sampled_as_they_were(sb3, ours, storage, nested):
    def collected(**options):
        vectors = sb3.common.vec_env
        env = vectors.VecFrameStack(vectors.DummyVecEnv([functools.partial(Noise, nested)] * 2), 4)
        policy = "MultiInputPolicy" if nested else "CnnPolicy"
        return sb3.DQN(policy, env, buffer_size=999, learning_starts=999, seed=0, **options).learn(64)

    def distinct(model):
        sample = model.replay_buffer.sample(1500)
        pairs = [o["screen"] if nested else o for o in (sample.observations, sample.next_observations)]
        return {
            hash(obs.numpy().tobytes() + later.numpy().tobytes()) for obs, later in zip(*pairs, strict=True)
        }

    model = collected(
        replay_buffer_class=ours.RollstoreReplayBuffer,
        replay_buffer_kwargs={"buffer": storage},
        optimize_memory_usage=True,
    )
    assert distinct(model) == distinct(collected())
    stats = model.replay_buffer.buffer.stats()
    assert stats["settings"]["frames"] == {"obs.screen" if nested else "obs": 0}
    model.train(gradient_steps=1, batch_size=4)
