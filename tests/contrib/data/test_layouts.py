"""Each layout, from small files made by its specification. `libraries/` has those of the real packages."""

import ast
import io
import json
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

import rollstore
import rollstore_contrib.data
from rollstore_contrib.data import DataError, export_data
from tests.contrib.data import samples
from tests.contrib.data.samples import (
    PARTS,
    ROWS,
    assert_the_sample,
    column,
    episode_lengths,
    hdf5,
    jsonl,
    records,
)

OBS, NEXT_OBS = np.array(samples.OBS), np.array(samples.NEXT_OBS)
ACTIONS, REWARDS = np.array(samples.ACTIONS), np.array(samples.REWARDS)
TERMINATED, TRUNCATED = np.array(samples.TERMINATED), np.array(samples.TRUNCATED)


def rlds_rows(part, last_action=0, last_reward=0.0):
    rows = [
        {"observation": row["obs"], "action": row["action"], "reward": row["reward"], "is_first": n == 0}
        | {"is_last": False, "is_terminal": False}
        for n, row in enumerate(ROWS[part])
    ]
    last = {"observation": ROWS[part][-1]["next_obs"], "action": last_action, "reward": last_reward}
    return [*rows, last | {"is_first": False, "is_last": True, "is_terminal": ROWS[part][-1]["terminated"]}]


