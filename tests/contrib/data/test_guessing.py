"""What no layout claims is guessed, and a doubtful guess stops with the option that settles it."""

import json

import numpy as np
import pyarrow as pa
import pytest

import rollstore
from rollstore_contrib.data import DataError, import_data
from tests.contrib.data import samples
from tests.contrib.data.samples import ROWS, column, episode_lengths, hdf5, jsonl, records

WALK = {"obs": [1, 2, 3, 4, 9, 8], "action": [0] * 6}
CONTAINERS = {
    "jsonl": jsonl,
    "json": json.dumps,
    "csv": samples.table,
    "parquet": lambda rows: samples.parquet(pa.Table.from_pylist(rows)),
    "db": lambda rows: samples.sqlite(steps=samples.as_text(rows)),
    "hdf5": lambda rows: hdf5(
        {f"run_{n}/{name}": v for n, row in enumerate(rows) for name, v in row.items()}
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("obs", [int, lambda number: [number + 0.5]], ids=["discrete", "box"])
@pytest.mark.parametrize("rewarded", [False, True])
@pytest.mark.parametrize("lengths", [(1, 3), (1, 1), (2, 2), (1,)])
def test_episodes_give_the_same_steps_in_every_container(imported, saved, container, rewarded, lengths, obs):
    rows = [
        {"observations": [obs(10 * n + t) for t in range(steps + 1)], "actions": [7] * steps}
        | ({"rewards": [0.5] * steps} if rewarded else {})
        for n, steps in enumerate(lengths)
    ]
    buffer, _ = imported(saved(f"runs.{container}", CONTAINERS[container](rows)))
    expected = [obs(10 * n + t + 1) for n, steps in enumerate(lengths) for t in range(steps)]
    assert (column(buffer, "next_obs").tolist(), episode_lengths(buffer)) == (expected, list(lengths))
    assert column(buffer, "action").tolist() == [7] * sum(lengths)


GRID = np.arange(12.0).reshape(3, 4, 1)


@pytest.mark.parametrize(
    ("arrays", "axes", "lengths"),
    [
        ({"obs": GRID, "actions": np.ones((3, 3)), "rewards": np.ones((3, 3))}, "episode, step", [3] * 3),
        ({"obs": GRID, "actions": GRID, "dones": GRID[..., 0] % 4 == 3}, "episode, step", [4] * 3),
        ({"obs": GRID, "next_obs": GRID + 1, "actions": GRID}, "episode, step", [4] * 3),
        (
            {"obs": GRID, "next_obs": GRID + 4, "actions": GRID, "dones": GRID[..., 0] < 0},
            "step, env",
            [3] * 4,
        ),
    ],
)
def test_two_leading_axes_are_told_by_the_values_and_reported(imported, saved, arrays, axes, lengths):
    buffer, report = imported(saved("a.npz", samples.npz(**arrays)))
    assert episode_lengths(buffer) == lengths
    assert f"The axes are [{axes}]" in str(report.inferred)


def test_axes_that_nothing_tells_apart_must_be_named(imported):
    arrays = {"obs": GRID, "actions": GRID, "rewards": GRID[..., 0]}
    with pytest.raises(DataError, match="--axes episode,step"):
        imported(arrays)
    found = {axes: imported(arrays, axes=axes)[0] for axes in ("episode,step", "step,env", "step")}
    assert [episode_lengths(buffer) for buffer in found.values()] == [[4] * 3, [3] * 4, [3]]
    assert [records(buffer)[0]["next_obs"].max() for buffer in found.values()] == [1, 4, 7]


@pytest.mark.parametrize("shapes", [((3, 8, 8), (2,)), ((4, 8, 8), (4,)), ((3,), (3,)), ((2, 2, 2), (1,))])
def test_steps_are_not_taken_for_episodes_by_a_chance_of_their_shapes(imported, shapes):
    buffer, _ = imported({"observations": np.ones((6, *shapes[0])), "actions": np.ones((6, *shapes[1]))})
    assert column(buffer, "obs").shape == (6, *shapes[0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npz", samples.npz(obs=np.ones(2), action=np.ones(2), frames=np.ones((50, 9)))),
        ("a.hdf5", hdf5({"run/obs": np.ones(2), "run/action": np.ones(2), "frames": np.ones((50, 9))})),
        ("a.json", json.dumps({"data": ROWS[:2], "frames": ROWS * 5})),
    ],
    ids=["npz", "hdf5", "json"],
)
def test_leaving_out_most_of_a_file_needs_consent(imported, saved, name, content):
    with pytest.raises(DataError, match=r"\d\d% of it would be left out.*frames.*--partial"):
        imported(saved(name, content))
    assert imported(saved(name, content), partial=True)[1].records == 2


@pytest.mark.parametrize("inner", [1, 4095])  # the second is the last row of a block
def test_an_end_flag_inside_an_episode_id_stops_the_import(imported, inner):
    steps = np.arange(5000)
    columns = {
        "obs": steps,
        "action": steps,
        "episode": steps // 4500,
        "terminated": np.isin(steps, (inner, 4499)),
    }
    with pytest.raises(DataError, match=f"row {inner + 2}: .*--episodes-from id.*--episodes-from flags"):
        imported(columns)
    buffer, report = imported(columns, episodes_from="id")
    assert (episode_lengths(buffer), report.terminated, column(buffer, "next_obs")[inner]) == (
        [4500, 500],
        1,
        inner + 1,
    )
    assert episode_lengths(imported(columns, episodes_from="flags")[0]) == [inner + 1, 4499 - inner, 500]


def test_an_id_that_is_used_again_later_is_another_episode(imported):
    columns = WALK | {"episode": [0, 0, 1, 1, 0, 0], "terminated": [0, 1] * 3}
    assert episode_lengths(imported(columns)[0]) == [2, 2, 2]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("first", [1, 0, 0, 0, 1, 0]),
        ("New episode", list("ynnnyn")),
        ("t", [0, 1, 2, 3, 0, 1]),
        ("step", [1, 2, 3, 4, 1, 2]),
    ],
)
def test_an_unused_column_of_starts_stops_the_import(imported, name, values):
    columns = WALK | {name: values}
    with pytest.raises(DataError, match=f"row 5: .*--map episode_start={name}, or --map episode_start=-"):
        imported(columns)
    assert column(imported(columns, mapping={"episode_start": name})[0], "next_obs").tolist() == [
        2,
        3,
        4,
        4,
        8,
        8,
    ]
    assert episode_lengths(imported(columns, mapping={"episode_start": "-"})[0]) == [6]
    assert episode_lengths(imported(columns | {"done": [0, 0, 0, 1, 0, 0]})[0]) == [4, 2]


