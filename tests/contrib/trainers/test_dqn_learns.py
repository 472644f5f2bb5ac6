"""Seeded DQN runs on CartPole, where random play scores about 22.

`python -m tests.contrib.trainers.test_dqn_learns` prints the figures for Rollstore and the built-in buffers.
"""

import gymnasium
import numpy as np
import pytest

from tests.support.ray_cluster import ray_cluster

pytestmark = pytest.mark.torch

GOAL, MOST_STEPS = 100, 30_000
"""A run ends when its last 10 training episodes average the goal."""


def sb3_steps_to_goal(on_rollstore, seed):
    from stable_baselines3 import DQN

    from rollstore_contrib.trainers.sb3 import RollstoreReplayBuffer

    model = DQN(
        "MlpPolicy",
        gymnasium.make("CartPole-v1"),
        learning_rate=2.3e-3,
        buffer_size=10_000,
        learning_starts=1000,
        batch_size=64,
        train_freq=256,
        gradient_steps=128,
        target_update_interval=10,
        exploration_fraction=0.1,
        replay_buffer_class=RollstoreReplayBuffer if on_rollstore else None,
        stats_window_size=10,
        seed=seed,
    )
    model.learn(MOST_STEPS, lambda *_: sum(episode["r"] for episode in model.ep_info_buffer) < 10 * GOAL)
    return model.num_timesteps


def rllib_steps_to_goal(on_rollstore, seed, n_step=1):
    """Only with `n_step=1` do both buffers draw from the same samples."""
    from ray.rllib.algorithms.dqn import DQNConfig

    replay = {"capacity": 10_000, "alpha": 0.6, "beta": 0.4}
    if on_rollstore:
        replay["type"] = "rollstore_contrib.trainers.rllib.RollstoreEpisodeReplayBuffer"
    algorithm = (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(rollout_fragment_length=8)
        .rl_module(
            model_config={"fcnet_hiddens": [64], "head_fcnet_hiddens": [64], "fcnet_activation": "relu"}
        )
        .training(
            lr=2e-3,
            n_step=n_step,
            train_batch_size_per_learner=64,
            target_network_update_freq=200,
            num_steps_sampled_before_learning_starts=500,
            epsilon=[(0, 1.0), (1000, 0.05)],
            replay_buffer_config=replay,
        )
        .reporting(min_sample_timesteps_per_iteration=200, metrics_num_episodes_for_smoothing=10)
        .debugging(seed=seed)
        .build_algo()
    )
    assert type(algorithm.local_replay_buffer).__name__.startswith("Rollstore") == on_rollstore
    algorithm.local_replay_buffer.rng = np.random.default_rng(seed)  # RLlib leaves its own buffer unseeded
    try:
        while True:
            results = algorithm.train()["env_runners"]
            steps = int(results["num_env_steps_sampled_lifetime"])
            if results["episode_return_mean"] >= GOAL or steps >= MOST_STEPS:
                return steps
    finally:
        algorithm.stop()


@pytest.mark.usefixtures("torch")
def test_stable_baselines3_learns_about_as_fast_as_on_its_own_buffer():
    pytest.importorskip("stable_baselines3")
    ours, theirs = (sb3_steps_to_goal(on_rollstore, seed=0) for on_rollstore in (True, False))
    assert ours < min(3 * theirs, MOST_STEPS)


@pytest.mark.xdist_group("ray")
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("torch", "cluster")
def test_rllib_learns():
    pytest.importorskip("rollstore_contrib.trainers.rllib")
    assert rllib_steps_to_goal(on_rollstore=True, seed=0, n_step=5) < MOST_STEPS


if __name__ == "__main__":
    with ray_cluster():
        for run in (sb3_steps_to_goal, rllib_steps_to_goal):
            ours, theirs = ([run(on_rollstore, seed) for seed in range(3)] for on_rollstore in (True, False))
            print(f"{run.__name__}: {ours} on Rollstore, {theirs} on its own buffer")
