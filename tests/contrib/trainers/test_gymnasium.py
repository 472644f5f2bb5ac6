import copy
import functools
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollstore
from rollstore_contrib.trainers.gymnasium import RecordTransitions, RecordVectorTransitions
from tests.contrib.trainers.counting import Counting, logged_episodes, stored_episodes

KINDS = ["box", "dict", "tuple"]


def counting_vector(mode, kind="box", **options):
    makers = [functools.partial(Counting, length, kind) for length in (1, 3, 4)]
    return SyncVectorEnv(makers, autoreset_mode=mode, **options)


def run_vector(env, steps, mode):
    for step in range(steps):
        _, _, terminated, truncated, _ = env.step((np.arange(3) + step) % 5)
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})


def test_the_package_imports_no_trainer():
    code = "import sys, rollstore_contrib.trainers; print({'torch', 'ray', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_environment_is_recorded_as_it_happened(open_buffer, kind, autoreset):
    buffer, inner = open_buffer(), Counting(3, kind)
    env = RecordTransitions(gymnasium.wrappers.Autoreset(inner) if autoreset else inner, buffer)
    env.reset()
    for step in range(10):
        if any(env.step(step % 5)[2:4]) and not autoreset:
            env.reset()
    assert len(buffer) == (8 if autoreset else 10)
    assert stored_episodes(buffer) == logged_episodes(inner)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_every_autoreset_mode_is_recorded_as_it_happened(open_buffer, mode, kind):
    buffer, inner = open_buffer(), counting_vector(mode, kind, copy=False)
    if mode is AutoresetMode.SAME_STEP:  # its final_obs is not copied before the reset
        inner.envs = [_CopiedObservations(env) for env in inner.envs]
    env = RecordVectorTransitions(inner, buffer)
    env.reset()
    run_vector(env, 12, mode)
    assert len(buffer) == (6 + 9 + 10 if mode is AutoresetMode.NEXT_STEP else 36)
    assert stored_episodes(buffer) == logged_episodes(*inner.envs)


