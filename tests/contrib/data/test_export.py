import json
import os

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollstore
from rollstore.units import Groups
from rollstore_contrib.data import DataError, export_data
from tests.contrib.data.samples import OBS, ROWS, assert_the_sample, records
from tests.support.helpers import assert_same

NAMES = ["out.jsonl", "out.jsonl.gz", "out.parquet", "buffer"]
VARIED = [
    {
        "obs": {"image": np.arange(6, dtype=np.uint8).reshape(2, 3), "speed": np.float32(0.1)},
        "action": np.array([np.nan, -np.inf], ml_dtypes.bfloat16),
        "tokens": np.array([1, 2], np.int32),
        "state": "é\n\0",
        "done": None,
        "raw": b"\xff\0",
        "infos": {},
        "odd": [1, "two", None, float("inf"), {3: b"x", "4": None}, 2**70, 1j],
    },
    {
        "obs": {"speed": np.float64(2), "note": None},
        "tokens": np.array([], np.int64),
        "raw": "text",
        "arrays": [np.array(1.5), np.zeros((0, 3), np.float16), np.array(["a", "bc"]), np.array([1 + 2j])],
        "when": np.array(["2024-01-01"], "M8[s]"),
        "messages": [{"role": "user"}, {"role": "tool", "name": None, "data": b"1"}],
    },
    {"tokens": np.array([2**40], ">i8"), "actions": [1, 2], "mask": np.array([[True], [False]])},
]


