"""A window never joins steps that did not follow each other."""

import numpy as np
import pytest

import rollstore
from rollstore.units import Episodes, NStep, Slices
from tests.support.helpers import step

SPELLINGS = {
    **{
        name: lambda t, name=name: {name: t == 4} for name in ("done", "Done", "dones", "is_last", "timeouts")
    },
    "is_terminal": lambda t: {"is_terminal": np.float32([t == 4])},
    "is_first": lambda t: {"is_first": t == 0},
    "not_done": lambda t: {"not_done": float(t != 4)},
    "step_type": lambda t: {"step_type": 2 if t == 4 else 1},
    "next.done": lambda t: {"next": {"done": t == 4}},
    "terminated.__all__": lambda t: {"terminated": {"__all__": t == 4}},
    "terminations": lambda t: {"terminations": np.array([t >= 2, t == 4])},
    "truncation": lambda t: {"terminated": False, "truncation": t == 4},
}


@pytest.mark.parametrize("unit", [Slices(3), NStep(3, 1.0)], ids=repr)
@pytest.mark.parametrize("field", SPELLINGS)
def test_a_window_over_a_flag_of_another_name_says_what_to_rename(field, unit):
    buffer = rollstore.open(seed=0)
    for t in range(15):
        buffer.write({"reward": 1.0, **SPELLINGS[field](t % 5)}, episode=0)
    assert len(buffer.sample(15, strategy="fifo")) == 15
    with pytest.raises(rollstore.RecordError, match=f"'{field}'.*rename"):
        buffer.sample(200, unit=unit)


def test_such_a_flag_is_harmless_beside_both_proper_ones_or_with_a_key_for_each_episode():
    lives, keyed = rollstore.open(), rollstore.open()
    lives.write([step(t) | {"done": t == 1} for t in range(4)], episode=0)
    keyed.write([{"obs": t, "done": t % 2 == 1} for t in range(4)], episode=[0, 0, 1, 1])
    assert lives.sample(1, unit=Slices(4))["done"].tolist() == [[False, True, False, False]]
    assert keyed.sample(2, unit=Slices(2), strategy="fifo")["obs"].tolist() == [[0, 1], [2, 3]]


def test_n_step_takes_every_next_field_from_the_last_step(open_buffer):
    buffer = open_buffer()
    records = [step(t) | {"next_mask": t, "next": {"state": t}, "nextish": t} for t in range(3)]
    buffer.write(records, episode=0)
    (window,) = buffer.sample(1, unit=NStep(3, 0.5)).records()
    assert (window["next_mask"], window["next"], window["nextish"]) == (2, {"state": 2}, 0)


def pairs(buffer):
    found = buffer.sample(300, unit=Slices(2), timeout=0)["obs"][..., 0]
    return sorted({tuple(pair) for pair in found.astype(int).tolist()})


def whole_episodes(buffer):
    batch = buffer.take(9, unit=Episodes(), partial=True, timeout=0)
    return batch["obs"][:, 0].astype(int).tolist() if len(batch) else []


@pytest.mark.parametrize("size", [1, 3, 99])
@pytest.mark.parametrize("lost_by", ["delete", "select"])
def test_steps_that_are_written_again_are_not_linked_across_a_gap(open_buffer, size, lost_by):
    source, target = rollstore.open(), open_buffer(seed=0)
    source.write([step(t, terminated=t in (5, 8)) for t in range(9)], episode=0)
    source.delete([2] * (lost_by == "delete"))
    for batch in source.scan(size):
        target.write(batch.select(batch.ids != 2))
    assert pairs(target) == [(0, 1), (3, 4), (4, 5), (6, 7), (7, 8)]
    assert whole_episodes(target) == [6, 7, 8]


class Dropping:
    def __init__(self, *dropped):
        self.dropped = dropped

    def rollstore_before_write(self, batch):
        return batch.select(~np.isin(batch["obs"][:, 0], self.dropped))


@pytest.mark.parametrize("how", ["together", "singly", "writer"])
@pytest.mark.parametrize(
    ("dropped", "linked", "whole"),
    [
        ([], [(0, 1), (1, 2), (2, 3), (4, 5), (5, 6)], [0, 1, 2, 3, 4, 5, 6]),
        ([1], [(2, 3), (4, 5), (5, 6)], [4, 5, 6]),
        ([3], [(0, 1), (1, 2), (4, 5), (5, 6)], [4, 5, 6]),
        ([3, 4], [(0, 1), (1, 2), (5, 6)], []),
        ([0], [(1, 2), (2, 3), (4, 5), (5, 6)], [4, 5, 6]),
    ],
)
def test_steps_that_a_hook_drops_leave_a_gap(open_buffer, how, dropped, linked, whole):
    buffer = open_buffer(hooks=[Dropping(*dropped)], seed=0)
    steps = [step(t, terminated=t in (3, 6)) for t in range(7)]
    buffer.acquire()
    with buffer.writer(max_age=600) as writer:
        for each in [steps] if how == "together" else steps:
            (writer if how == "writer" else buffer).write(each, episode="env")
    assert (pairs(buffer), whole_episodes(buffer)) == (linked, whole)


def test_a_write_that_is_tried_again_leaves_no_gap(open_buffer):
    buffer = open_buffer(hooks=[Dropping()], capacity=2)
    buffer.write({"obs": np.float32([-1])})
    buffer.write(step(0), episode=0)
    with pytest.raises(rollstore.WaitTimeoutError):
        buffer.write(step(1), episode=0, timeout=0)
    buffer.delete([0])
    buffer.write(step(1), episode=0)
    assert pairs(buffer) == [(0, 1)]
