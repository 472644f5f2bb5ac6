"""A pass over a task set resumes exactly."""

import itertools
import pickle

import pytest

import rollstore
from rollstore.units import Groups
from tests.support.helpers import numbered, numbers


@pytest.mark.parametrize(
    "plan",
    [{}, {"shuffle": True, "seed": 3}, {"shuffle": True, "seed": 3, "shard": (1, 2), "drop_last": True}],
    ids=str,
)
@pytest.mark.parametrize("batches_seen", [1, 3, 5])
def test_a_resumed_scan_gives_what_the_first_would_have_although_tasks_were_deleted(
    open_sqlite, plan, batches_seen
):
    tasks = open_sqlite()
    tasks.write(numbered(*range(30)))
    tasks.delete([4, 17, 18])
    uninterrupted = tasks.scan(4, epochs=3, **plan)
    *_, last = itertools.islice(uninterrupted, batches_seen)
    tasks.delete(range(0, 30, 3))
    tasks.write(numbered(99))
    resumed = open_sqlite().scan(4, epochs=3, after=last.cursor, **plan)
    expected = list(map(numbers, uninterrupted))
    assert expected and list(map(numbers, resumed)) == expected


def test_each_task_comes_once_if_the_scan_is_resumed_after_every_batch(open_buffer):
    tasks, seen, cursor = open_buffer(), [], None
    tasks.write(numbered(*range(40)), group=[n // 2 for n in range(40)])
    while batch := next(tasks.view().scan(3, shuffle=True, unit=Groups(), after=cursor), None):
        seen += numbers(batch)
        cursor = pickle.loads(pickle.dumps(batch)).cursor
        tasks.delete(batch.ids[:2])
    assert sorted(seen) == list(range(40)) != seen


def test_a_cursor_is_short_and_fits_only_its_own_scan():
    with rollstore.open("queue://") as tasks:
        tasks.write(rollstore.Batch({"n": range(100_000)}))
        cursor = next(tasks.scan(1)).cursor
        assert len(cursor) < 100 and tasks.sample(1).cursor is None
        for other in ({"shuffle": True}, {"shard": (0, 2)}, {"offset": 1}, {"unit": Groups()}):
            with pytest.raises(rollstore.ConfigError, match="pass the same"):
                tasks.scan(1, after=cursor, **other)
        for bad in (7, "", cursor[:-6], "-" + cursor):
            with pytest.raises(rollstore.ConfigError, match="cursor of a batch"):
                tasks.scan(1, after=bad)