def transposed(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def tianshou(order, size=5):
    slots = {"obs": OBS, "act": ACTIONS, "rew": REWARDS, "obs_next": NEXT_OBS, "terminated": TERMINATED}
    slots |= {"truncated": TRUNCATED, "done": TERMINATED | TRUNCATED}
    members = {f"_meta/{name}": values[order] for name, values in slots.items()}
    return hdf5(members | {"last_index": [order.index(4)]}, maxsize=len(order), _size=size)


RLDS = [row for part in PARTS for row in rlds_rows(part)]
TORCHRL = {
    "observation": OBS,
    "action": ACTIONS,
    "done": np.zeros((5, 1), bool),
    "next/observation": NEXT_OBS,
}
TORCHRL |= {"next/reward": REWARDS[:, None], "next/terminated": TERMINATED[:, None]}
TORCHRL["next/done"] = (TERMINATED | TRUNCATED)[:, None]
IMITATION = [
    {
        "obs": [*OBS[p].tolist(), NEXT_OBS[p][-1].tolist()],
        "acts": ACTIONS[p].tolist(),
        "infos": ["{}"] * len(OBS[p]),
    }
    | {"terminal": p.start == 0, "rews": REWARDS[p].tolist()}
    for p in PARTS
]
FILES = {
    "rlds.jsonl": jsonl(RLDS),
    "rlds.csv": samples.table(RLDS).replace("is_first", "Is First"),
    "rlds.npz": samples.npz(**transposed(RLDS)),
    "rlds.json": json.dumps(transposed(RLDS)),
    "rlds.empty-last-rows.jsonl": jsonl(row for part in PARTS for row in rlds_rows(part, None, None)),
    "rlds.nested.jsonl": jsonl({"steps": rlds_rows(part), "episode_id": 0} for part in PARTS),
    "rlds.nested.parquet": samples.parquet({"steps": [rlds_rows(part) for part in PARTS]}),
    "rlds.nested-columns.jsonl": jsonl({"steps": transposed(rlds_rows(part))} for part in PARTS),
    "rlds.episodes.jsonl": jsonl(transposed(rlds_rows(part)) for part in PARTS),
    "tianshou.empty-slots.hdf5": tianshou([0, 1, 2, 3, 4, 0, 0, 0]),
    "tianshou.wrapped.hdf5": tianshou([3, 4, 0, 1, 2]),
    "torchrl.hdf5": hdf5(TORCHRL),
    "torchrl.flat-keys.npz": samples.npz(**{name.replace("/", "."): v for name, v in TORCHRL.items()}),
    "imitation.parquet": samples.parquet(pa.Table.from_pylist(IMITATION)),
    "robomimic.hdf5": hdf5(
        {
            f"data/demo_{number}/{name}": values[part]
            for number, part in zip((2, 10), PARTS, strict=True)
            for name, values in {
                "obs": OBS,
                "next_obs": NEXT_OBS,
                "actions": ACTIONS,
                "rewards": REWARDS,
            }.items()
        }
        | {"data/demo_2/dones": [0, 1, 1], "data/demo_10/dones": [1, 0]}
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_layout_is_recognised_and_gives_the_sample(imported, saved, name):
    buffer, report = imported(saved(name, FILES[name]))
    assert_the_sample(buffer)
    assert (report.layout, report.records, report.episodes, report.warnings) == (name.split(".")[0], 5, 2, [])


def test_rlds_episodes_may_span_blocks_and_files(imported, saved, tmp_path):
    for number, row in enumerate(RLDS):
        saved(f"shards/{number}.jsonl", jsonl([row]))
    assert_the_sample(imported(tmp_path / "shards")[0])


def test_a_reward_in_the_last_row_of_rlds_is_reported_and_can_be_kept(imported):
    rows = rlds_rows(PARTS[0], last_reward=1.0)
    assert "--map final_row=-" in imported(rows)[1].warnings[0]
    buffer, _ = imported(rows, mapping={"final_row": "-"})
    assert (column(buffer, "reward").tolist(), column(buffer, "terminated").tolist()) == (
        [1, -0.5, 2, 1],
        [0, 0, 0, 1],
    )


@pytest.mark.parametrize("name", ["image", "observation"])
def test_rows_that_only_share_the_flags_of_rlds_lose_nothing(imported, name):
    rows = [
        {name: n, "reward": 0, "is_first": n == 0, "is_last": n == 1, "is_terminal": False} for n in (0, 1)
    ]
    assert records(imported(rows)[0]) == rows


def test_d3rlpy_keeps_every_step_and_invents_no_terminal(imported, saved):
    members = {
        "columns": ["observations", "actions", "rewards", "terminated"],
        "num_episodes": 2,
        "version": "2.1",
    }
    for number, part in enumerate([slice(1), slice(1, 4)]):
        members |= {f"observations_{number}": OBS[part], f"actions_{number}": ACTIONS[part, None]}
        members |= {f"rewards_{number}": REWARDS[part, None], f"terminated_{number}": number == 0}
    buffer, report = imported(saved("dump.h5", hdf5(members)))
    assert (episode_lengths(buffer), report.terminated, report.truncated) == ([1, 3], 1, 1)
    assert column(buffer, "next_obs").tolist() == OBS[[0, 2, 3, 3]].tolist()


@pytest.mark.parametrize(("done_means", "ends"), [(None, (0, 3)), ("terminated", (3, 0))])
def test_an_expert_file_of_stable_baselines_is_cut_before_each_start(imported, saved, done_means, ends):
    steps = np.arange(9000)
    arrays = {"obs": steps * 1.0, "actions": steps, "episode_returns": np.ones(3)}
    path = saved("expert.npz", samples.npz(**arrays, episode_starts=np.isin(steps, (0, 1, 4096))))
    buffer, report = imported(path, done_means=done_means)
    assert (episode_lengths(buffer), (report.terminated, report.truncated)) == ([1, 4095, 4904], ends)
    assert (column(buffer, "next_obs") == steps + ~np.isin(steps, (0, 4095, 8999))).all()


def test_minaris_jpeg_becomes_pixels(imported, saved):
    def jpeg(grey):
        PIL.Image.new("RGB", (32, 32), (grey,) * 3).save(file := io.BytesIO(), "JPEG")
        return np.frombuffer(file.getvalue(), np.uint8)

    with h5py.File(path := saved("main_data.hdf5", b""), "w") as file:
        file.create_dataset("episode_0/observations", (2,), h5py.vlen_dtype(np.uint8))
        file["episode_0/observations"][0], file["episode_0/observations"][1] = jpeg(0), jpeg(128)
        file["episode_0"].update(actions=[1], rewards=[1.0], terminations=[True], truncations=[False])
    (step,) = records(imported(path)[0])
    assert (step["obs"].shape, step["obs"].max(), step["next_obs"].min()) == ((32, 32, 3), 0, 128)


@pytest.fixture
def lerobot(saved, tmp_path):
    """Version 3, with both episodes in one video whose frames get brighter."""
    frames = {"observation.state": OBS.tolist(), "action": ACTIONS, "next.reward": REWARDS}
    frames |= {"next.done": [0, 1, 1, 0, 0], "episode_index": [0, 0, 0, 1, 1], "task_index": [0, 0, 0, 1, 1]}
    saved(
        "toy/data/chunk-000/file-000.parquet", samples.parquet(frames | {"timestamp": [0, 0.1, 0.2, 0, 0.1]})
    )
    saved(
        "toy/meta/tasks.parquet",
        samples.parquet({"task_index": [0, 1], "__index_level_0__": ["push", "pull"]}),
    )
    places = {"chunk_index": [0, 0], "file_index": [0, 0], "from_timestamp": [0, 0.3]}
    places = {f"videos/observation.top/{name}": values for name, values in places.items()}
    saved("toy/meta/episodes/chunk-000/file-000.parquet", samples.parquet(places | {"episode_index": [0, 1]}))
    info = {"codebase_version": "v3.0", "fps": 10, "features": {"observation.top": {"dtype": "video"}}}
    saved("toy/meta/info.json", json.dumps(info | {"video_path": "videos/{video_key}/{file_index}.mp4"}))
    write_video(saved("toy/videos/observation.top/0.mp4", b""), 5)
    return tmp_path / "toy"


def write_video(path, count):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", 10)
        stream.width = stream.height = 32
        for number in range(count):
            video.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray(np.full((32, 32, 3), 50 * number, np.uint8), "rgb24")
                )
            )
        video.mux(stream.encode())


@pytest.mark.parametrize("zipped", [False, True])
def test_lerobots_frames_come_from_their_place_in_the_video(imported, lerobot, zipped):
    buffer, report = imported(
        shutil.make_archive(lerobot, "zip", lerobot.parent, "toy") if zipped else lerobot
    )
    assert (report.layout, episode_lengths(buffer), report.terminated) == ("lerobot", [3, 2], 1)
    assert column(buffer, "obs")["top"].mean((1, 2, 3)) == pytest.approx([0, 50, 100, 150, 200], abs=5)
    assert column(buffer, "next_obs")["top"].mean((1, 2, 3)) == pytest.approx([50, 100, 100, 200, 200], abs=5)
    assert column(buffer, "task").tolist() == ["push"] * 3 + ["pull"] * 2


def test_a_short_video_is_refused_and_a_missing_one_left_out(imported, lerobot):
    video = lerobot / "videos/observation.top/0.mp4"
    write_video(video, 4)
    with pytest.raises(DataError, match=r"0\.mp4: it has no frame at 0\.400 s"):
        imported(lerobot)
    video.write_text("version https://git-lfs.github.com/spec/v1\n")
    buffer, report = imported(lerobot)
    assert (list(column(buffer, "obs")), report.records) == (["state"], 5)
    assert "observation.top was left out" in report.warnings[0]


def test_the_users_mapping_overrides_that_of_a_layout(imported, lerobot):
    buffer, _ = imported(lerobot, mapping={"obs": "observation.state", "reward": "timestamp"})
    assert column(buffer, "obs").tolist() == OBS.tolist()
    assert (column(buffer, "reward")[2], column(buffer, "next.reward")[2]) == (0.2, 2)


def test_data_sets_that_count_their_episodes_alike_stay_apart(imported, lerobot):
    assert episode_lengths(imported([lerobot, lerobot])[0]) == [3, 2, 3, 2]


def rllib_line(steps, actions):
    batch = {"type": "SampleBatch", "obs": list(range(steps)), "new_obs": list(range(1, steps + 1))}
    return batch | {"actions": actions, "rewards": [1.0] * steps, "eps_id": [steps] * steps}


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (rllib_line(3, [[0, 0, 0], [0, 0, 0]]), [[1, 3], [2, 4]]),
        (rllib_line(3, [[0, 0], [0, 0], [0, 0]]), [[1, 2], [3, 4]]),
    ],
    ids=["tuple", "array"],
)
def test_another_batch_tells_whether_a_square_of_actions_is_a_tuple(imported, later, expected):
    square = rllib_line(2, [[1, 2], [3, 4]])
    buffer, report = imported([square, later])
    assert ([list(step["action"]) for step in records(buffer)[:2]], report.warnings) == (expected, [])
    assert "wrong if its space is a Tuple" in imported([square])[1].warnings[0]


