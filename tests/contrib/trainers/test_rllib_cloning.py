"""Cloning as the manual sets it up: from a file, on a cluster of 2 CPUs."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces

import rollstore
from rollstore_contrib.trainers.gymnasium import RecordTransitions
from tests.support import manual
from tests.support.ray_cluster import ray_cluster

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("ray")]

CARTPOLE = manual.block("rllib.md", "yaml", "env: CartPole-v1")
NESTED = manual.block("rllib.md", "yaml", "observation_space")


@pytest.fixture(scope="module")
def two_cpus():
    with ray_cluster(num_cpus=2) as started:
        yield started


@pytest.fixture
def from_text(torch, tmp_path):
    integration = pytest.importorskip("rollstore_contrib.trainers.rllib")

    def config(text):
        (path := tmp_path / "cloning.yaml").write_text(text.replace("expert.db", f"{tmp_path}/buffer.db"))
        return integration.offline_config(path)

    return config


def checkpoint_after(config, updates, folder):
    algorithm = config.debugging(seed=0).build_algo()
    try:
        for _ in range(updates):
            algorithm.train()
        return algorithm.save_to_path(folder / "checkpoint")
    finally:
        algorithm.stop()


def greedy_policy(checkpoint):
    from ray.rllib.core.rl_module import RLModule
    from ray.rllib.utils.spaces.space_utils import batch
    from ray.rllib.utils.torch_utils import convert_to_torch_tensor

    module = RLModule.from_checkpoint(Path(checkpoint) / "learner_group/learner/rl_module/default_policy")

    def act(obs):
        outputs = module.forward_inference({"obs": convert_to_torch_tensor(batch([obs]))})
        return int(outputs["action_dist_inputs"].argmax())

    return act


def play(env, act, seed):
    (obs, _), total, ended = env.reset(seed=seed), 0, False
    while not ended:
        obs, reward, *flags, _ = env.step(act(obs))
        total, ended = total + reward, any(flags)
    return total


@pytest.fixture
def cartpole(tmp_path):
    """The environment, with an expert's steps in expert.db."""
    env = gymnasium.make("CartPole-v1")
    with rollstore.open(tmp_path / "expert.db") as buffer, buffer.writer() as writer:
        for seed in range(5):
            play(RecordTransitions(env, writer), lambda obs: int(obs @ [0.1, 0.3, 3, 1] > 0), seed)
    return env


@pytest.mark.usefixtures("torch", "two_cpus")
def test_the_manuals_file_clones_cartpole(cartpole, tmp_path):
    (tmp_path / "cloning.yaml").write_text(f"{CARTPOLE}seed: 0\n")
    names = manual.run("rllib.md", "py", "cloning.yaml", folder=tmp_path)
    names["algorithm"].stop()
    act = greedy_policy(names["checkpoint"])
    assert np.mean([play(cartpole, act, seed) for seed in range(10, 13)]) >= 100  # a random policy gets 22


@pytest.mark.usefixtures("torch", "two_cpus", "cartpole")
def test_the_manuals_config_in_python_trains(tmp_path):
    algorithm = manual.run("rllib.md", "py", "BCConfig", folder=tmp_path)["algorithm"]
    iterations = algorithm.iteration
    algorithm.stop()
    assert iterations == 1


def riddle(rng):
    """An observation of the manual's space, and an action that needs each of its parts."""
    camera, joints, task = np.zeros((16, 16, 3), np.uint8), rng.choice([-1.0, 1.0], 2), rng.integers(2)
    camera[8 * (low := rng.integers(2)) :][:8] = 255
    return {"camera": camera, "arm": {"joints": joints}, "task": task}, low + (joints[0] > 0) + task


