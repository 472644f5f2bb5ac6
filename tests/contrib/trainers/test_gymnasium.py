import copy
import functools
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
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
