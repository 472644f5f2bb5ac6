import numpy as np
import pytest

import rollstore
from rollstore_contrib.hindsight import Hindsight


def reward_of(achieved, desired, infos):
    return (achieved == desired).all(axis=1) - 1.0


def write_episodes(buffer, length=6, envs=2, ended=True):
    """Step `t` of environment `e` achieves the goal [e, t + 1], and never the desired one."""
    for t in range(length):
        steps = []
        for env in range(envs):
            obs, after = (
                {"achieved_goal": np.float32([env, k]), "desired_goal": np.float32([9, 9])}
                for k in (t, t + 1)
            )
            flags = {"terminated": False, "truncated": ended and t == length - 1}
            steps.append({"obs": obs, "next_obs": after, "reward": np.float32(-1), "info": {"t": t}, **flags})
        buffer.write(steps, episode=range(envs))


def pairs(batch):
    """The time of each relabelled step, and that of the step which achieved its goal."""
    times, goals = (
        batch["obs.achieved_goal"][batch["relabelled"]],
        batch["obs.desired_goal"][batch["relabelled"]],
    )
    assert (times[:, 0] == goals[:, 0]).all()  # of the same environment
    return set(zip(times[:, 1].tolist(), (goals[:, 1] - 1).tolist(), strict=True))


@pytest.mark.parametrize(
    ("goals", "allowed"),
    [("future", lambda t, k: k >= t), ("final", lambda t, k: k == 5), ("episode", lambda t, k: True)],
)
@pytest.mark.parametrize("url", ["queue://", "buffer.db"])
def test_goals_come_from_the_episode_although_its_start_was_evicted(
    url, goals, allowed, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with rollstore.open(url, capacity=8, on_full="evict", seed=0) as buffer:
        write_episodes(buffer)
        batch = buffer.sample(2000, unit=Hindsight(reward_of, goals))
        stored = next(buffer.scan(8))
    assert pairs(batch) == {(t, k) for t in range(2, 6) for k in range(2, 6) if allowed(t, k)}
    assert 0.76 < batch["relabelled"].mean() < 0.84
    assert (batch["obs.desired_goal"][~batch["relabelled"]] == 9).all()
    assert (batch["obs.desired_goal"] == batch["next_obs.desired_goal"]).all()
    reached = (batch["next_obs.achieved_goal"] == batch["obs.desired_goal"]).all(axis=1)
    assert batch["reward"].dtype == np.float32 and (batch["reward"] == reached - 1.0).all() and reached.any()
    assert (stored["obs.desired_goal"] == 9).all() and (stored["reward"] == -1).all()


def test_only_finished_episodes_are_drawn():
    buffer = rollstore.open()
    write_episodes(buffer, ended=False)
    with pytest.raises(rollstore.WaitTimeoutError, match="episodes that have ended"):
        buffer.sample(1, unit=Hindsight(reward_of), timeout=0)
    write_episodes(buffer, length=1, envs=1)
    assert set(buffer.sample(500, unit=Hindsight(reward_of), seed=0).ids) == {*range(0, 12, 2), 12}


def test_functions_get_the_infos_and_may_end_the_step():
    buffer = rollstore.open(seed=0)
    write_episodes(buffer)
    unit = Hindsight(
        lambda achieved, desired, infos: [info["t"] for info in infos],
        ratio=1,
        compute_terminated=lambda achieved, desired, infos: (achieved == desired).all(axis=1),
    )
    batch = buffer.sample(100, unit=unit, strategy="prioritized")
    assert (batch["reward"] == batch["info.t"]).all()
    assert (batch["terminated"] == (batch["obs.desired_goal"][:, 1] == batch["info.t"] + 1)).all()
    assert (batch.ids // 2 == batch["info.t"]).all() and np.allclose(batch.probabilities, 1 / 12)


def test_a_seed_decides_the_goals_of_a_unit_from_config():
    unit = {
        "class": "hindsight",
        "args": {"compute_reward": f"{__name__}:reward_of"},
    }
    buffer = rollstore.open()
    write_episodes(buffer)
    first, again, other = (buffer.sample(50, unit=unit, seed=seed)["obs.desired_goal"] for seed in (3, 3, 4))
    assert (first == again).all() and (first != other).any()


def test_mistakes_are_named():
    buffer = rollstore.open(seed=0)
    write_episodes(buffer)
    with pytest.raises(rollstore.ConfigError, match="a value for each"):
        buffer.sample(20, unit=Hindsight(lambda achieved, desired, infos: 0.0))
    with pytest.raises(KeyError, match=r"next_obs\.reached"):
        buffer.sample(20, unit=Hindsight(reward_of, achieved="reached"))
    loose = rollstore.open()
    loose.write(next(buffer.scan(4)).records())
    with pytest.raises(rollstore.RecordError, match="episode="):
        loose.sample(1, unit=Hindsight(reward_of))
    for wrong in ({"goals": "past"}, {"compute_terminated": "no_such_module:ends"}, {"ratio": 4}):
        with pytest.raises(rollstore.ConfigError):
            Hindsight(reward_of, **wrong)
