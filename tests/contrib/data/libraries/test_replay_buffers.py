"""d3rlpy, Tianshou and TorchRL."""

import numpy as np
import pytest

from tests.contrib.data.samples import assert_equal, column, episode_lengths, episodes

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize("lengths", [(1, 3, 4), (4, 4)])
@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_dump_gives_what_d3rlpy_reads(imported, tmp_path, lengths, as_tuple):
    from d3rlpy import dataset

    rng = np.random.default_rng(0)
    written = []
    for number, steps in enumerate(lengths):
        obs = rng.random((steps, 2), np.float32)
        obs = [obs, rng.integers(0, 9, (steps, 3), np.uint8)] if as_tuple else obs
        written.append(
            dataset.Episode(
                obs, rng.integers(0, 3, (steps, 1)), rng.random((steps, 1), np.float32), number != 1
            )
        )
    with open(tmp_path / "dump.h5", "w+b") as file:
        dataset.create_infinite_replay_buffer(written).dump(file)
        loaded = dataset.ReplayBuffer.load(file, dataset.InfiniteBuffer())
    buffer, report = imported(tmp_path / "dump.h5")
    assert (report.layout, report.records) == ("d3rlpy", 8)
    for ours, theirs in zip(episodes(buffer), loaded.episodes, strict=True):
        observations = tuple(theirs.observations) if as_tuple else theirs.observations
        assert_equal(ours["obs"], observations)
        assert_equal(ours["next_obs"], observations, np.minimum(np.arange(len(theirs)) + 1, len(theirs) - 1))
        assert_equal(ours["action"], theirs.actions)
        assert_equal(ours["reward"], theirs.rewards[:, 0])
        assert (ours["terminated"][-1], ours["truncated"][-1]) == (theirs.terminated, not theirs.terminated)


def test_a_file_of_version_1_gives_what_d3rlpy_reads(imported, tmp_path):
    import h5py
    from d3rlpy.dataset import load_v1

    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.update(observations=np.arange(10.0).reshape(5, 2), actions=np.arange(5), rewards=np.ones(5))
        file.update(
            terminals=[0.0, 1, 0, 0, 0],
            episode_terminals=[0.0, 1, 0, 1, 1],
            discrete_action=True,
            version="1.0",
        )
    with open(tmp_path / "old.h5", "rb") as file:
        loaded = load_v1(file)
    for ours, theirs in zip(episodes(imported(tmp_path / "old.h5")[0]), loaded, strict=True):
        assert_equal(ours["obs"], theirs.observations)
        assert ours["terminated"][-1] == theirs.terminated


@pytest.mark.parametrize(("size", "rings"), [(20, 1), (5, 1), (8, 1), (40, 2), (10, 2)])
@pytest.mark.parametrize("options", [{}, {"ignore_obs_next": True}])
def test_a_ring_gives_what_tianshou_reads(imported, tmp_path, size, rings, options):
    from tianshou.data import Batch, ReplayBuffer, VectorReplayBuffer

    ring = ReplayBuffer(size, **options) if rings == 1 else VectorReplayBuffer(size, rings, **options)
    for step in range(8):
        for env in range(rings):
            place = np.float32([env, step])
            batch = Batch(
                obs={"place": place}, obs_next={"place": place + np.float32([0, 1])}, act=step, rew=step / 2
            )
            batch.update(
                terminated=step == 2,
                truncated=step == 5 + env,
                policy={"logp": -step / 4},
                info={"text": "x"},
            )
            ring.add(batch) if rings == 1 else ring.add(Batch([batch]), buffer_ids=[env])
    ring.save_hdf5(tmp_path / "ring.hdf5")
    loaded = type(ring).load_hdf5(tmp_path / "ring.hdf5")
    theirs, slots = ring.sample(0)
    assert len(loaded) == len(ring)
    buffer, report = imported(tmp_path / "ring.hdf5")
    assert (report.layout, report.records) == ("tianshou", len(loaded))
    assert_equal(column(buffer, "obs")["place"], loaded[slots].obs.place)
    assert_equal(column(buffer, "next_obs")["place"], loaded[slots].obs_next.place)
    for ours, name in (("action", "act"), ("reward", "rew"), ("terminated", "terminated")):
        assert_equal(column(buffer, ours), theirs[name])
    assert_equal(column(buffer, "policy")["logp"], theirs.policy.logp)
    assert episode_lengths(buffer) == np.diff([-1, *np.flatnonzero(loaded.next(slots) == slots)]).tolist()
    assert ("info.text holds pickled objects" in str(report.warnings)) == (size > 8 * rings)  # empty slots


def cartpole(count=None):
    from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv

    def one():
        return TransformedEnv(GymEnv("CartPole-v1"), StepCounter(12))

    env = one() if count is None else SerialEnv(count, one)
    env.set_seed(0)
    return env


def assert_as_torchrl_has_it(buffer, report, rollout, order=slice(None)):
    steps = rollout.reshape(-1)
    assert report.layout == "torchrl"
    for field, key in {"obs": "observation", "action": "action", "next_obs": ("next", "observation")}.items():
        assert_equal(column(buffer, field), steps[key].numpy(), order)
    for field in ("reward", "terminated"):
        assert_equal(column(buffer, field), steps["next", field].numpy()[:, 0], order)
    ends = rollout["next", "done"].numpy()[..., 0].copy()
    ends[..., -1] = True
    assert_equal(column(buffer, "terminated") | column(buffer, "truncated"), ends.reshape(-1), order)
    assert report.episodes == ends.sum()


@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.parametrize("form", ["tensordict", "dict", "hdf5", "memmap"])
def test_a_rollout_gives_what_torchrl_holds(imported, tmp_path, form, count):
    rollout = cartpole(count).rollout(40, break_when_any_done=False)
    source = {"tensordict": rollout, "dict": rollout.to_dict()}.get(form, tmp_path / f"rollout.{form}")
    if form in ("hdf5", "memmap"):
        rollout.to_h5(source).close() if form == "hdf5" else rollout.memmap(source)
    buffer, report = imported(source)
    assert_as_torchrl_has_it(buffer, report, rollout)
    assert report.warnings == []


@pytest.mark.parametrize(("size", "count"), [(100, None), (25, None), (50, 2), (200, 2)])
def test_a_dumped_replay_buffer_gives_its_steps_oldest_first(imported, tmp_path, size, count):
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    rollout = cartpole(count).rollout(40, break_when_any_done=False)
    replay = ReplayBuffer(storage=LazyTensorStorage(size, ndim=rollout.ndim))
    for part in rollout.split(10, -1):
        replay.extend(part)
    replay.dumps(tmp_path / "replay")
    kept = rollout[..., -len(replay) // (count or 1) :]
    by_time = np.arange(len(replay)).reshape(count or 1, -1).T.reshape(-1)
    assert_as_torchrl_has_it(*imported(tmp_path / "replay"), kept, by_time)


def test_the_batches_of_a_collector_are_joined_by_their_trajectories(imported):
    import torch
    from torchrl.collectors import Collector

    collector = Collector(cartpole(2), None, frames_per_batch=10, total_frames=60)
    batches = [batch.clone() for batch in collector]
    buffer, report = imported(batches)
    ids = torch.cat([batch["collector", "traj_ids"].reshape(-1) for batch in batches]).tolist()
    assert episode_lengths(buffer) == [ids.count(each) for each in dict.fromkeys(ids)]
    assert (report.records, report.warnings) == (60, [])
