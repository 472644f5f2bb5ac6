"""Every window, and the rule that links steps, against slow and obvious models."""

import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rollstore
from rollstore.strategies import HighestPriority
from rollstore.units import Plan, Slices, Window

SEEDED = settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
KEYS = st.sampled_from([0, 0, 0, 1, "a", (0, "a"), None])
TURNS = st.lists(
    st.tuples(
        st.lists(st.tuples(KEYS, st.sampled_from(".....tT")), min_size=1, max_size=5),
        st.none() | st.integers(0, 30),  # a record to delete afterwards
        st.tuples(st.integers(0, 30), st.integers(0, 8)),  # a record and its new priority
        st.booleans(),  # whether to read now
    ),
    min_size=1,
    max_size=12,
)
PADS = st.sampled_from([False, True, "always"])
OFFSETS = st.lists(st.integers(-3, 4), min_size=1, max_size=3)
SLICES = st.builds(
    Slices,
    st.integers(1, 4),
    st.integers(1, 3),
    PADS,
    st.integers(0, 2),
    st.sampled_from(["first", "max", "mean"]),
)
WINDOWS = st.builds(
    Window, st.fixed_dictionaries({"n": OFFSETS, "obs.twice": OFFSETS}), st.integers(1, 2), PADS
)


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr("rollstore._tables.table._MIN_ROWS", 4)
    monkeypatch.setattr("rollstore._tables.links._LEAST_GUESSED", 3)


class Model:
    """Every episode as a list of all its steps. A step is its id."""

    def __init__(self, capacity):
        self.capacity, self.stored, self.running = capacity, [], {}
        self.episode_of, self.ends, self.counted, self.priority = [], [], [], []

    def write(self, steps):
        first = len(self.ends)
        self.stored = [*self.stored, *range(first, first + len(steps))][-self.capacity :]
        for step, (key, end) in enumerate(steps, first):
            episode = self.running.pop(key, [])
            self.counted.append(
                self.counted[episode[-1]] + 1 if episode and episode[-1] in self.stored else 0
            )
            episode.append(step)
            self.episode_of.append(episode)
            self.ends.append(end != "." or key is None)
            self.priority.append(1.0)
            if not self.ends[-1]:
                self.running[key] = episode
        return [
            {
                "n": step,
                "obs": {"twice": np.int32([2 * step])},
                "terminated": end == "T",
                "truncated": end == "t",
            }
            for step, (_, end) in enumerate(steps, first)
        ]

    def walk(self, anchor, offset, pad):
        """The step at the offset and whether it is real; None if the anchor cannot have that window."""
        episode, step = self.episode_of[anchor], anchor
        for _ in range(abs(offset)):
            index = episode.index(step) + (1 if offset > 0 else -1)
            if index < 0 or (offset > 0 and self.ends[step]):
                return None if index >= 0 and not pad else (step, False)
            if index == len(episode) or episode[index] not in self.stored:
                return (step, False) if pad == "always" else None
            step = episode[index]
        return step, True

    def windows(self, offsets, unit):
        found = {
            anchor: [self.walk(anchor, offset, unit.pad) for offset in offsets] for anchor in self.stored
        }
        return {
            a: steps for a, steps in found.items() if None not in steps and self.counted[a] % unit.stride == 0
        }


def play(url, turns, capacity, check):
    model = Model(capacity)
    with rollstore.open(url, capacity=capacity, on_full="evict") as buffer:
        for steps, doomed, (changed, priority), reads in turns:
            buffer.write(model.write(steps), episode=[key for key, _ in steps], priority=1)
            if doomed in model.stored:
                model.stored.remove(doomed)
                buffer.delete([doomed])
            if changed in model.stored:
                model.priority[changed] = 12.0 * priority  # so that every mean is exact
                buffer.update_priorities([changed], [model.priority[changed]])
            if reads:
                check(buffer, model)
        check(buffer, model)
        with tempfile.TemporaryDirectory() as folder:
            buffer.snapshot(f"{folder}/saved")
            with rollstore.restore(f"{folder}/saved") as restored:
                check(restored, model)


def read_all(buffer, unit, count, strategy="fifo"):
    with pytest.raises((rollstore.WaitTimeoutError, rollstore.ConfigError)):
        buffer.sample(count + 1, strategy=strategy, unit=unit, timeout=0)
    return buffer.sample(count, strategy=strategy, unit=unit, timeout=0) if count else None


def values(windows, part):
    return [[step[part] for step in steps] for steps in windows.values()]


def step_ids(windows):
    return [[step if real else -1 for step, real in steps] for steps in windows.values()]


@pytest.mark.parametrize("url", ["queue://", "sqlite"])
@SEEDED
@given(turns=TURNS, capacity=st.integers(5, 24), unit=SLICES)
def test_slices_match_a_plain_model(url, turns, capacity, unit):
    def check(buffer, model):
        windows = model.windows(range(-unit.burn_in, unit.length), unit)
        if batch := read_all(buffer, unit, len(windows)):
            assert batch.ids.tolist() == list(windows)
            assert batch["n"].tolist() == values(windows, 0)
            assert batch.mask().tolist() == batch.mask("obs").tolist() == values(windows, 1)
            assert batch.step_ids.tolist() == step_ids(windows)
            combine = {"first": lambda each: each[0], "max": max, "mean": np.mean}[unit.priority]
            score = {
                anchor: combine([model.priority[step] for step, real in steps[unit.burn_in :] if real])
                for anchor, steps in windows.items()
            }
            ranked = read_all(buffer, unit, len(windows), HighestPriority()).ids
            assert [score[anchor] for anchor in ranked] == sorted(score.values(), reverse=True)

    with tempfile.TemporaryDirectory() as folder:
        play(f"{folder}/b.db" if url == "sqlite" else url, turns, capacity, check)


