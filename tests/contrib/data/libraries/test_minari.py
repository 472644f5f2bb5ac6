import shutil

import numpy as np
import pytest

import rollstore
from rollstore_contrib.data import export_data
from tests.contrib.data.samples import assert_equal, episodes, stacked

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::UserWarning")]
LENGTHS = (1, 4, 3)


@pytest.fixture
def minari(monkeypatch, tmp_path):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return minari


def spaces_of(kind):
    from gymnasium import spaces

    image = spaces.Box(0, 255, (32, 40, 3), np.uint8)
    mixed = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
    return {
        "plain": (spaces.Box(-1, 1, (2, 3)), spaces.Discrete(4)),
        "image": (image, spaces.Box(-1, 1, (1,))),
        "grey": (spaces.Box(0, 255, (32, 32), np.uint8), spaces.MultiBinary([2, 2])),
        "dict": (spaces.Dict(camera=image, goal=spaces.Text(5)), spaces.MultiDiscrete([2, 3])),
        "tuple": (mixed, spaces.Dict(both=mixed)),
    }[kind]


def samples(space, count):
    def listed(value):
        if isinstance(value, dict):
            return {key: listed(part) for key, part in value.items()}
        return [listed(part) for part in value] if isinstance(value, tuple) else value

    def texts_as_lists(value):
        if isinstance(value, dict):
            return {key: texts_as_lists(part) for key, part in value.items()}
        return value.tolist() if getattr(value, "dtype", np.dtype(int)).kind == "U" else value

    return texts_as_lists(stacked([listed(space.sample()) for _ in range(count)]))


def created(minari, name, kind, **options):
    observations, actions = spaces_of(kind)
    observations.seed(0), actions.seed(0)
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=samples(observations, steps + 1),
            actions=samples(actions, steps),
            rewards=list(np.arange(steps) + 0.5),
            terminations=[False] * (steps - 1) + [steps != 4],
            truncations=[False] * (steps - 1) + [steps == 4],
            infos={"grid": np.arange(4.0 * (steps + 1)).reshape(-1, 2, 2)},
        )
        for steps in LENGTHS
    ]
    return minari.create_dataset_from_buffers(
        name, buffers, observation_space=observations, action_space=actions, **options
    )


def assert_as_minari_reads(buffer, dataset):
    for ours, theirs in zip(episodes(buffer), dataset.iterate_episodes(), strict=True):
        assert_equal(ours["obs"], theirs.observations, slice(-1))
        assert_equal(ours["next_obs"], theirs.observations, slice(1, None))
        assert_equal(ours["action"], theirs.actions)
        assert_equal(ours["reward"], theirs.rewards)
        assert_equal(ours["terminated"], theirs.terminations)
        assert_equal(ours["truncated"], theirs.truncations)
        assert_equal(ours["infos"], theirs.infos, slice(-len(theirs), None))


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("kind", ["plain", "image", "grey", "dict", "tuple"])
def test_a_data_set_gives_what_minari_reads(minari, imported, tmp_path, kind, storage):
    dataset = created(minari, "toy-v0", kind, data_format=storage)
    buffer, report = imported(tmp_path / "toy-v0")
    assert (report.layout, report.records, report.episodes, report.warnings) == ("minari", 8, 3, [])
    assert_as_minari_reads(buffer, dataset)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_images_may_be_raw_and_the_data_set_zipped_among_others(minari, imported, tmp_path, storage):
    dataset = created(minari, "group/a-v0", "image", data_format=storage, jpeg_encoding=False)
    assert_as_minari_reads(
        imported(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "group"))[0], dataset
    )
    created(minari, "group/b-v0", "image", data_format=storage)
    assert imported(tmp_path / "group")[1].episodes == 6


@pytest.mark.parametrize("kind", ["plain", "image", "dict", "tuple"])
def test_minari_loads_an_export_and_finds_equal_values(minari, imported, tmp_path, kind):
    created(minari, "toy-v0", kind)
    buffer, _ = imported(tmp_path / "toy-v0")
    assert export_data(buffer, tmp_path / "mine" / "copy-v1", format="minari") == 8
    copy = minari.load_dataset("mine/copy-v1")
    assert (copy.total_steps, copy.total_episodes, copy.spec.version) == (8, 3, 1)
    assert_as_minari_reads(buffer, copy)
    assert_as_minari_reads(imported(tmp_path / "mine" / "copy-v1")[0], copy)


def test_the_exported_spaces_hold_the_values(minari, tmp_path):
    buffer = rollstore.open()
    for action in (1, 5, -1):
        buffer.write({"obs": np.ones(2), "action": action, "next_obs": np.ones(2), "terminated": True})
    export_data(buffer, tmp_path / "steps-v0", format="minari")
    dataset = minari.load_dataset("steps-v0")
    assert [action in dataset.action_space for action in (-2, -1, 5, 6)] == [False, True, True, False]
    assert dataset[0].observations[0] in dataset.observation_space
    assert "steps-v0" in minari.list_local_datasets()
