import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rollstore
from rollstore.units import Episodes, Groups, NStep, Slices
from tests.support.helpers import step


def test_n_step_stops_at_a_truncation_and_keeps_the_discount(every_storage, opened):
    buffer = opened(rollstore.open(every_storage))
    buffer.write([step(0), step(1, truncated=True), step(2, reward=100.0)], episode=0)
    batch = buffer.sample(2, strategy="fifo", unit=NStep(3, gamma=0.5))
    assert (batch["reward"].tolist(), batch["discount"].tolist()) == ([1.5, 1], [0.25, 0.5])
    assert batch["next_obs"].tolist() == [[1.5], [1.5]]


def test_n_step_never_mixes_interleaved_episodes(every_storage, opened):
    buffer = opened(rollstore.open(every_storage, seed=0))
    for number in range(6):
        buffer.write([step(number, 1.0), step(number, 100.0)], episode=["a", "b"])
    assert set(buffer.sample(200, unit=NStep(3, gamma=1))["reward"]) == {3, 300}


def test_slices_are_whole_and_of_one_episode_under_eviction(every_storage, opened):
    buffer = opened(rollstore.open(every_storage, capacity=10, on_full="evict", seed=0))
    for start in (0, 7):
        buffer.write([step(start + n, terminated=n == 6) for n in range(7)], episode=0)
    batch = buffer.sample(200, unit=Slices(4))
    assert (batch["obs"].shape, batch.ids.shape) == ((200, 4, 1), (200,))
    assert set(map(tuple, batch["obs"][..., 0].tolist())) == {tuple(range(n, n + 4)) for n in range(7, 11)}


def test_steps_without_an_episode_are_windows_of_one_and_never_episodes(open_buffer):
    buffer = open_buffer()
    buffer.write([step(0), step(1, terminated=True)])
    assert buffer.sample(2, strategy="fifo", unit=NStep(3, 0.5))["discount"].tolist() == [0.5, 0]
    with pytest.raises(rollstore.WaitTimeoutError, match="no record was written with episode="):
        buffer.sample(1, unit=Episodes(), timeout=0)


def test_episodes_keep_their_links_when_copied_in_pieces(open_buffer):
    first, second = open_buffer(name="first"), open_buffer(name="second")
    first.write([step(n, terminated=n > 3) for n in range(6)], episode=[0, 1] * 3)
    second.write(step(9), episode=0)
    for batch in first.scan(2):
        second.write(batch)
    assert second.take(2, unit=Episodes(), timeout=0)["obs"][:, 0].tolist() == [0, 2, 4, 1, 3, 5]


def test_slices_of_text_and_uneven_fields_are_lists(open_buffer):
    buffer = open_buffer()
    buffer.write([{"text": "a", "reward": 0}, {"text": "b", "reward": 0.5, "extra": 1}], episode=0)
    batch = buffer.sample(1, unit=Slices(2))
    assert (batch["text"], batch["reward"].tolist(), batch["extra"]) == (
        [["a", "b"]],
        [[0, 0.5]],
        [[None, 1]],
    )


WRITES = st.lists(
    st.tuples(
        st.integers(0, 1),  # writer
        st.lists(st.tuples(st.integers(0, 2), st.sampled_from("....tT")), min_size=1, max_size=4),
        st.none() | st.integers(0, 40),  # a record to delete afterwards
    ),
    min_size=1,
    max_size=14,
)


class Model:
    """Every episode as a list of all its steps, and the set of those still stored."""

    def __init__(self, capacity):
        self.capacity, self.stored, self.ends, self.episodes, self.running = capacity, [], [], [], {}

    def write(self, writer, key, end):
        number = len(self.ends)
        if (writer, key) not in self.running:
            self.episodes.append(self.running.setdefault((writer, key), []))
        self.running[writer, key].append(number)
        self.ends.append(end)
        if end != ".":
            del self.running[writer, key]
        self.stored = [*self.stored, number][-self.capacity :]
        return {
            "obs": {"position": np.float32([number]), "name": str(number)},
            "reward": float(number + 1),
            "next_obs": {"position": np.float32([-number])},
            "terminated": end == "T",
            "truncated": end == "t",
        }

    def whole(self, runs):
        return sorted(run for run in runs if set(run) <= set(self.stored))

    def windows(self, length):
        return self.whole(episode[i : i + length] for episode in self.episodes for i in range(len(episode)))