@pytest.fixture
def round_trip(imported, tmp_path):
    def run(buffer, name, **options):
        if name == "buffer":
            return imported(buffer)[0]
        assert export_data(buffer, tmp_path / name, **options) == len(buffer)
        return imported(tmp_path / name)[0]

    return run


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("written", [VARIED, *([record] for record in VARIED), []], ids=range(5))
def test_values_come_back_exactly(opened, round_trip, name, written):
    buffer = opened(rollstore.open())
    buffer.write(written)
    for actual, expected in zip(records(round_trip(buffer, name)), written, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("name", NAMES)
def test_metadata_comes_back(opened, round_trip, name):
    buffer = opened(rollstore.open())
    buffer.write(
        [ROWS[0], ROWS[3], ROWS[1], ROWS[4], ROWS[2]], episode=list("ababa"), priority=[1, 2, 3, 4, 0.5]
    )
    for version in (3, 4):  # two groups with one key
        buffer.write([{"n": 0}, {"n": 1}], group="prompt", version=version)
    buffer.write({"n": 2}, group=7, group_size=2)
    copy = round_trip(buffer, name)
    (batch,) = copy.scan(99)
    assert batch.episodes.tolist() == [0, 1, 0, 1, 0, *[-1] * 5]
    assert batch.priorities.tolist() == [1, 2, 3, 4, 0.5, *[4] * 5]
    assert batch.versions.tolist() == [*[-1] * 5, 3, 3, 4, 4, -1]
    assert batch.groups.tolist() == [*[None] * 5, *["prompt"] * 4, 7]
    assert copy.stats()["incomplete_groups"] == 1
    assert np.diff(copy.sample(2, strategy="lifo", unit=Groups(), timeout=0).offsets).tolist() == [2, 2]


def test_parquet_finds_one_type_for_a_field_that_changes_late(opened, round_trip, tmp_path):
    buffer = opened(rollstore.open())
    written = [{"x": 1, "y": None, "z": "a"}] * 4096 + [{"x": 0.5, "y": [1], "z": b"b", "late": True}]
    buffer.write(written)
    assert records(round_trip(buffer, "out.parquet")) == written
    assert pq.read_schema(tmp_path / "out.parquet").field("x").type == pa.float64()


def test_other_tools_read_the_files(imported, tmp_path):
    buffer, _ = imported(ROWS)
    for name in ("out.parquet", "out.jsonl"):
        export_data(buffer, tmp_path / name)
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.drop_columns(["_episode", "_priority"]).to_pylist() == ROWS
    assert [json.loads(line)["obs"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == OBS


@pytest.mark.parametrize("with_episodes", [True, False])
def test_rllib_episodes_come_back(opened, round_trip, with_episodes):
    buffer = opened(rollstore.open())
    order = [0, 3, 1, 2, 4] if with_episodes else range(5)
    for n in order:
        unfinished = ROWS[n] | {"truncated": False, "action_logp": np.float32(-n)}
        buffer.write(unfinished, episode=n // 3 if with_episodes else None)
    copy = round_trip(buffer, "episodes", format="rllib")
    assert_the_sample(copy)
    assert [step["action_logp"] for step in records(copy)] == [0, -1, -2, -3, -4]


def test_a_failed_export_leaves_the_old_file_and_no_other(opened, saved, tmp_path):
    buffer, path = opened(rollstore.open()), saved("out/episodes.parquet", "old")
    buffer.write([*ROWS, {"prompt": "no step"}])
    with pytest.raises(rollstore.ConfigError, match="--overwrite"):
        export_data(buffer, path)
    with pytest.raises(DataError, match="record 5 has no 'obs'"):
        export_data(buffer, path, format="rllib", overwrite=True)
    assert (os.listdir(path.parent), path.read_text()) == ([path.name], "old")
    export_data(buffer, path, overwrite=True)
    assert pq.read_table(path).num_rows == len(buffer) == 6


def test_the_final_name_appears_only_when_the_file_is_whole(imported, tmp_path):
    seen = []
    export_data(imported(ROWS)[0], tmp_path / "o.jsonl", progress=lambda _: seen.extend(tmp_path.glob("o.*")))
    assert (seen, os.listdir(tmp_path)) == ([], ["o.jsonl"])


@pytest.mark.parametrize("hidden", [False, True])
def test_an_export_never_replaces_a_buffer_or_makes_one(tmp_path, hidden):
    with (
        rollstore.open(tmp_path / "b.jsonl", options={"hidden_folder": hidden}) as buffer,
        pytest.raises(rollstore.ConfigError, match="is a buffer"),
    ):
        export_data(buffer, tmp_path / "b.jsonl", overwrite=True)
    with pytest.raises(rollstore.ConfigError):
        export_data(tmp_path / "missing.db", tmp_path / "out.jsonl")
    assert not (tmp_path / "missing.db").exists() and not (tmp_path / "out.jsonl").exists()


def test_files_go_to_and_come_from_s3(imported, s3, monkeypatch):
    import fsspec.config

    monkeypatch.setitem(fsspec.config.conf, "s3", s3.storage_options)
    export_data(imported(ROWS)[0], f"s3://{s3.bucket}/exported/steps.parquet")
    assert_the_sample(imported(f"s3://{s3.bucket}/exported")[0])


def steps(*positions, ends=False):
    return [
        {"obs": np.float32([p]), "next_obs": np.float32([p + 1]), "terminated": ends and p == positions[-1]}
        for p in positions
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_steps_are_not_joined_across_deleted_ones(imported, tmp_path, name):
    source = rollstore.open()
    source.delete(source.write(steps(*range(8), ends=True), episode=0)[2:4])
    export_data(source, tmp_path / name)
    episodes = imported(tmp_path / name)[0].sample(2, strategy="fifo", unit="episodes", timeout=0)
    assert (episodes["obs"].ravel().tolist(), episodes.offsets.tolist()) == ([0, 1, 4, 5, 6, 7], [0, 2, 6])


def test_episodes_of_different_exports_stay_apart(imported, tmp_path):
    for number, written in enumerate([[{"n": 0}, {"n": 1}], [{"n": 2, "terminated": True}]]):
        source = rollstore.open()
        source.write(written, episode=0)
        export_data(source, tmp_path / "runs" / f"{number}.parquet")
    buffer, report = imported(tmp_path / "runs")
    assert (buffer.take(3).episodes.tolist(), report.episodes) == ([0, 0, 2], 2)


def test_an_export_still_imports_after_it_was_opened_as_a_buffer(imported, tmp_path):
    source = rollstore.open()
    source.write(steps(0, 1, ends=True), episode=0, version=3)
    export_data(source, tmp_path / "out.jsonl")
    rollstore.open(tmp_path / "out.jsonl").close()
    batch = imported(tmp_path / "out.jsonl")[0].take(1, unit="episodes", timeout=0)
    assert_same(batch.records(), steps(0, 1, ends=True))
    assert batch.versions.tolist() == [3, 3]


@pytest.mark.parametrize("fields", [{"rewards": 1.0, "terminated": True}, {"reward": 1.0, "done": True}])
def test_rllib_export_refuses_to_drop_rewards_or_ends_under_other_names(tmp_path, fields):
    source = rollstore.open()
    source.write({"obs": 0.0, "action": 0, "next_obs": 1.0} | fields)
    with pytest.raises(DataError, match="under those names"):
        export_data(source, tmp_path / "episodes", format="rllib")