@SEEDED
@given(turns=TURNS, capacity=st.integers(5, 24), unit=WINDOWS)
def test_windows_match_a_plain_model(turns, capacity, unit):
    def check(buffer, model):
        own, other = unit.offsets.values()
        windows = model.windows(own if own == other else sorted({*own, *other}), unit)
        if batch := read_all(buffer, unit, len(windows)):
            assert (batch.ids.tolist(), batch.step_ids.tolist()) == (list(windows), step_ids(windows))
            assert set(batch.keys()) == {"n", "obs"}
            for name, found in (("n", batch["n"]), ("obs.twice", batch["obs"]["twice"][..., 0] // 2)):
                expected = {a: [model.walk(a, k, unit.pad) for k in unit.offsets[name]] for a in windows}
                assert (found.tolist(), batch.mask(name).tolist()) == (
                    values(expected, 0),
                    values(expected, 1),
                )

    play("queue://", turns, capacity, check)


class Elsewhere:
    def __init__(self, finished):
        self.finished = finished

    def plan(self):
        return Plan({"n": ["last", *["later"] * 3, *["any"] * 3]}, finished=self.finished)


@SEEDED
@given(turns=TURNS, capacity=st.integers(5, 24), finished=st.booleans())
def test_named_places_reach_every_stored_step_of_the_episode_and_no_other(turns, capacity, finished):
    def check(buffer, model):
        left = {a: [step for step in model.episode_of[a] if step in model.stored] for a in model.stored}
        anchors = [anchor for anchor, steps in left.items() if model.ends[steps[-1]] or not finished]
        if batch := read_all(buffer, Elsewhere(finished), len(anchors)):
            assert batch.ids.tolist() == anchors
            batch = buffer.sample(60 * len(anchors), unit=Elsewhere(finished), seed=0)
            assert (batch["n"] == batch.step_ids).all()
            for anchor in anchors:
                drawn = batch["n"][batch.ids == anchor]
                assert set(drawn[:, 0]) == {left[anchor][-1]}
                assert set(drawn[:, 1:4].flat) == {step for step in left[anchor] if step >= anchor}
                assert set(drawn[:, 4:].flat) == set(left[anchor])

    play("queue://", turns, capacity, check)


@pytest.mark.parametrize("seed", range(3))
def test_episodes_stay_right_through_a_long_run_with_reads_at_any_distance(seed):
    """Long enough for the lists of steps to move, to be given up and to be built again."""
    rng, model = np.random.default_rng(seed), Model(300)
    buffer = rollstore.open(capacity=300, on_full="evict")
    for _ in range(40):
        for _ in range(rng.choice([1, 1, 1, 3, 10, 60])):
            keys = rng.integers(8, size=30) if rng.random() < 0.5 else np.arange(30)
            steps = [(key, "T" if rng.random() < 0.1 else ".") for key in keys.tolist()]
            buffer.write(model.write(steps), episode=keys)
        doomed = rng.choice(model.stored, rng.integers(4)).tolist()
        model.stored = [step for step in model.stored if step not in doomed]
        buffer.delete(doomed)
        lasts = {a: [step for step in model.episode_of[a] if step in model.stored][-1] for a in model.stored}
        found = {
            a: last
            for b in buffer.scan(300, unit=Elsewhere(True))
            for a, last in zip(b.ids, b["n"][:, 0], strict=True)
        }
        assert found == {anchor: last for anchor, last in lasts.items() if model.ends[last]}


@pytest.mark.parametrize("even", [True, False])
def test_long_slices_match_the_model_whether_or_not_the_environments_step_together(even):
    rng, model, unit = np.random.default_rng(0), Model(150), Slices(9, pad=True, burn_in=7, priority="max")
    buffer = rollstore.open(capacity=150, on_full="evict")
    for turn in range(120):
        keys = [key for key in range(3) if even or rng.random() < 0.9] or [0]
        buffer.write(
            model.write([(key, "T" if rng.random() < 0.05 else ".") for key in keys]),
            episode=keys,
            priority=1,
        )
        changed = model.stored[-20 :: rng.integers(1, 4)] if turn % 2 else []
        for step in changed:
            model.priority[step] = float(rng.integers(50))
        buffer.update_priorities(changed, [model.priority[step] for step in changed])
        if turn % 10 == 9:
            buffer.delete([model.stored.pop(rng.integers(len(model.stored)))])
        if turn % 3 == 0 and (windows := model.windows(range(-7, 9), unit)):
            score = {a: max(model.priority[step] for step, _ in steps[7:]) for a, steps in windows.items()}
            ranked = {
                anchor: windows[anchor] for anchor in sorted(windows, key=lambda anchor: -score[anchor])
            }
            assert read_all(buffer, unit, len(ranked), HighestPriority()).step_ids.tolist() == step_ids(
                ranked
            )