@pytest.mark.parametrize(
    ("name", "values"),
    [("landed", [2, 3, 4, 5, 8, 7]), ("successor", [0, 5, 0, 5, 0, 5]), ("obs_t1", [2, 3, 4, 9, 0, 0])],
)
def test_an_unused_next_state_stops_the_import(imported, name, values):
    columns = WALK | {name: values, "next_action": [0] * 6, "score": [5, 1, 4, 1, 5, 9]}
    with pytest.raises(DataError, match=f"--map next_obs={name}, or --map next_obs=-"):
        imported(columns)
    assert column(imported(columns, mapping={"next_obs": name})[0], "next_obs").tolist() == values
    assert column(imported(columns, mapping={"next_obs": "-"})[0], "next_obs").tolist() == [2, 3, 4, 9, 8, 8]


@pytest.mark.parametrize("name", ["sp", "s2", "s_"])
def test_textbook_names_of_the_next_state_are_known(imported, saved, name):
    buffer, _ = imported(saved("t.csv", f"s,a,r,{name}\n1,1,0,2\n9,2,0,8\n"))
    assert column(buffer, "next_obs").tolist() == [2, 8]


@pytest.mark.parametrize(
    ("names", "mapping"),
    [
        (
            ["camera", "joints", "next_camera", "next_joints"],
            {"obs.image": "camera", "obs.arm.state": "joints"},
        ),
        (["obs.image", "obs.arm.state", "next_obs.image", "next_obs.arm.state"], None),
    ],
)
def test_several_columns_form_a_nested_obs(imported, names, mapping):
    buffer, _ = imported(
        [dict(zip(names, [[[1]], [2.5], [[3]], [4.5]], strict=True)) | {"action": 0}], mapping=mapping
    )
    (step,) = records(buffer)
    np.testing.assert_equal(step["obs"], {"image": [[1]], "arm": {"state": [2.5]}})
    np.testing.assert_equal(step["next_obs"], {"image": [[3]], "arm": {"state": [4.5]}})