def read_all(buffer, unit, expected_count):
    with pytest.raises((rollstore.WaitTimeoutError, rollstore.ConfigError)):
        buffer.sample(expected_count + 1, strategy="fifo", unit=unit, timeout=0)
    return buffer.sample(expected_count, strategy="fifo", unit=unit, timeout=0) if expected_count else None


def check_units(buffer, model, length):
    windows = [w for w in model.windows(length) if len(w) == length or model.ends[w[-1]] != "."]
    if batch := read_all(buffer, NStep(length, 0.5), len(windows)):
        assert batch["obs.name"] == [str(w[0]) for w in windows]
        assert batch["reward"].tolist() == [sum((n + 1) * 0.5**k for k, n in enumerate(w)) for w in windows]
        assert batch["next_obs"]["position"][:, 0].tolist() == [-w[-1] for w in windows]
        assert batch["discount"].tolist() == [
            0 if model.ends[w[-1]] == "T" else 0.5 ** len(w) for w in windows
        ]
        assert batch["truncated"].tolist() == [model.ends[w[-1]] == "t" for w in windows]
    slices = [w for w in model.windows(length) if len(w) == length]
    if batch := read_all(buffer, Slices(length), len(slices)):
        assert batch["obs"]["position"][..., 0].tolist() == slices
    episodes = model.whole(episode for episode in model.episodes if model.ends[episode[-1]] != ".")
    if batch := read_all(buffer, Episodes(), len(episodes)):
        assert [part.tolist() for part in np.split(batch.ids, batch.offsets[1:-1])] == episodes
        assert len(set(batch.episodes)) == len(episodes)


SEEDED = settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@pytest.fixture
def small_tables(monkeypatch):
    monkeypatch.setattr("rollstore._tables.table._MIN_ROWS", 4)
    monkeypatch.setattr("rollstore._tables.trees._MAX_TOP", 1)


@pytest.mark.parametrize("shared", [False, True])
@SEEDED
@given(writes=WRITES, capacity=st.integers(4, 24), length=st.integers(1, 4))
def test_episode_units_match_a_plain_model(small_tables, shared, writes, capacity, length):
    with tempfile.TemporaryDirectory() as folder:
        first = rollstore.open(f"{folder}/b.db" if shared else "queue://", capacity=capacity, on_full="evict")
        handles, model = [first, rollstore.open(f"{folder}/b.db") if shared else first], Model(capacity)
        for writer, steps, doomed in writes:
            records = [model.write(writer * shared, key, end) for key, end in steps]
            handles[writer].write(records, episode=[key for key, _ in steps])
            if doomed in model.stored:
                model.stored.remove(doomed)
                first.delete([doomed])
            check_units(first, model, length)
        first.compact()
        with rollstore.open(f"{folder}/b.db") if shared else first as reopened:
            check_units(reopened, model, length)
        for handle in handles:
            handle.close()


@SEEDED
@given(
    keys=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), max_size=20), size=st.integers(1, 4)
)
def test_groups_match_a_plain_model(small_tables, keys, size):
    buffer, complete, filling = rollstore.open(), [], {}
    for turn, written in enumerate(keys):
        ids = buffer.write([{"key": key} for key in written], group=written, group_size=size)
        for record, key in zip(ids.tolist(), written, strict=True):
            filling.setdefault(key, []).append(record)
            if len(filling[key]) == size:
                complete = sorted([*complete, filling.pop(key)])
        if batch := read_all(buffer, Groups(), len(complete)):
            assert batch.ids.reshape(-1, size).tolist() == complete
        if complete and turn % 3 == 2:
            assert buffer.take(1, unit=Groups(), timeout=0).ids.tolist() == complete.pop(0)
