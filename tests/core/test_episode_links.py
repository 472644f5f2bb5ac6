"""The rule that links steps is part of format 1. Its arrays must give what a plain loop gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollstore
from rollstore._format.entries_2 import FOLLOWS_GAP, STARTS_EPISODE
from rollstore._format.state.records import Records

MOST_OPEN = 4


class Loop:
    def __init__(self):
        self.running, self.intact, self.rows = {0: {}, 1: {}}, {}, {}

    def link(self, handle, ids, keys, ends, breaks):
        running = self.running[handle]
        for step, key, end, how in zip(ids, keys, ends, breaks, strict=True):
            if key is None:
                self.rows[step] = [-1, -1, -2]
                continue
            episode, last = running.pop(key, (step, -1))
            if how & STARTS_EPISODE:
                episode, last = step, -1
            if how & FOLLOWS_GAP:
                self.intact.pop(episode, None)
                last = -2
            elif episode == step or episode in self.intact:
                self.intact.setdefault(episode, []).append(step)
            if not end:
                running[key] = (episode, step)
            self.rows[step] = [episode, last, -2 if end else -1]
            if last in self.rows:
                self.rows[last][2] = step
        while len(running) > MOST_OPEN:
            del running[next(iter(running))]

    def remove(self, ids):
        for step in ids:
            self.intact.pop(self.rows.pop(step)[0], None)


KEYS = st.lists(st.sampled_from([0, 1, 2, 3, 4, "0", b"0", None]), min_size=1, max_size=6)
WRITES = st.lists(
    st.tuples(st.integers(0, 1), st.just([0, 1, 2]) | st.just([0, 1, 0, 1]) | KEYS), max_size=25
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(writes=WRITES, seed=st.integers(0, 2**32))
def test_links_are_those_of_a_plain_loop(writes, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollstore._format.state.episodes.MOST_OPEN", MOST_OPEN)
        patch.setattr("rollstore._tables.table._MIN_ROWS", 4)
        rng, records, loop, next_id = np.random.default_rng(seed), Records(lambda rows: None), Loop(), 0
        links, table = records.episodes, records.table
        for handle, keys in writes:
            ids, next_id = np.arange(next_id, next_id + len(keys)), next_id + len(keys)
            ends = (rng.random(len(keys)) < 0.25).tolist()
            breaks = rng.choice([0, 0, 1, 2, 3], len(keys)).tolist() if rng.random() < 0.3 else None
            as_array = {type(key) for key in keys} == {int} and rng.random() < 0.5
            rows = records.add(ids, np.ones(1, int), len(ids))
            links.link(handle, rows, np.array(keys) if as_array else keys, ends, breaks)
            loop.link(handle, ids.tolist(), keys, ends, breaks or [0] * len(keys))
            if rng.random() < 0.4:
                doomed = (
                    slice(table.first, table.first + 1)
                    if rng.random() < 0.5
                    else rng.choice(table.living(), 1)
                )
                loop.remove(table.ids[doomed].tolist())
                records.remove(doomed)

            rows = table.living()
            columns = np.stack([links.id_of[rows], links.previous[rows], links.following[rows]], axis=1)
            assert dict(zip(table.ids[rows].tolist(), columns.tolist(), strict=True)) == loop.rows
            assert links.open[handle].items() == list(loop.running[handle].items())
            assert links.intact_ids().tolist() == sorted(loop.intact)
            finished = [steps for _, steps in sorted(loop.intact.items()) if loop.rows[steps[-1]][2] == -2]
            assert [steps.tolist() for steps in links.member_ids(rows) if len(steps)] == finished


def test_a_key_stays_open_while_thousands_of_others_come_and_go():
    buffer = rollstore.open()
    for turn in range(5):
        keys = np.arange(turn * 3000, (turn + 1) * 3000)
        keys[0] = -1
        ids = buffer.write(rollstore.Batch({"terminated": keys >= 0}), episode=keys)
        assert buffer.get(ids).episodes.tolist() == [0, *ids[1:]]
    (running,) = buffer._handle.engine.replica.state.records.episodes.open.values()
    assert len(running) == 1 and len(running.last) < 9000