def test_one_source_does_not_change_the_types_of_another(imported, saved):
    files = [
        ("a", {"obs": [1], "action": [1]}),
        ("b", {"obs": [0.5], "action": [0.5]}),
        ("c", {"obs": "x", "action": "y"}),
    ]
    paths = [saved(f"{name}.jsonl", jsonl([row])) for name, row in [("prompts", {"prompt": "why"}), *files]]
    prompt, whole, fractional, text = records(imported(paths)[0])
    assert (prompt, whole["action"].dtype, fractional["action"].dtype, text["action"]) == (
        {"prompt": "why"},
        int,
        float,
        "y",
    )


def test_one_agent_does_not_change_the_types_of_another(imported):
    rows = [{"agent": "a", "obs": [0.5], "action": 1}] * 4097 + [{"agent": "b", "obs": [0.5], "action": 0.5}]
    steps = records(imported(rows)[0])
    assert [steps[row]["action"].dtype for row in (0, -2, -1)] == [int, int, float]


def test_a_folder_of_steps_and_other_records_is_refused(imported, saved):
    saved("runs/config.json", '{"seed": 1}')
    with pytest.raises(DataError, match=r"steps\.jsonl.*import them separately"):
        imported(saved("runs/steps.jsonl", jsonl(ROWS)).parent)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("1,200", 1200),
        ("1,200,300", 1200300),
        ("1'200", 1200),
        ("n/a", None),
        ("x + 1", "x + 1"),
        ("[1]", [1]),
        ("true", True),
    ],
)
def test_one_cell_does_not_change_the_type_of_the_others(imported, saved, cell, value):
    buffer, _ = imported(saved("t.csv", f'answer,score\n4,0.5\n5,0.25\n"{cell}",1.5\n'))
    assert [repr(row["answer"]) for row in records(buffer)] == ["4", "5", repr(value)]


@pytest.mark.parametrize("container", ["jsonl", "csv", "db", "python"])
@pytest.mark.parametrize(
    "actions", [[[3, "left"], [0, "up"]], [[1, [0.5, 2.5]], [0, [1.5, 2.5]]], [[0, 1], [1, 1], [3, "left"]]]
)
def test_a_list_of_mixed_values_is_kept(imported, saved, container, actions):
    rows = [{"state": [0.5], "action": action, "reward": 0} for action in actions]
    printed = samples.table(rows, cell=lambda value: tuple(value) if value in actions else value)
    texts = {"python": printed, "csv": printed.replace("(", "[").replace(")", "]")}
    buffer, report = imported(saved("moves", texts.get(container) or CONTAINERS[container](rows)))
    assert [list(step["action"]) for step in records(buffer)] == actions
    assert ("has the mixed list" in report.warnings[0]) == (len(actions) == 3)


def test_a_dry_run_reports_all_and_writes_nothing(saved, tmp_path, opened):
    path = saved("steps.jsonl", jsonl(ROWS))
    buffer = opened(rollstore.open())
    for target in (None, tmp_path / "new.db", buffer):
        report = import_data(path, target, dry_run=True)
        assert (report.records, report.episodes, report.terminated, report.mapping["obs"]) == (5, 2, 1, "obs")
        np.testing.assert_equal(report.preview, ROWS[:3])
    assert (len(buffer), [each.name for each in tmp_path.iterdir()]) == (0, ["steps.jsonl"])


def test_fields_that_differ_from_the_buffers_are_reported(imported):
    buffer, _ = imported(ROWS)
    assert import_data(ROWS, buffer).warnings == []
    other = {"obs": np.ones((1, 3), np.float32), "next_obs": np.ones((1, 2)), "action": [0.5], "logp": [0.0]}
    (warning,) = import_data(other, buffer, dry_run=True).warnings
    assert warning.partition(": ")[2] == (
        "only the source has logp; only the buffer has reward; obs is float32[3] in the source and "
        "float64[2] in the buffer; action is float in the source and int in the buffer."
    )