def test_naming_a_layout_insists_on_it(imported, saved):
    assert imported(saved("a.hdf5", FILES["robomimic.hdf5"]), format="robomimic")[1].records == 5
    with pytest.raises(DataError, match="lacks the marks of minari"):
        imported(saved("b.jsonl", jsonl(ROWS)), format="minari")


def test_readers_import_only_what_a_third_party_can():
    package = rollstore_contrib.data
    readers = list((Path(package.__file__).parent / "_layouts").glob("[a-z]*.py"))
    imports = [
        node
        for path in readers
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
    ]
    modules = {node.module for node in imports if node.module.startswith(f"{package.__name__}.")}
    assert len(readers) == 11
    helpers = (
        f"{package.__name__}._layouts",
        f"{package.__name__}._formats.rllib",
    )  # the second is its msgpack
    assert all(module.startswith(helpers) for module in modules), modules


@pytest.mark.parametrize("place", ["local", "memory"])
@pytest.mark.parametrize("format", ["minari", "lerobot", "robomimic"])
def test_an_export_imports_again(imported, tmp_path, format, place):
    url = f"{'memory:/' * (place == 'memory')}{tmp_path}/out"
    for _ in range(2):
        assert export_data(imported(ROWS)[0], url, format=format, overwrite=True) == 5
    buffer, report = imported(url)
    obs = column(buffer, "obs")
    assert (obs["flat"] if format == "robomimic" else obs).tolist() == samples.OBS
    assert (report.layout, episode_lengths(buffer), report.terminated) == (format, [3, 2], 1)
    assert column(buffer, "reward").tolist() == samples.REWARDS