@pytest.mark.usefixtures("two_cpus")
def test_a_restored_clone_acts_on_dict_observations(from_text, open_sqlite, tmp_path, torch):
    rng = np.random.default_rng(0)
    open_sqlite().write(dict(zip(("obs", "action"), riddle(rng), strict=True)) for _ in range(512))
    config = from_text(f"{NESTED}lr: 3e-3\ntrain_batch_size_per_learner: 128\n")
    observations, actions = zip(*(riddle(rng) for _ in range(40)), strict=True)
    parts = zip(*((obs["camera"], obs["arm"]["joints"], obs["task"]) for obs in observations), strict=True)
    cameras, joints, tasks = (torch.as_tensor(np.array(part)) for part in parts)
    names = {
        "checkpoint": checkpoint_after(config, 80, tmp_path),
        "cameras": cameras,
        "joints": joints,
        "tasks": tasks,
    }
    names = manual.run("rllib.md", "py", "from_checkpoint", folder=tmp_path, names=names)
    assert names["actions"].tolist() == list(actions)


@pytest.mark.usefixtures("two_cpus")
def test_a_restored_clone_acts_on_tuples(from_text, open_sqlite, tmp_path):
    env = gymnasium.make("Blackjack-v1")
    hands = [(total, shown, 0) for total in range(12, 22) for shown in range(1, 11)]
    open_sqlite().write({"obs": hand, "action": int(hand[0] < 17)} for hand in hands * 2)
    text = f"env: {env.spec.id}\ninput: sqlite:///expert.db\nlr: 0.01\ntrain_batch_size_per_learner: 100\n"
    config = from_text(text + "map_batches_kwargs: {concurrency: 1}")
    act = greedy_policy(checkpoint_after(config, 30, tmp_path))
    assert [act(hand) for hand in hands] == [hand[0] < 17 for hand in hands]


def test_text_becomes_classes_numbers_and_truth_values(from_text):
    from ray.rllib.algorithms import MARWILConfig

    from rollstore_contrib.trainers.rllib import NestedBCModule, RollstoreOfflineData

    config = from_text("""
        algorithm: marwil
        input_: "1e3"
        offline_data_class: rollstore_contrib.trainers.rllib.RollstoreOfflineData
        rl_module_spec: {module_class: rollstore_contrib.trainers.rllib.NestedBCModule}
        model_config: {fcnet_hiddens: [8]}
        lr: [[0, 1e-3], [1e6, 1E-4]]
        observation_space: {Tuple: [{Box: {low: [0, -inf], high: 1}}, {MultiDiscrete: {nvec: [2, 3]}}]}
        env: Pendulum-v1
        train_batch_size_per_learner: "${UNSET_BATCH_SIZE:-64}"
        normalize_actions: "False"
    """)
    assert (type(config), config.input_, config.lr) == (MARWILConfig, "1e3", [[0, 0.001], [10**6, 0.0001]])
    assert (config.train_batch_size_per_learner, config.normalize_actions) == (64, False)
    assert config.offline_data_class is RollstoreOfflineData
    assert config.rl_module_spec.module_class is NestedBCModule
    assert config.model_config["fcnet_hiddens"] == [8]
    assert config.action_space == spaces.Box(-2, 2, (1,))
    box = spaces.Box(np.float32([0, -np.inf]), 1)
    assert config.observation_space == spaces.Tuple([box, spaces.MultiDiscrete([2, 3])])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_batch_size_per_lerner": 8}, "did you mean 'train_batch_size_per_learner'"),
        ({"lr": "0,001"}, "lr must be a number"),
        ({"materialize_data": "nope"}, "must be true or false"),
        ({"algorithm": "PPO"}, "must be one of BC"),
        ({"input_": None}, "must name the buffer"),
        ({"env": None}, "give env, or both"),
        ({"env": "Nowhere-v0"}, "env: .*Nowhere"),
        ({"prelearner_class": "no.such.Class"}, "prelearner_class: cannot import"),
        ({"rl_module_spec": {"klass": "x"}}, "rl_module_spec"),
        ({"action_space": "Discrete(2)"}, "action_space must be one of Box"),
        ({"action_space": {"Dict": {"a": {"Box": {"size": 2}}}}}, r"action_space\.a: .* makes no Box"),
    ],
)
def test_a_mistake_in_the_file_is_named(from_text, change, message):
    with pytest.raises(rollstore.ConfigError, match=message):
        from_text(yaml.safe_dump(yaml.safe_load(CARTPOLE) | change))
