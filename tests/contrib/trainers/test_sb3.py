import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollstore
from rollstore_contrib.trainers.gymnasium import RecordTransitions
from tests.contrib.trainers.counting import Counting, logged_episodes, stored_episodes

pytestmark = pytest.mark.torch

TORQUE = spaces.Box(-2, 6, (1,), np.float32)


@pytest.fixture
def sb3(torch):
    return pytest.importorskip("stable_baselines3")


@pytest.fixture
def replay_class(sb3):
    from rollstore_contrib.trainers.sb3 import RollstoreReplayBuffer

    return RollstoreReplayBuffer


@pytest.fixture
def collect(sb3):
    """A model that has taken 12 seeded random steps in each of two environments."""

    def collected(kind="box", action_space=None, normalize=False, **options):
        vectors = sb3.common.vec_env
        env = vectors.DummyVecEnv([functools.partial(_copying, n, kind, action_space) for n in (3, 4)])
        model = (sb3.SAC if action_space else sb3.DQN)(
            "MultiInputPolicy" if kind == "dict" else "MlpPolicy",
            vectors.VecNormalize(env, clip_reward=1e9) if normalize else env,
            **{"buffer_size": 100, "learning_starts": 1000, "seed": 0, "gamma": 0.5} | options,
            policy_kwargs={"net_arch": [4]},
        )
        return model.learn(24)

    return collected


def _copying(*arguments):
    env = Counting(*arguments)
    return gymnasium.wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)


def tensors(samples):
    for name, value in samples._asdict().items():
        for key, tensor in value.items() if isinstance(value, dict) else [("", value)]:
            if tensor is not None:
                yield name + key, tensor


def distinct_samples(model):
    """The layout of a sample, and every different row that it can hold."""
    samples = model.replay_buffer.sample(2000, model.get_vec_normalize_env())
    if samples.discounts is not None:  # the algorithms ignore the discount after a termination
        samples = samples._replace(discounts=samples.discounts * (1 - samples.dones))
    parts = dict(sorted(tensors(samples)))
    rows = np.hstack([tensor.reshape(2000, -1).double() for tensor in parts.values()])
    return {name: (tensor.dtype, tensor.shape) for name, tensor in parts.items()}, np.unique(rows, axis=0)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {}),
        ({"kind": "dict"}, {}),
        ({"kind": "discrete"}, {}),
        ({"action_space": TORQUE}, {}),
        ({"normalize": True}, {}),
        ({}, {"handle_timeout_termination": False}),
        ({}, {"n_steps": 3, "gamma": 0.5}),
    ],
)
def test_samples_are_those_of_the_built_in_buffer(sb3, collect, replay_class, options, arguments):
    built_in = sb3.common.buffers.NStepReplayBuffer if "n_steps" in arguments else None
    theirs = collect(**options, replay_buffer_class=built_in, replay_buffer_kwargs=dict(arguments))
    ours = collect(**options, replay_buffer_class=replay_class, replay_buffer_kwargs=arguments)
    (layout, rows), (expected_layout, expected_rows) = distinct_samples(ours), distinct_samples(theirs)
    assert layout == expected_layout
    np.testing.assert_allclose(rows, expected_rows, atol=1e-6)
    assert ours.replay_buffer.size() == theirs.replay_buffer.size() == 12
    ours.train(gradient_steps=1, batch_size=8)


@pytest.mark.parametrize("options", [{"kind": "dict"}, {"action_space": TORQUE}])
def test_records_are_what_the_environments_saw_across_a_reset(open_buffer, collect, replay_class, options):
    buffer = open_buffer()
    model = collect(**options, replay_buffer_class=replay_class, replay_buffer_kwargs={"buffer": buffer})
    for _ in range(2):
        model.learn(4)  # each resets the environments
    for steps, logged in zip(stored_episodes(buffer), logged_episodes(*model.env.envs), strict=True):
        for step, expected in zip(steps, logged, strict=True):
            assert step == expected | {"action": pytest.approx(expected["action"], abs=1e-6)}


def test_a_new_buffer_keeps_the_newest_buffer_size_steps(collect, replay_class):
    replay = collect(buffer_size=6, replay_buffer_class=replay_class).replay_buffer
    assert next(replay.buffer.scan(100)).ids.tolist() == list(range(18, 24))
    replay.reset()
    assert len(replay.buffer) == 0


def test_recorded_data_is_kept_whole_and_sampled_in_the_policys_range(open_buffer, replay_class, caplog):
    env = RecordTransitions(Counting(action_space=TORQUE), open_buffer())
    env.reset()
    for torque in (-2, 2, 6):
        env.step(np.array([torque], np.float32))
    replay = replay_class(2, env.observation_space, TORQUE, buffer=env.buffer)
    assert set(replay.sample(200).actions.flatten().tolist()) == {-1, 0, 1}
    assert "not the trainer's 2" in caplog.text


@pytest.mark.parametrize("target", ["queue://", "sqlite:///replay.db"])
def test_a_saved_model_and_buffer_go_on_training(sb3, collect, replay_class, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = collect(replay_buffer_class=replay_class, replay_buffer_kwargs={"buffer": target})
    expected = stored_episodes(model.replay_buffer.buffer)
    model.save("model")
    model.save_replay_buffer("replay")
    loaded = sb3.DQN.load("model", model.env, learning_starts=0)
    loaded.load_replay_buffer("replay")
    assert stored_episodes(loaded.replay_buffer.buffer) == expected
    assert len(loaded.learn(8).replay_buffer.buffer) == 32


def test_a_buffer_that_would_block_the_trainer_is_refused(replay_class):
    with pytest.raises(rollstore.ConfigError, match="on_full='evict'"):
        replay_class(10, TORQUE, TORQUE, buffer={"capacity": 10})


@pytest.mark.parametrize(
    ("change", "message"),
    [({"obs": np.zeros((3, 2))}, r"'obs' has shape \(3, 2\)"), ({"action": 0.5}, "'action' holds values")],
)
def test_records_that_do_not_fit_the_spaces_are_refused(replay_class, change, message):
    replay = replay_class(10, spaces.Box(0, 1, (2, 3)), spaces.Discrete(2))
    replay.buffer.write(
        {"obs": np.zeros((2, 3)), "next_obs": np.zeros((2, 3)), "action": 1, "reward": 0} | change
    )
    with pytest.raises(rollstore.RecordError, match=message):
        replay.sample(1)
