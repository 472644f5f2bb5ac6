"""Seeded runs on a Rollstore buffer and on the trainer's own. Random play scores about 22 on CartPole."""

import gymnasium
import pytest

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


def rllib_steps_to_goal(on_rollstore, seed):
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
            n_step=5,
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
    try:
        while True:
            results = algorithm.train()["env_runners"]
            steps = results["num_env_steps_sampled_lifetime"]
            if results["episode_return_mean"] >= GOAL or steps >= MOST_STEPS:
                return steps
    finally:
        algorithm.stop()


def check_learns_about_as_fast(steps_to_goal):
    ours, theirs = (steps_to_goal(on_rollstore, seed=0) for on_rollstore in (True, False))
    print(f"steps to a mean return of {GOAL}: {ours} on Rollstore, {theirs} on its own buffer")
    assert ours < min(3 * theirs, MOST_STEPS)  # seeds alone differ by a factor of two


@pytest.mark.usefixtures("torch")
def test_stable_baselines3_learns_cartpole():
    pytest.importorskip("stable_baselines3")
    check_learns_about_as_fast(sb3_steps_to_goal)


@pytest.mark.xdist_group("ray")
@pytest.mark.usefixtures("torch", "cluster")
def test_rllib_learns_cartpole():
    pytest.importorskip("rollstore_contrib.trainers.rllib")
    check_learns_about_as_fast(rllib_steps_to_goal)
