"""Files that other software wrote, against figures that were computed without Rollstore."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.contrib.data.samples import episode_lengths, records

DATA = Path(__file__).resolve().parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"{DATA} is absent")


@pytest.mark.parametrize(
    ("name", "count", "episodes", "rewards", "obs_sum"),
    [
        ("rllib/cartpole_small.json", 102, 3, 102, None),
        ("rllib/cartpole_large.json", 4137, 21, 4137, -825.42756),
        ("rllib/pendulum_large.json", 6000, 30, -6291.8843, 759.98282),
        ("rllib/cartpole_rows_small.json", 102, 3, 102, None),
        ("rllib/cartpole-v1_large", 4137, 21, 4137, -825.42756),
        ("rllib/columnar_packed.parquet", 102, 6, 102, None),
        ("rllib/episodes_msgpack.parquet", 102, 6, 102, None),
        ("rllib/multi_agent.json", 32, 2, 32, None),
        ("csv/cartpole_numpy_repr.csv", 2427, 100, 2427, None),
    ],
)
def test_transitions_match_their_true_figures(imported, name, count, episodes, rewards, obs_sum):
    buffer, report = imported(DATA / name)
    batch = buffer.sample(episodes, strategy="fifo", unit="episodes", timeout=0)
    assert (len(buffer), report.records, len(batch), report.episodes) == (count, count, count, episodes)
    assert batch["reward"].sum() == pytest.approx(rewards, abs=1e-4)
    assert obs_sum is None or batch["obs"].sum(dtype=float) == pytest.approx(obs_sum, abs=1e-4)


@pytest.mark.parametrize("name", ["columnar_packed", "episodes_msgpack"])
def test_terminated_and_truncated_stay_apart(imported, name):
    buffer, _ = imported(DATA / f"rllib/{name}.parquet")
    (batch,) = buffer.scan(200)
    assert (batch["terminated"].sum(), batch["truncated"].sum()) == (4, 2)
    assert episode_lengths(buffer) == [18, 14, 12, 18, 20, 20]


def test_pendulum_ends_only_at_its_time_limit(imported):
    (batch,) = imported(DATA / "rllib/pendulum_large.json", done_means="truncated")[0].scan(6000)
    assert (batch["terminated"].sum(), batch["truncated"].sum(), batch["obs"].dtype) == (0, 30, np.float32)


def test_policies_are_told_apart(imported):
    (batch,) = imported(DATA / "rllib/multi_agent.json")[0].scan(100)
    assert batch["policy"] == ["p0"] * 18 + ["p1"] * 14


@pytest.mark.parametrize(
    "name", ["llm/gsm8k_model_solutions.jsonl", "trinity/trinity-0.2.1.jsonl", "trinity/trinity-0.6.0.jsonl"]
)
def test_other_records_are_kept_as_they_are(imported, name):
    lines = (DATA / name).read_bytes().splitlines()
    assert records(imported(DATA / name)[0]) == [json.loads(line) for line in lines]


def test_nested_structs_are_kept(imported):
    import pyarrow.parquet

    path = DATA / "llm/verl_gsm8k_test.parquet"
    assert records(imported(path)[0]) == pyarrow.parquet.read_table(path).to_pylist()


def described(value):
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": list(value.shape), "data": value.astype(float).tolist()}
    return {key: described(item) for key, item in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize("version", ["0.2.1", "0.6.0"])
def test_trinity_experiences_match_the_truth(imported, version):
    buffer, _ = imported(DATA / f"trinity/trinity-{version}.db", table="experiences")
    truth = json.loads((DATA / f"trinity/trinity-{version}.truth.json").read_text())
    for record, true in zip(records(buffer), truth, strict=True):
        assert {name: described(record.get(name)) for name in true} == true
    assert next(buffer.scan(12)).versions.tolist() == [true["info"]["model_version"] for true in truth]
