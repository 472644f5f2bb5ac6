import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rollstore
from rollstore_contrib.data import export_data
from tests.contrib.data.libraries import with_lerobot
from tests.contrib.data.samples import assert_equal, column, episode_lengths, records, stacked

pytestmark = pytest.mark.libraries


def recorded(version, folder):
    root = folder / "toy"
    if version == 3:
        with_lerobot.record(root, 3)
        return root, stacked(with_lerobot.frames(root))
    older = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "lerobot-2"))}
    subprocess.run([sys.executable, with_lerobot.__file__, root, folder / "frames"], env=older, check=True)
    return root, stacked(pickle.loads((folder / "frames").read_bytes()))


@pytest.mark.parametrize("version", [2, 3])
def test_a_data_set_gives_what_lerobot_reads_with_and_without_its_videos(imported, tmp_path, version):
    root, theirs = recorded(version, tmp_path)
    assert json.loads((root / "meta/info.json").read_text())["codebase_version"].startswith(f"v{version}.")
    buffer, report = imported(root)
    assert (report.layout, report.terminated, report.truncated) == ("lerobot", 3, 1)
    assert episode_lengths(buffer) == list(with_lerobot.LENGTHS)
    images = {name: theirs[f"observation.images.{name}"] for name in ("top", "wrist")}
    obs = {"state": theirs["observation.state"], "images": images}
    assert_equal(column(buffer, "obs"), obs)
    within = np.diff(theirs["episode_index"], append=-1) == 0
    assert_equal(column(buffer, "next_obs"), obs, np.arange(len(within)) + within)
    for ours, name in [
        ("reward", "next.reward"),
        *((n, n) for n in ("action", "task", "timestamp", "index")),
    ]:
        assert_equal(column(buffer, ours), theirs[name])

    shutil.rmtree(root / "videos")
    buffer, report = imported(root)
    del images["top"]
    assert_equal(column(buffer, "obs"), obs)
    assert "observation.images.top was left out" in report.warnings[0]


def test_lerobot_loads_an_export_and_finds_equal_values(imported, tmp_path):
    with_lerobot.record(tmp_path / "toy", 3)
    buffer, _ = imported(tmp_path / "toy")
    export_data(buffer, tmp_path / "copy", format="lerobot")
    theirs, ours = stacked(with_lerobot.frames(tmp_path / "copy")), stacked(records(buffer))
    assert_equal(theirs["observation.state"], ours["obs"]["state"])
    for name, images in ours["obs"]["images"].items():
        assert_equal(theirs[f"observation.images.{name}"], images)
    same = ("action", "task", "timestamp", "episode_index", "frame_index")
    for name, field in [("next.reward", "reward"), ("next.done", "terminated"), *((n, n) for n in same)]:
        assert_equal(theirs[name], ours[field])
    copy = with_lerobot.load(tmp_path / "copy").meta
    assert (copy.fps, copy.total_episodes) == (10, 4)
    channels = ours["obs"]["images"]["wrist"].reshape(-1, 3, 1, 1) / 255
    for name, values in {"action": ours["action"], "observation.images.wrist": channels}.items():
        for figure in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(copy.stats[name][figure], getattr(np, figure)(values, 0), atol=1e-6)
    np.testing.assert_equal(records(imported(tmp_path / "copy")[0]), records(buffer))


def test_plain_steps_are_exported_with_the_settings(tmp_path):
    buffer = rollstore.open()
    steps = [
        {"obs": np.full((2, 2), n, np.float32), "action": n, "reward": 0.5, "terminated": n == 2, "note": "x"}
        | {"next_obs": np.full((2, 2), n + 1, np.float32)}
        for n in range(3)
    ]
    buffer.write(steps)
    export_data(buffer, tmp_path / "out", format="lerobot", settings={"fps": "5", "task": "balance"})
    theirs = stacked(with_lerobot.frames(tmp_path / "out"))
    assert_equal(theirs["observation.state"], column(buffer, "obs"))
    assert (theirs["action"].tolist(), set(theirs["task"]), set(theirs["note"])) == (
        [0, 1, 2],
        {"balance"},
        {"x"},
    )
    assert theirs["timestamp"] == pytest.approx([0, 0.2, 0.4])
