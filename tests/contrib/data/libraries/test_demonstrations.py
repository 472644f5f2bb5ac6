"""robomimic, D4RL and imitation."""

import json
import types

import h5py
import numpy as np
import pytest

import rollstore
from rollstore_contrib.data import export_data
from tests.contrib.data.samples import assert_equal, column, episode_lengths, episodes, stacked

pytestmark = pytest.mark.libraries


def read_by_robomimic(path, keys):
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset

    obs_utils.initialize_obs_modality_mapping_from_dict({"low_dim": keys})
    dataset = SequenceDataset(str(path), keys, ("actions", "rewards", "dones"))

    def step(item):
        return {name: step(value) if isinstance(value, dict) else value[0] for name, value in item.items()}

    return stacked([step(dataset[index]) for index in range(len(dataset))]), dataset.n_demos


def test_demonstrations_give_what_robomimic_reads_and_it_loads_their_export(imported, tmp_path):
    """Its own writer needs a simulator, so this file is written as that script does it."""
    rng, keys = np.random.default_rng(0), ["eef_pos", "camera"]
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file["mask/train"] = np.array(["demo_0"], "S")
        for number in range(11):
            demo, steps = file.create_group(f"data/demo_{number}"), 1 + number % 4
            for name, values in zip(
                keys,
                [rng.random((steps + 1, 3)), rng.integers(0, 256, (steps + 1, 4, 4, 3), np.uint8)],
                strict=True,
            ):
                demo[f"obs/{name}"], demo[f"next_obs/{name}"] = values[:-1], values[1:]
            demo.update(actions=rng.random((steps, 2), np.float32), states=rng.random((steps, 5)))
            demo["rewards"] = demo["dones"] = (np.arange(steps) >= 1).astype(int)
            demo.attrs["num_samples"] = steps
    buffer, report = imported(tmp_path / "demos.hdf5")
    assert (report.layout, report.warnings) == ("robomimic", [])
    export_data(buffer, tmp_path / "copy.hdf5", format="robomimic", settings={"env_name": "Lift"})
    for name in ("demos.hdf5", "copy.hdf5"):
        theirs, demos = read_by_robomimic(tmp_path / name, keys)
        assert (demos, report.episodes, report.terminated) == (11, 11, 8)
        for field, key in {
            "obs": "obs",
            "next_obs": "next_obs",
            "action": "actions",
            "reward": "rewards",
            "dones": "dones",
        }.items():
            assert_equal(column(buffer, field), theirs[key])
    with h5py.File(tmp_path / "copy.hdf5") as file:
        assert json.loads(file["data"].attrs["env_args"])["env_name"] == "Lift"


def test_robomimic_loads_plain_steps(tmp_path):
    buffer = rollstore.open()
    buffer.write(
        [
            {"obs": np.ones(2) * n, "action": n, "reward": 1.0, "next_obs": np.ones(2), "terminated": n == 1}
            for n in range(3)
        ]
    )
    export_data(buffer, tmp_path / "steps.hdf5", format="robomimic")
    theirs, demos = read_by_robomimic(tmp_path / "steps.hdf5", ["flat"])
    assert_equal(theirs["obs"]["flat"], column(buffer, "obs"))
    assert (demos, theirs["actions"].tolist(), theirs["dones"].tolist()) == (2, [[0], [1], [2]], [0, 1, 0])


def test_a_file_gives_the_transitions_that_d4rl_makes_of_it(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    import d4rl
    from d4rl.offline_env import OfflineEnv
    from d4rl.utils.dataset_utils import DatasetWriter

    writer, rng = DatasetWriter(mujoco=False), np.random.default_rng(0)
    for step in range(9):
        writer.append_data(rng.random(3), rng.random(2), step / 2, step in (0, 8))
    writer.write_dataset(tmp_path / "d4rl.hdf5")
    with h5py.File(tmp_path / "d4rl.hdf5", "a") as file:
        file["timeouts"], file["metadata/policy/weight"] = np.arange(9) == 4, np.ones((256, 256))
    env = types.SimpleNamespace(observation_space=np.empty(3), action_space=np.empty(2))
    theirs = d4rl.qlearning_dataset(env, OfflineEnv.get_dataset(env, tmp_path / "d4rl.hdf5"))
    buffer, report = imported(tmp_path / "d4rl.hdf5")
    assert (report.layout, episode_lengths(buffer)) == ("d4rl", [1, 4, 4])
    kept = [0, 1, 2, 3, 5, 6, 7]  # D4RL drops the steps whose next observation it lacks
    for field, name in {
        "obs": "observations",
        "action": "actions",
        "reward": "rewards",
        "terminated": "terminals",
    }.items():
        assert_equal(column(buffer, field)[kept], theirs[name])
    assert_equal(column(buffer, "next_obs")[kept[1:]], theirs["next_observations"][1:])


@pytest.mark.filterwarnings("ignore:Loading old npz")
@pytest.mark.parametrize("rewarded", [False, True])
@pytest.mark.parametrize("form", ["folder", "npz"])
def test_trajectories_give_what_imitation_reads(imported, tmp_path, form, rewarded):
    from imitation.data import serialize
    from imitation.data.types import Trajectory, TrajectoryWithRew

    rng, written = np.random.default_rng(0), []
    for steps in (1, 4, 3):
        infos = np.array([{"left": steps - n} for n in range(steps)])
        parts = rng.random((steps + 1, 2), np.float32), rng.integers(0, 3, steps), infos, steps != 4
        written.append(TrajectoryWithRew(*parts, rng.random(steps)) if rewarded else Trajectory(*parts))
    path = tmp_path / f"expert.{form}"
    if form == "folder":
        serialize.save(path, written)
    else:  # as its versions before 0.4 saved them
        names = ["obs", "acts", "infos", *["rews"] * rewarded]
        arrays = {name: np.concatenate([getattr(each, name) for each in written]) for name in names}
        np.savez_compressed(path, **arrays, terminal=[each.terminal for each in written], indices=[1, 5])
    buffer, report = imported(path)
    assert (report.layout, report.records, report.warnings) == ("imitation", 8, [])
    for ours, theirs in zip(episodes(buffer), serialize.load(path), strict=True):
        observations = np.float32(theirs.obs)  # as they were saved; it reads them through Python's floats
        assert_equal(ours["obs"], observations, slice(-1))
        assert_equal(ours["next_obs"], observations, slice(1, None))
        assert_equal(ours["action"], theirs.acts)
        assert ours["terminated"][-1] == theirs.terminal != ours["truncated"][-1]
        assert ("reward" in ours) == rewarded and (
            not rewarded or ours["reward"].tolist() == list(theirs.rews)
        )
        assert form == "npz" or ours["infos"]["left"].tolist() == [info["left"] for info in theirs.infos]
