import pytest

import rollstore
from rollstore.strategies import HighestPriority
from rollstore.units import Groups
from tests.support.helpers import Clock, numbered, numbers


def units(batch):
    return [numbers(batch)[start:stop] for start, stop in zip(batch.offsets, batch.offsets[1:], strict=False)]


def take_groups(buffer, n=99, **arguments):
    return units(buffer.take(n, unit=Groups(), partial=True, timeout=0, **arguments))


def test_taking_four_of_ten_groups_leaves_six(every_storage, opened):
    buffer = opened(rollstore.open(every_storage))
    for group in range(10):
        buffer.write(numbered(2 * group, 2 * group + 1), group=group)
    assert take_groups(buffer, 4) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert len(take_groups(buffer)) == 6


def test_group_with_one_old_member_is_stale_as_a_whole(every_storage, opened):
    buffer = opened(rollstore.open(every_storage))
    buffer.write(numbered(0, 1, 2), group="old", version=[2, 4, 6])
    buffer.write(numbered(3, 4), group="new", version=[5, None])
    assert numbers(buffer.sample(1, unit=Groups(), min_version=5)) == [3, 4]
    assert len(buffer) == 5
    assert take_groups(buffer, min_version=5) == [[3, 4]]
    assert (len(buffer), buffer.stats()["totals"]["stale"]) == (0, 3)


def test_stale_records_leave_even_if_the_lease_times_out(open_buffer):
    buffer = open_buffer()
    buffer.write(numbered(0, 1), version=[1, 9])
    with pytest.raises(rollstore.WaitTimeoutError):
        buffer.take(2, min_version=5, timeout=0)
    assert numbers(next(buffer.scan(9))) == [1]


def test_group_is_assembled_from_several_writers_and_its_key_is_then_free(open_sqlite):
    first, second = open_sqlite(), open_sqlite()
    first.write(numbered(0, 10), group=["a", "b"], group_size=2)
    with pytest.raises(rollstore.WaitTimeoutError, match=r"0 of 1 groups .*2 more are incomplete"):
        second.take(1, unit=Groups(), timeout=0)
    second.write(numbered(1, 2, 3), group="a", group_size=2)
    batch = first.take(2, unit=Groups(), timeout=0)
    assert (units(batch), batch.groups.tolist()) == ([[0, 1], [2, 3]], ["a"] * 4)


def test_contradicting_group_size_is_refused(open_buffer):
    buffer = open_buffer()
    buffer.write({"n": 0}, group="a", group_size=2)
    with pytest.raises(rollstore.RecordError, match="group_size"):
        buffer.write({"n": 1}, group="a", group_size=3)
    assert len(buffer) == 1


@pytest.mark.parametrize("fate", ["stale", "evicted"])
def test_late_member_never_forms_a_short_group(open_buffer, fate):
    buffer = open_buffer(capacity=2, on_full="evict")
    buffer.write({"n": 0}, group="a", group_size=2, version=0)
    if fate == "stale":
        assert take_groups(buffer, min_version=1) == []
    else:
        buffer.write(numbered(8, 9))
        buffer.take(2)
    buffer.write({"n": 1}, group="a", group_size=2, version=1)
    assert (take_groups(buffer), len(buffer)) == ([], 0)


def test_timed_out_group_is_set_aside_and_can_wait_again(storage, opened):
    clock = Clock()
    buffer = opened(clock.open(storage, group_timeout=10))
    buffer.write({"n": 0}, group="a", group_size=2)
    clock.now = 10
    assert (numbers(buffer.set_aside()), len(buffer)) == ([0], 0)
    buffer.write({"n": 1}, group="a", group_size=2)
    assert take_groups(buffer) == []
    buffer.requeue([0])
    assert take_groups(buffer) == [[0, 1]]


def test_end_of_stream_sets_incomplete_groups_aside(open_buffer):
    buffer = open_buffer()
    with buffer.writer() as writer:
        writer.write(numbered(0, 1, 2), group="a", group_size=2)
    assert units(buffer.take(5, unit=Groups())) == [[0, 1]]
    assert numbers(buffer.set_aside()) == [2]


def test_incomplete_groups_cannot_fill_a_blocking_buffer_silently(open_buffer, caplog):
    buffer = open_buffer(capacity=2, lease_seconds=0.2)
    buffer.write(numbered(0, 1), group=["a", "b"], group_size=2)
    with pytest.raises(rollstore.FullError, match="2 incomplete groups"):
        buffer.write({"n": 2}, group="a", group_size=2)
    assert "incomplete groups" in caplog.text


def test_groups_are_evicted_whole_by_their_largest_priority(open_buffer):
    buffer = open_buffer(capacity=5, on_full="evict", evict="lowest_priority")
    buffer.write(numbered(0, 1), group="a", priority=[0, 9])
    buffer.write(numbered(2, 3, 4), group="b", priority=[5, 6, 7])
    buffer.write({"n": 5}, priority=8)
    assert take_groups(buffer, strategy=HighestPriority()) == [[0, 1], [5]]


def test_max_groups_bounds_groups_of_any_size(open_buffer):
    buffer = open_buffer(max_groups=2)
    buffer.write(numbered(0, 1, 2), group="a")
    buffer.write({"n": 3}, group="b", group_size=2)
    buffer.write({"n": 4}, group="b", group_size=2, timeout=0)
    with pytest.raises(rollstore.WaitTimeoutError, match="2 of max_groups=2"):
        buffer.write({"n": 5}, timeout=0)


def test_groups_survive_a_stage_that_passes_records_on_one_by_one(open_buffer):
    first, second = open_buffer(name="first"), open_buffer(name="second")
    first.write(numbered(0, 1, 2), group="a", version=3, priority=2)
    for _ in range(3):
        assert take_groups(second) == []
        second.write(first.take(1).with_columns(reward=[1.0]))
    batch = second.take(1, unit=Groups(), timeout=0)
    assert (numbers(batch), set(batch.versions), set(batch.priorities)) == ([0, 1, 2], {3}, {2})


def test_group_that_was_filtered_whole_is_complete_when_written_again(open_buffer):
    first, second = open_buffer(name="first"), open_buffer(name="second")
    first.write(numbered(0, 1, 2), group="a")
    first.write(numbered(3, 4, 5), group="a")
    second.write(first.take(2, unit=Groups()).select([0, 2, 4]))
    assert take_groups(second) == [[0, 2], [4]]
