"""The manual's examples for PyTorch, Stable-Baselines3 and TorchRL."""

import gymnasium
import pytest

import rollstore
from rollstore_contrib.trainers.gymnasium import RecordTransitions
from tests.support import manual

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("torch")]


def record_cartpole(path, steps):
    with rollstore.open(path) as buffer, buffer.writer() as writer:
        env = RecordTransitions(gymnasium.make("CartPole-v1"), writer)
        env.reset(seed=0)
        for _ in range(steps):
            if any(env.step(0)[2:4]):
                env.reset()


def test_the_loader_gives_each_step_once_an_epoch(tmp_path):
    record_cartpole(tmp_path / "cartpole.db", 200)
    sizes = []
    train = {"train": lambda obs, action: sizes.append(len(obs))}
    manual.run("trainers.md", "py", "DataLoader", folder=tmp_path, names=train)
    assert sum(sizes) == 2 * 200


def test_a_quarter_of_the_mix_is_the_experts(tmp_path):
    record_cartpole(tmp_path / "expert.db", 50)
    with rollstore.open(tmp_path / "expert.db") as expert:
        expert.update(next(expert.scan(50)).ids, {"reward": [7.0] * 50})
    names = manual.run("trainers.md", "py", "with_expert", folder=tmp_path, names={"rollstore": rollstore})
    assert (names["model"].replay_buffer.sample(64).rewards == 7).sum() == 16


def test_stable_baselines3_stores_its_steps(tmp_path):
    names = manual.run("sb3.md", "py", ".learn(", folder=tmp_path, replace={"50_000": 200, "(10_000": "(200"})
    with rollstore.open(tmp_path / "replay.db") as buffer:
        assert len(buffer) == 200
    assert names["model"].replay_buffer.sample(4).observations["desired_goal"].shape == (4, 8)


def test_stable_baselines3_takes_settings_for_frames(tmp_path, monkeypatch):
    from stable_baselines3 import DQN
    from stable_baselines3.common.envs import FakeImageEnv

    from rollstore_contrib.trainers.sb3 import RollstoreReplayBuffer

    monkeypatch.chdir(tmp_path)
    kwargs = manual.run("sb3.md", "py", "compress", folder=tmp_path)["replay_buffer_kwargs"]
    env = FakeImageEnv(screen_height=36, screen_width=36)
    model = DQN("CnnPolicy", env, replay_buffer_class=RollstoreReplayBuffer, replay_buffer_kwargs=kwargs)
    stats = model.learn(8).replay_buffer.buffer.stats()
    assert (stats["size"], stats["settings"]["compress"]) == (8, "lz4")


def test_torchrls_loss_sets_priorities(tmp_path):
    from torchrl import collectors, envs, modules, objectives

    env = envs.GymEnv("CartPole-v1", categorical_action_encoding=True)
    policy = modules.QValueActor(
        modules.MLP(4, 2, num_cells=[8]), in_keys=["observation"], spec=env.action_spec
    )
    collector = collectors.Collector(env, policy, frames_per_batch=40, total_frames=80)
    names = {"collector": collector, "loss": objectives.DQNLoss(policy, action_space=env.action_spec)}
    (batch,) = manual.run("torchrl.md", "py", folder=tmp_path, names=names)["replay"].buffer.scan(100)
    collector.shutdown()
    assert len(batch) == 80 and len(set(batch.priorities.tolist())) > 20