class _CopiedObservations(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return copy.deepcopy(observation)


def test_the_mode_is_not_taken_from_a_newer_environment(open_buffer):
    buffer, inner = open_buffer(), counting_vector(AutoresetMode.NEXT_STEP)
    counting_vector(AutoresetMode.SAME_STEP)
    env = RecordVectorTransitions(inner, buffer)
    env.reset()
    run_vector(env, 6, AutoresetMode.NEXT_STEP)
    assert stored_episodes(buffer) == logged_episodes(*inner.envs)


def test_resets_in_mid_episode_and_wrappers_on_one_handle_do_not_join_episodes(open_buffer):
    buffer, inner = open_buffer(), counting_vector(AutoresetMode.NEXT_STEP)
    vector = RecordVectorTransitions(inner, buffer)
    singles = [RecordTransitions(Counting(length), buffer) for length in (5, 6)]
    for options in (None, None, {"reset_mask": np.array([False, False, True])}):
        vector.reset(options=options)
        run_vector(vector, 2, AutoresetMode.NEXT_STEP)
        for env in singles:
            env.reset()
        for env in singles * 2:
            env.step(0)
    assert stored_episodes(buffer) == logged_episodes(*inner.envs, *singles)


@pytest.mark.parametrize("how", ["vector_entry_point", "async"])
def test_real_cartpole_episodes_are_continuous_and_complete(open_buffer, how):
    buffer = open_buffer()
    with buffer.writer() as writer:
        env = RecordVectorTransitions(gymnasium.make_vec("CartPole-v1", 2, how), writer)
        env.reset(seed=0)
        paid = sum(env.step(np.ones(2, int))[1].sum() for _ in range(40))
        env.close()
    episodes = stored_episodes(buffer)
    assert len(buffer) == paid
    assert len(episodes) > 4
    for steps in episodes:
        assert [step["next_obs"] for step in steps[:-1]] == [step["obs"] for step in steps[1:]]


@pytest.mark.parametrize("vector", [False, True])
def test_steps_carry_the_version_and_are_not_linked_across_a_refused_write(open_buffer, vector):
    buffer = open_buffer(capacity=2, on_full="error")
    if vector:
        env, action = RecordVectorTransitions(SyncVectorEnv([lambda: Counting(9)]), buffer, version=7), [0]
    else:
        env, action = RecordTransitions(Counting(9), buffer, version=7), 0
    env.reset()
    env.step(action)
    env.step(action)
    with pytest.raises(rollstore.FullError):
        env.step(action)
    buffer.reconfigure(capacity=3)
    env.version = 8
    env.step(action)
    (batch,) = buffer.scan(10)
    assert batch["obs"][:, 1].tolist() == [0, 1, 3]
    assert batch.versions.tolist() == [7, 7, 8]
    assert batch.episodes[0] == batch.episodes[1] != batch.episodes[2]


def test_a_url_in_place_of_a_buffer_is_refused_at_once():
    with pytest.raises(rollstore.ConfigError, match=r"rollstore\.open"):
        RecordTransitions(Counting(), "queue://")


class Loose(gymnasium.Env):
    """Gives `value` as every observation, whatever its space declares."""

    def __init__(self, space, value):
        self.observation_space = self.action_space = space
        self.value = value

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        return self.value, 1, True, False, {}


def typed(value):
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    return (value.dtype.name, value.tolist()) if isinstance(value, np.ndarray | np.generic) else value


PAIR = spaces.Box(0, 5, (2,))
CASTS = [
    (spaces.Box(0, 5, (1,)), [1], ("float32", [1])),
    (spaces.Box(0, 5, (1,)), 1.5, ("float32", [1.5])),
    (PAIR, (1, 2), ("float32", [1, 2])),
    (PAIR, np.array([0.5, np.inf]), ("float32", [0.5, np.inf])),
    (spaces.Box(0, 5, (2, 2), np.uint8), [[1, 2], [3, 4.0]], ("uint8", [[1, 2], [3, 4]])),
    (spaces.Discrete(3), True, ("int64", 1)),
    (spaces.MultiBinary(2), [True, False], ("int8", [1, 0])),
    (spaces.MultiDiscrete([3, 3]), [1, 2], ("int64", [1, 2])),
    (spaces.Dict(a=spaces.Dict(b=PAIR)), {"a": {"b": [1, 2]}}, {"a": {"b": ("float32", [1, 2])}}),
    (spaces.Tuple([PAIR, PAIR]), ([1, 2], [3, 4]), [("float32", [1, 2]), ("float32", [3, 4])]),
]
SINGLE_CASTS = [
    (PAIR, np.array([[1, 2]]), ("float32", [1, 2])),
    (spaces.Discrete(3), np.array([2.0]), ("int64", 2)),
    (spaces.Dict(a=PAIR), {"a": [1, 2], "note": "x"}, {"a": ("float32", [1, 2]), "note": "x"}),
    (spaces.Sequence(PAIR), [[1, 2]], [("float32", [1, 2])]),
    (spaces.Sequence(PAIR, stack=True), [[1, 2]], ("float32", [[1, 2]])),
    (spaces.OneOf([spaces.Discrete(2), PAIR]), (1, [1, 2]), [("int64", 1), ("float32", [1, 2])]),
    (spaces.Text(5), "left", "left"),
]


def recorded_values(env, action):
    env.reset()
    env.step(action)
    (record,) = env.buffer.take(1).records()
    return [typed(record[field]) for field in ("obs", "action", "next_obs")]


@pytest.mark.parametrize(("space", "value", "expected"), CASTS + SINGLE_CASTS)
def test_values_are_cast_to_their_spaces(space, value, expected, caplog):
    assert recorded_values(RecordTransitions(Loose(space, value), rollstore.open()), value) == [expected] * 3
    assert not caplog.text


@pytest.mark.parametrize(("space", "value", "expected"), CASTS[:1] + CASTS[2:])
def test_actions_and_final_observations_of_a_vector_are_cast_too(space, value, expected):
    def batched(space, value):
        if isinstance(space, spaces.Dict):
            return {key: batched(part, value[key]) for key, part in space.items()}
        return tuple(map(batched, space, value)) if isinstance(space, spaces.Tuple) else [value]

    inner = SyncVectorEnv([lambda: Loose(space, value)], autoreset_mode=AutoresetMode.SAME_STEP)
    inner.envs[0].value = space.sample()  # Gymnasium itself refuses some of the values at a reset
    inner.envs[0].step = lambda action: (value, 1, True, False, {})
    env = RecordVectorTransitions(inner, rollstore.open())
    assert recorded_values(env, batched(space, value))[1:] == [expected] * 2


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.array([0.5, 1])),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([-1, 300])),
        (PAIR, np.array([1e300, 0])),
        (PAIR, np.zeros(3)),
        (PAIR, ["1", "2"]),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2))),
        (spaces.Discrete(2), None),
        (spaces.Dict(a=PAIR), np.zeros(2)),
        (spaces.Tuple([PAIR]), [1, 2]),
    ],
)
def test_a_value_that_a_cast_would_change_is_kept_with_one_warning(space, value, caplog):
    env = RecordTransitions(Loose(space, value), rollstore.open())
    assert recorded_values(env, value) == [typed(value)] * 3
    assert caplog.text.count("obs does not fit") == 1


class Changed(gymnasium.vector.VectorWrapper):
    """Leaves its space as it was. `final` changes the final observations."""

    def __init__(self, env, change, final):
        super().__init__(env)
        self.change, self.final = change, final

    def reset(self, **arguments):
        obs, infos = self.env.reset(**arguments)
        return self.change(obs), infos

    def step(self, actions):
        obs, *results, infos = self.env.step(actions)
        return self.change(obs), *results, {"final_obs": list(map(self.final, infos["final_obs"]))}


def with_a_goal(obs):
    return obs | {"goal": obs["a"] * 2}


@pytest.mark.parametrize(
    ("change", "final"),
    [
        (with_a_goal, None),
        (lambda obs: obs["a"], None),
        (lambda obs: {"renamed": {"b": obs["a"]}}, None),
        (with_a_goal, dict),
        (dict, lambda obs: {"a": obs["a"] / 4}),
        (dict, lambda obs: {"a": obs["a"][:1]}),
    ],
)
def test_a_vector_whose_space_is_out_of_date_is_recorded_as_it_is(change, final):
    space, value = spaces.Dict(a=spaces.Box(0, 9, (2,), np.uint8)), {"a": np.uint8([1, 2])}
    inner = SyncVectorEnv([lambda: Loose(space, value)] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    for each in inner.envs:
        each.step = lambda action: (value, 1, True, False, {})
    env = RecordVectorTransitions(Changed(inner, change, final or change), rollstore.open())
    env.reset()
    env.step(env.action_space.sample())
    found = [[typed(step["obs"]), typed(step["next_obs"])] for step in env.buffer.take(3).records()]
    assert found == [[typed(change(value)), typed((final or change)(value))]] * 3
