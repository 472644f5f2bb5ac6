import ml_dtypes
import numpy as np
import pytest

import rollstore
from rollstore.units import Groups
from rollstore_contrib.hooks import DropEqualRewardGroups, RewardThreshold
from tests.support import manual


def rewarded(*rewards):
    return [{"reward": reward} for reward in rewards]


def whole_groups(buffer):
    batch = buffer.take(100, unit=Groups(), partial=True, timeout=0)
    assert len(buffer) == 0
    return [rewards.tolist() for rewards in np.split(batch["reward"], batch.offsets[1:-1])]


def test_threshold_keeps_what_reaches_it_with_its_metadata(open_buffer):
    buffer = open_buffer(hooks=[RewardThreshold(0.5)])
    assert len(buffer.write(rewarded(0.4, 0.5, -np.inf, 2), version=[1, 2, 3, 4])) == 2
    assert len(buffer.write({"reward": 0})) == 0
    batch = buffer.take(2)
    assert (batch["reward"].tolist(), batch.versions.tolist(), len(buffer)) == ([0.5, 2], [2, 4], 0)


@pytest.mark.parametrize(
    "reward", [np.float32(0.7), np.array([0.7]), ml_dtypes.bfloat16(1), True, np.int8(1)]
)
def test_threshold_takes_any_kind_of_number(reward):
    assert len(rollstore.open(hooks=[RewardThreshold(0.7)]).write({"reward": reward})) == 1


def test_a_config_can_name_a_hook_and_a_nested_field():
    hook = {"class": "rollstore_contrib.hooks:RewardThreshold", "args": {"minimum": 1, "field": "info.score"}}
    buffer = rollstore.open(hooks=[hook])
    buffer.write([{"info": {"score": score}} for score in (0, 3)])
    assert buffer.take(1).records() == [{"info": {"score": 3}}]


def test_a_group_that_the_threshold_shrinks_is_complete(open_buffer):
    buffer = open_buffer(hooks=[RewardThreshold(1)])
    buffer.write(rewarded(0, 1, 2), group="a", group_size=3)
    assert whole_groups(buffer) == [[1, 2]]


def test_threshold_refuses_a_part_of_a_group():
    buffer = rollstore.open(hooks=[RewardThreshold(1)])
    with pytest.raises(rollstore.RecordError, match="part of group 'a'"):
        buffer.write(rewarded(1), group="a", group_size=2)
    assert len(buffer) == 0


def test_groups_with_equal_rewards_are_dropped_and_all_else_is_kept(open_buffer):
    buffer = open_buffer(hooks=[DropEqualRewardGroups()])
    buffer.write(rewarded(1, 0, 1, 2, 5, 5, 7), group=["a", "b", "a", "b", None, None, "lone"])
    assert whole_groups(buffer) == [[0, 2], [5], [5]]


def test_groups_that_share_a_key_are_judged_apart(open_buffer):
    buffer = open_buffer(hooks=[DropEqualRewardGroups(tolerance=0.1)])
    buffer.write(rewarded(0, 0.05, 1, 1, 2, 3), group="a", group_size=2)
    assert whole_groups(buffer) == [[2, 3]]


def test_a_group_from_several_writes_stays_whole_until_the_next_stage(open_buffer, caplog):
    first, second = (
        open_buffer(hooks=[DropEqualRewardGroups()]),
        rollstore.open(hooks=[DropEqualRewardGroups()]),
    )
    for key, rewards in [("mixed", (0, 0)), ("equal", (1, 1)), ("mixed", (1, 1)), ("equal", (1, 1))]:
        first.write(rewarded(*rewards), group=key, group_size=4)
    assert caplog.text.count("in several writes") == 1
    second.write(first.take(2, unit=Groups(), timeout=0))
    assert whole_groups(second) == [[0, 0, 1, 1]]


@pytest.mark.parametrize("hook", [RewardThreshold(0), DropEqualRewardGroups()])
@pytest.mark.parametrize("bad", [{}, *rewarded(None, "1", np.nan, [1, 2], np.ones(2), 1j)])
def test_a_reward_that_cannot_be_judged_refuses_the_write(hook, bad):
    buffer = rollstore.open(hooks=[hook])
    with pytest.raises(rollstore.RecordError, match="field 'reward'"):
        buffer.write([{"reward": 1.0}, bad], group="a")
    assert len(buffer) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: RewardThreshold("1"),
        lambda: RewardThreshold(np.nan),
        lambda: DropEqualRewardGroups(tolerance=-1),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(rollstore.ConfigError, match="must be"):
        make()


def test_threshold_refuses_steps_since_it_would_join_episodes(open_buffer):
    buffer = open_buffer(hooks=[RewardThreshold(1)])
    with pytest.raises(rollstore.RecordError, match="steps of an episode"):
        buffer.write([{"reward": 1}, {"reward": 0, "terminated": True}], episode=0)
    assert len(buffer) == 0


def test_the_manuals_config_file_sets_a_threshold(tmp_path, opened):
    (tmp_path / "buffer.yaml").write_text(manual.block("plugins.md", "yaml"))
    buffer = opened(rollstore.open(tmp_path / "buffer.yaml"))
    buffer.write(rewarded(0.25, 0.5))
    assert buffer.take(2, partial=True, timeout=0)["reward"].tolist() == [0.5]
