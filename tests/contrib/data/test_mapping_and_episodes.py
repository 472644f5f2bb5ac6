import numpy as np
import pytest

import rollstore
from rollstore.units import Groups, NStep, Slices
from rollstore_contrib.data import DataError, import_data
from rollstore_contrib.hooks import DropEqualRewardGroups
from tests.contrib.data.samples import ROWS, assert_the_sample, episode_lengths, jsonl, records


def renamed(names):
    return [dict(zip(names, row.values(), strict=True)) for row in ROWS]


def walk(*positions, **columns):
    """Steps from each position to the next whole number."""
    rows = [{"obs": [float(p)], "action": 0, "reward": float(p), "next_obs": [p + 1.0]} for p in positions]
    return [row | {name: values[n] for name, values in columns.items()} for n, row in enumerate(rows)]


def ends(buffer):
    (batch,) = buffer.scan(100_000)
    return [np.flatnonzero(batch[name]).tolist() for name in ("terminated", "truncated")]


@pytest.mark.parametrize(
    "names",
    [
        ["State", "ACTION", "Reward", "Next State", "Terminal", "TimeOut"],
        ["observation", "actions", "rewards", "newObs", "terminateds", "truncateds"],
        ["s", "a", "r", "s'", "is_terminal", "TimeLimit.truncated"],
    ],
)
def test_usual_names_are_mapped_and_reported(imported, names):
    buffer, report = imported(renamed(names))
    assert_the_sample(buffer)
    assert report.mapping == dict(zip(ROWS[0], names, strict=True))


def test_a_mapping_overrides_usual_names(imported):
    rows = [row | {"state": "TX"} for row in renamed(["sensors", *list(ROWS[0])[1:]])]
    buffer, _ = imported(rows, mapping={"obs": "Sensors"})
    assert_the_sample(buffer)
    assert records(buffer)[0]["state"] == "TX"


@pytest.mark.parametrize("columns", ["pos_x,pos_y", ["pos_x", "pos_y"], "pos_*", "nested.both"])
def test_a_field_may_come_from_several_columns_or_a_nested_one(imported, columns):
    rows = [{"pos_x": 1.5, "pos_y": 2, "nested": {"both": [1.5, 2]}, "action": 0}]
    assert records(imported(rows, mapping={"obs": columns})[0])[0]["obs"].tolist() == [1.5, 2]


def test_a_wrong_mapping_is_refused(imported):
    with pytest.raises(rollstore.ConfigError, match="Did you mean 'reward'"):
        imported(ROWS, mapping={"reward": "rewad"})
    with pytest.raises(rollstore.ConfigError, match=r"no part 'obs\.x'"):
        imported(ROWS, mapping={"obs": "obs.x"})
    with pytest.raises(DataError, match="'b' would be lost"):
        imported([{"a": 1, "b": 2}], mapping={"b": "a"})


def test_other_data_keeps_its_fields(imported):
    rows = [{"prompt": "[1, 2]", "Rewards": [1, 0], "done": "yes", "state": "TX"}, {"chosen": {"a": None}}]
    buffer, report = imported(rows)
    assert (records(buffer), report.episodes) == (rows, 0)