@pytest.mark.parametrize("format", ["minari", "lerobot"])
def test_a_folder_is_replaced_only_by_a_whole_one_and_only_if_it_is_a_data_set(
    imported, saved, tmp_path, format
):
    buffer, _ = imported(ROWS)
    with pytest.raises(rollstore.ConfigError, match="is not replaced"):
        export_data(buffer, saved("notes/mine.txt", "keep").parent, format=format, overwrite=True)
    export_data(buffer, tmp_path / "out", format=format)
    with pytest.raises(rollstore.ConfigError, match="--overwrite"):
        export_data(buffer, tmp_path / "out", format=format)
    buffer.write(ROWS[0] | {"obs": np.ones(3), "next_obs": np.ones(3)})
    with pytest.raises(DataError, match="'obs' is missing or changes its type or shape"):
        export_data(buffer, tmp_path / "out", format=format, overwrite=True)
    assert (sorted(path.name for path in tmp_path.iterdir()), imported(tmp_path / "out")[1].records) == (
        ["notes", "out"],
        5,
    )


@pytest.mark.parametrize("format", ["lerobot", "robomimic"])
def test_demonstrations_need_no_next_obs_to_be_exported(imported, opened, tmp_path, format):
    buffer = opened(rollstore.open())
    buffer.write(
        [{"obs": {"x": np.ones(2) * n}, "action": np.ones(1), "terminated": n == 1} for n in range(3)]
    )
    export_data(buffer, tmp_path / "out", format=format)
    assert episode_lengths(imported(tmp_path / "out")[0]) == [2, 1]


def test_a_lerobot_column_may_extend_the_name_of_another(imported):
    row = {"observation.state": [1, 2], "observation.state.gripper": 2, "action": 0, "episode_index": 0}
    np.testing.assert_equal(records(imported([row])[0])[0]["obs"], {"state": [1, 2], "state_gripper": 2})


def test_a_wrong_setting_of_an_export_is_refused(imported, tmp_path):
    with pytest.raises(rollstore.ConfigError, match="'fsp'"):
        export_data(imported(ROWS)[0], tmp_path / "out", format="lerobot", settings={"fsp": 10})