def test_metadata_can_be_mapped_and_groups_may_lie_far_apart(imported):
    rows = [{"uid": f"p{n % 2500}", "score": n, "step": n // 2500} for n in range(5000)]
    buffer, _ = imported(
        rows, mapping={"group": "uid", "version": "step", "priority": "score", "reward": "score"}
    )
    batch = buffer.take(1, unit=Groups(), strategy="highest_priority", timeout=0)
    assert (batch["reward"].tolist(), batch.versions.tolist(), batch["uid"]) == (
        [2499, 4999],
        [0, 1],
        ["p2499"] * 2,
    )


@pytest.mark.parametrize(
    ("done_means", "expected", "warned"),
    [(None, [[1], [2]], True), ("terminated", [[1], [2]], False), ("truncated", [[], [1, 2]], False)],
)
def test_the_user_says_what_a_lone_flag_means(imported, done_means, expected, warned):
    buffer, report = imported(walk(0, 1, 5, done=[0, 1, 0]), done_means=done_means)
    assert ends(buffer) == expected
    assert any("--done-means" in warning for warning in report.warnings) == warned


@pytest.mark.parametrize("other", [{"timeout": [0, 0, 1]}, {"terminated": [0, 1, 0]}])
def test_done_beside_another_flag_needs_no_guess(imported, other):
    buffer, report = imported(walk(0, 1, 5, done=[0, 1, 1], **other))
    assert (ends(buffer), report.warnings) == ([[1], [2]], [])


def test_a_short_and_a_truncated_episode_keep_every_step_and_invent_no_terminal(imported):
    episodes = [
        {"observations": [[0.0], [1.0]], "actions": [0], "rewards": [1.0], "terminated": True},
        {"observations": [[5.0], [6.0], [7.0], [8.0]], "actions": [0, 1, 0], "rewards": [1.0, 1.0, 1.0]},
    ]
    buffer, report = imported(episodes)
    assert [step["next_obs"].item() for step in records(buffer)] == [1, 6, 7, 8]
    assert ends(buffer) == [[0], [3]]
    assert any("marked truncated" in sentence for sentence in report.inferred)


def test_interleaved_episodes_are_linked_by_id_and_keep_their_order(imported):
    buffer, _ = imported(walk(0, 10, 1, 11, 2, eps_id=list("ababa")))
    assert [step["reward"] for step in records(buffer)] == [0, 10, 1, 11, 2]
    assert ends(buffer) == [[], [3, 4]]
    steps = buffer.sample(5, strategy="fifo", unit=NStep(2, gamma=0.5), timeout=0)
    assert steps["reward"].tolist() == [0.5, 15.5, 2, 11, 2]
    assert buffer.sample(1, unit=Slices(3), timeout=0)["reward"].tolist() == [[0, 1, 2]]


def test_environments_that_share_a_file_are_told_apart(imported):
    buffer, _ = imported(walk(0, 10, 1, 11, 20, env_id=[0, 1, 0, 1, 0], terminated=[0, 0, 1, 0, 0]))
    assert episode_lengths(buffer) == [2, 2, 1]


@pytest.mark.parametrize("flags", [{}, {"terminated": [0] * 6}])
def test_a_break_in_the_observations_ends_an_episode(imported, flags):
    assert ends(imported(walk(0, 1, 2, 10, 11, 20, **flags))[0]) == [[], [2, 4, 5]]


def test_flags_decide_where_no_step_follows_from_the_last(imported):
    buffer, report = imported(walk(0, 5, 10, 15, terminated=[0, 1, 0, 1]))
    assert episode_lengths(buffer) == [2, 2]
    assert "shuffled" in report.warnings[0]


def test_files_that_each_count_from_zero_are_not_joined(imported, saved):
    paths = [saved(f"{start}.jsonl", jsonl(walk(start, start + 1, episode=[0, 0]))) for start in (0, 10)]
    assert episode_lengths(imported(paths)[0]) == [2, 2]


def test_a_missing_next_obs_is_the_obs_of_the_following_step(imported):
    count, lanes = 9000, 3
    steps = np.arange(count)
    done = steps % 4096 == 4095  # the last row of a block
    columns = {"obs": steps[:, None] * 1.0, "action": steps, "env": steps % lanes, "terminals": done}
    buffer, report = imported(columns)
    expected = np.where(done | (steps >= count - lanes), steps, steps + lanes)
    assert (next(buffer.scan(count))["next_obs"][:, 0] == expected).all()
    assert "no next_obs" in report.warnings[0]


def test_a_terminated_step_needs_no_next_obs(imported):
    rows = walk(0, 1, terminated=[0, 1], next_obs=[[1.0], None])
    assert [step["next_obs"].item() for step in records(imported(rows)[0])] == [1, 1]


def test_a_column_is_float_throughout_if_it_is_anywhere(imported):
    rows = [{"obs": [n], "action": 0} for n in range(5000)] + [{"obs": [0.5], "action": 0}]
    assert {step["obs"].dtype.name for step in records(imported(rows)[0])} == {"float64"}


@pytest.mark.parametrize("obs", ["You are in a cellar.", {"image": [[1, 2]], "mission": "go"}])
def test_observations_may_be_text_or_mappings(imported, obs):
    buffer, report = imported([{"obs": obs, "action": "north", "next_obs": obs}] * 2)
    np.testing.assert_equal(records(buffer)[1]["next_obs"], obs)
    assert report.episodes == 1


def test_text_and_large_ids_beside_transitions_stay_as_they_are(imported):
    rows = [{"obs": "6 * 7?", "action": "42", "legal": ["1", "2"], "hash": n} for n in (-1, 2**63 + 1)]
    assert [{name: step[name] for name in rows[0]} for step in records(imported(rows)[0])] == rows


def test_declared_fields_are_cast_and_may_vary_in_length(opened):
    buffer = opened(rollstore.open(fields={"obs": "float32[*]"}))
    import_data([{"obs": [0.5], "action": 0}, {"obs": [0.5, 1.5], "action": 0}], buffer)
    padded = next(buffer.scan(2)).padded("obs")
    assert (padded.tolist(), padded.dtype) == ([[0.5, 0], [0.5, 1.5]], np.float32)


def test_an_import_does_not_continue_an_episode_of_the_handle(opened):
    buffer = opened(rollstore.open())
    buffer.write(ROWS[0], episode=0)
    import_data(ROWS, buffer)
    assert episode_lengths(buffer) == [1, 3, 2]


def test_obs1_and_obs2_are_ambiguous_until_mapped(imported):
    columns = {"obs1": np.zeros((2, 3)), "obs2": np.ones((2, 3)), "acts": np.zeros(2)}
    with pytest.raises(DataError, match="--map obs=obs1 or --map obs=obs1,obs2"):
        imported(columns)
    assert imported(columns, mapping={"obs": "obs1"})[0].take(2)["next_obs"].tolist() == [[1] * 3] * 2
    assert imported(columns, mapping={"obs": "obs1,obs2"})[0].take(2)["obs"].shape == (2, 6)


@pytest.mark.parametrize(("groups", "capacity"), [(1400, None), (30, 20 * 7)])
def test_hooks_see_whole_groups_and_the_report_counts_what_they_keep(groups, capacity):
    rows = [{"uid": n // 7, "n": n, "reward": n % 7 if n // 7 % 3 == 0 else 0} for n in range(7 * groups)]
    buffer = rollstore.open(hooks=[DropEqualRewardGroups()], capacity=capacity and capacity + 3)
    report = import_data(rows, buffer, mapping={"group": "uid"})
    kept = [n for n in range(7 * groups) if n // 7 % 3 == 0]
    assert report.records == len(buffer) == len(kept)
    assert buffer.take(len(kept) // 7, unit=Groups(), timeout=0)["n"].tolist() == kept


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [("queue://", {}, "would end with the import"), (None, {"mapping": ["obs=a"]}, "must be a dict")],
)
def test_a_pointless_target_or_a_bad_mapping_is_refused(target, options, message):
    with pytest.raises(rollstore.ConfigError, match=message):
        import_data(ROWS, target or rollstore.open(), **options)
