"""Recurrent training, vector environments, scans of units, summaries, and units of one's own."""

import asyncio
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollstore
from rollstore import Batch, ConfigError, RecordError
from rollstore._payloads.memory import MemoryPayloads
from rollstore.units import Episodes, Groups, NStep, Plan, Slices, Window


def episode(length, first=0, ended=True):
    return [
        {
            "n": n,
            "state": np.zeros(2, np.float32),
            "reward": 1.0,
            "terminated": ended and n == first + length - 1,
        }
        for n in range(first, first + length)
    ]


@pytest.fixture
def loads(monkeypatch):
    """How many values of each field are gathered from memory."""
    counts, gather = {}, MemoryPayloads.gather

    def counting(*arguments, **keywords):
        batch = gather(*arguments, **keywords)
        for path in batch.columns:
            counts[path[0]] = counts.get(path[0], 0) + len(batch)
        return batch

    monkeypatch.setattr(MemoryPayloads, "gather", counting)
    return counts


def test_states_and_priorities_go_back_to_the_real_steps(every_storage, opened):
    buffer = opened(rollstore.open(every_storage))
    buffer.write(episode(2) + episode(4, first=2), episode=0)
    batch = buffer.sample(3, strategy="fifo", unit=Slices(3, stride=3, pad=True, burn_in=1))
    assert batch.step_ids.tolist() == [[-1, 0, 1, -1], [-1, 2, 3, 4], [4, 5, -1, -1]]
    assert batch["n"].tolist() == [[0, 0, 1, 1], [2, 2, 3, 4], [4, 5, 5, 5]]
    fresh = np.where(batch.mask(), batch["n"] + 10, np.nan).astype(np.float32)
    assert buffer.update(batch.step_ids, {"state": np.stack([fresh, -fresh], axis=2)}) == 6
    buffer.update_priorities(batch.step_ids, fresh)
    stored = buffer.get(range(6))
    assert stored["state"].tolist() == [[n, -n] for n in range(10, 16)]
    assert stored.priorities.tolist() == list(range(10, 16))
    buffer.update_priorities(batch.step_ids[:, 1:], [7, 8, 9])
    assert buffer.get(range(6)).priorities.tolist() == [7, 7, 8, 8, 8, 9]


@pytest.mark.parametrize("priority", ["max", "mean"])
def test_slices_are_prioritized_before_any_priority_is_written(priority):
    buffer = rollstore.open()
    buffer.write(episode(4), episode=0)
    batch = buffer.sample(9, strategy="prioritized", unit=Slices(3, pad=True, priority=priority))
    assert np.allclose(batch.probabilities, 1 / 4)


def test_values_of_another_shape_than_the_step_ids_change_nothing():
    buffer = rollstore.open()
    buffer.write(episode(4), episode=0)
    ids = buffer.sample(2, strategy="fifo", unit=Slices(3)).step_ids
    with pytest.raises(RecordError, match=r"\[2, 3, \.\.\.\], got shape \(3, 2\)"):
        buffer.update(ids, {"reward": np.zeros((3, 2))})
    with pytest.raises(RecordError, match=r"got shape \(3, 2\)"):
        buffer.update_priorities(ids, np.zeros((3, 2)))
    with pytest.raises(RecordError, match="not finite"):
        buffer.update_priorities(ids, np.full((2, 3), np.nan))
    assert (buffer.get(range(4))["reward"] == 1).all() and (buffer.get(range(4)).priorities == 1).all()
    assert buffer.update(ids, {"note": [["a", "b", "c"], ["b", "c", "d"]]}) == 4
    assert buffer.get(range(4))["note"] == list("abcd")


def test_windows_keep_their_steps_in_parts_pickles_and_mixes():
    buffers = [rollstore.open(seed=0), rollstore.open(seed=0)]
    for first, buffer in zip((0, 10), buffers, strict=True):
        buffer.write(episode(2, first), episode=0)
    mixed, unit = rollstore.mix([(buffer, 1) for buffer in buffers]), Window({"n": [0, 1], "reward": [-1]})
    batch = pickle.loads(pickle.dumps(mixed.sample(4, strategy="fifo", unit=unit)))
    assert batch.mask("n").tolist() == [[True, True], [True, False]] * 2
    assert batch.select([1, 2]).mask("reward").tolist() == [[True], [False]]
    mixed.update_priorities(batch.step_ids[:, 1:], np.where(batch.mask("n"), batch["n"], np.nan))
    assert [buffer.get([0, 1]).priorities.tolist() for buffer in buffers] == [[0, 1], [10, 11]]
    assert [part["n"][:, 0].tolist() for part in mixed.scan(2, unit=unit)] == [[0, 10], [1, 11]]
    assert [part["n"].tolist() for part in mixed.scan(2, unit=Episodes())] == [[0, 1, 10, 11]]


def test_a_window_loads_each_field_only_at_its_offsets(loads):
    buffer = rollstore.open()
    buffer.write([step | {"image": np.zeros((8, 8), np.uint8)} for step in episode(60)], episode=0)
    batch = buffer.sample(3, unit=Window({"image": [0], "n": range(50)}))
    assert (batch["image"].shape, batch["n"].shape) == ((3, 1, 8, 8), (3, 50))
    assert (loads["image"], loads["n"], "state" in loads) == (3, 150, False)


@pytest.mark.parametrize(
    "unit",
    [Slices(3, pad=True), Window({"n": [-2]}), Window({"n": ["later"]}), Window({"n": [2]}, pad="always")],
)
def test_no_window_runs_past_a_flag_of_another_name(unit):
    buffer = rollstore.open()
    buffer.write([{"n": n, "done": n == 1} for n in range(4)], episode=0)
    with pytest.raises(RecordError, match="'done'"):
        list(buffer.scan(4, unit=unit))


def test_episodes_and_groups_are_padded_by_unit():
    buffer = rollstore.open()
    buffer.write(episode(1) + episode(3, first=1), episode=0)
    batch = buffer.sample(2, strategy="fifo", unit=Episodes())
    assert batch.padded("n", -1, by="unit").tolist() == [[0, -1, -1], [1, 2, 3]]
    assert batch.padded("n", side="left", fill=9, by="unit").tolist() == [[9, 9, 0], [1, 2, 3]]
    assert batch.padded("state", by="unit").shape == (2, 3, 2)
    assert batch.mask(by="unit").tolist() == [[True, False, False], [True] * 3]
    assert batch.mask(side="left", by="unit")[0].tolist() == [False, False, True]
    groups = rollstore.open()
    groups.write([{"tokens": np.arange(1, n + 1)} for n in (1, 2, 1)], group=["a", "a", "b"])
    batch = groups.take(2, unit=Groups())
    assert batch.padded("tokens", by="unit").tolist() == [[[1, 0], [1, 2]], [[1, 0], [0, 0]]]
    assert batch.mask("tokens").tolist() == [[True, False], [True, True], [True, False]]


def test_a_scan_gives_every_unit_once_and_changes_nothing(every_storage, opened):
    buffer = opened(rollstore.open(every_storage, seed=0, indexed=["n"]))
    buffer.write(episode(3) + episode(1, 3) + episode(2, 4) + episode(3, 6, ended=False), episode=0)

    def scanned(unit, **options):
        return [batch["n"].tolist() for batch in buffer.scan(2, unit=unit, **options)]

    assert scanned(Episodes()) == [[0, 1, 2, 3], [4, 5]]
    assert scanned("episodes", drop_last=True) == [[0, 1, 2, 3]]
    assert scanned(Episodes(), offset=1) == scanned(Episodes(), where={"n": {">": 2}}) == [[3, 4, 5]]
    assert scanned(Episodes(), shard=(1, 2)) == [[3]]
    assert scanned(Slices(2)) == [[[0, 1], [1, 2]], [[4, 5], [6, 7]], [[7, 8]]]
    assert scanned(NStep(3, 1.0), fields=["n"]) == [[0, 1], [2, 3], [4, 5], [6]]
    assert scanned(Groups(), offset=6) == [[6, 7], [8]]
    batches = list(buffer.scan(2, unit=Slices(2, stride=2, pad="always"), shuffle=True, epochs=2))
    steps = np.concatenate([batch["n"][batch.mask()] for batch in batches])
    assert sorted(steps) == sorted([*range(9)] * 2) and steps[:9].tolist() != steps[9:].tolist()
    assert not buffer.get(range(9)).uses.any()


def test_a_scan_fills_its_batches_when_units_break_meanwhile():
    buffer = rollstore.open()
    buffer.write([step for first in range(0, 12, 2) for step in episode(2, first)], episode=0)
    scan = buffer.scan(2, unit=Episodes())
    next(scan)
    buffer.delete([5])
    assert [batch["n"].tolist() for batch in scan] == [[6, 7, 8, 9], [10, 11]]


class Gain:
    """The step, and how far `n` moves from it to some later one."""

    def __init__(self, scale=1):
        self.scale = scale

    def plan(self):
        return Plan(extra={"n": ["later"]})

    def assemble(self, batch, extra, rng):
        return batch.with_columns(
            gain=(extra["n"][:, 0] - batch["n"]) * self.scale, noise=rng.random(len(batch))
        )


class UnitPlugin:
    def rollstore_units(self):
        return {"gain": Gain}


def test_a_plugin_adds_a_unit_by_name(storage, opened):
    buffer = opened(rollstore.open(storage, hooks=[UnitPlugin()], seed=0))
    buffer.write(episode(3), episode=0)
    batch = buffer.sample(200, unit={"class": "gain", "args": {"scale": 10}})
    assert set(batch.keys()) == {"n", "state", "reward", "terminated", "gain", "noise"}
    assert set(zip(batch["n"], batch["gain"], strict=True)) == {
        (n, 10 * k) for n in range(3) for k in range(3 - n)
    }
    assert (batch.step_ids == batch.ids).all()
    whole, resumed = (list(buffer.scan(1, unit="gain", epochs=2, offset=offset)) for offset in (0, 4))
    assert [batch["noise"][0] for batch in whole[4:]] == [batch["noise"][0] for batch in resumed]
    assert len({batch["noise"][0] for batch in whole}) == 6


def test_a_lease_whose_unit_fails_is_given_back():
    class Returns:
        fails = True

        def plan(self):
            return Plan(whole="episodes")

        def assemble(self, batch, extra, rng):
            if self.fails:
                raise ZeroDivisionError
            return batch.with_columns(left=batch["reward"][::-1].cumsum()[::-1])

    buffer, unit = rollstore.open(), Returns()
    buffer.write(episode(3), episode=0)
    with pytest.raises(ZeroDivisionError):
        buffer.take(1, unit=unit)
    unit.fails = False
    assert buffer.take(1, unit=unit, timeout=0)["left"].tolist() == [3, 2, 1]
    assert not len(buffer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Window({"obs": 0}), "list of offsets"),
        (lambda: Window({"obs": []}), "list of offsets"),
        (lambda: Window({"obs": [0.5]}), "list of offsets"),
        (lambda: Window({"obs": ["soon"]}), "'later'"),
        (lambda: Window(["obs"]), "maps fields"),
        (lambda: Window({"obs": [0], "obs.image": [1]}), "part of it"),
        (lambda: Slices(2, stride=0), "stride"),
        (lambda: Slices(2, pad="yes"), "pad"),
        (lambda: Slices(2, priority="sum"), "priority"),
        (lambda: Slices(2**40, pad=True), "list of offsets"),
        (lambda: "windows", "did you mean 'window'"),
        (
            lambda: type("Own", (), {"plan": lambda _: Plan(whole="episodes", stride=2)}),
            "cannot also have stride",
        ),
        (lambda: type("Own", (), {"plan": lambda _: Plan([1, 2], gamma=0.9)}), r"range\(n\)"),
        (lambda: type("Own", (), {"plan": lambda _: None}), "must return"),
    ],
)
def test_bad_units_are_refused_with_the_reason(make, message):
    with pytest.raises(ConfigError, match=message) as caught:
        rollstore.open().sample(1, unit=make(), timeout=0)
    assert len(str(caught.value)) < 300


def test_a_block_is_its_steps_in_order_of_time(storage, opened):
    buffer = opened(rollstore.open(storage))
    n, ends = np.arange(12).reshape(4, 3), np.zeros((4, 3), bool)
    ends[1, 0] = ends[3] = True
    for part in (slice(0, 3), slice(3, 4)):
        block = {"n": n[part], "obs": {"wide": np.stack([n[part]] * 2, axis=2)}, "terminated": ends[part]}
        buffer.write(Batch.from_block(block, episode=["a", ("b", 1), 7]))
    batch = buffer.take(4, unit=Episodes(), timeout=0)
    assert [unit["n"].tolist() for unit in batch.units()] == [[0, 3], [1, 4, 7, 10], [2, 5, 8, 11], [6, 9]]
    assert (batch.ids == batch["n"]).all() and (batch["obs.wide"] == batch["n"][:, None]).all()


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"obs": np.zeros((4, 3)), "reward": np.zeros((3, 4))}, None, r"'reward'.*\[4, 3, \.\.\.\]"),
        ({"reward": np.zeros(4)}, None, "only one axis"),
        ({"obs": np.zeros((4, 3))}, [0, 1], "each of the 3 environments"),
        ({"obs": np.zeros((4, 3))}, [0, 1, 1], "a key of its own"),
        ({"obs": np.zeros((2, 2)), "text": [["a", "b"], ["c"]]}, None, "'text'"),
    ],
)
def test_a_bad_block_is_refused(columns, keys, message):
    with pytest.raises(RecordError, match=message):
        Batch.from_block(columns, keys)


@pytest.mark.parametrize("key", [7, "worker", (0, "cat")])
def test_one_key_cannot_join_the_environments_of_a_block(key):
    buffer, n = rollstore.open(), np.arange(6).reshape(3, 2)
    with pytest.raises(RecordError, match="join the environments"):
        buffer.write(Batch.from_block({"n": n}), episode=key)
    buffer.write(Batch.from_block({"n": n[:, :1]}), episode=key)
    buffer.write(Batch.from_block({"n": n[:1] + 6}), episode=[key, "other"])
    assert next(buffer.scan(9, unit=Slices(4)))["n"].tolist() == [[0, 2, 4, 6]] and len(buffer) == 5


def test_padding_is_ignored_in_flat_step_ids_too(storage, opened):
    buffer = opened(rollstore.open(storage, fields={"n": "int64"}))
    buffer.write(episode(2), episode=0)
    buffer.sample(1, strategy="prioritized")
    ids = next(buffer.scan(1, unit=Slices(4, pad=True))).step_ids.ravel()
    buffer.update_priorities(ids, [2, 3, np.nan, -1])
    assert buffer.update(ids, {"n": [7, 8, np.nan, 0.5]}) == 2
    stored = next(buffer.scan(2))
    assert stored.priorities.tolist() == [2, 3] and stored["n"].tolist() == [7, 8]
    with pytest.raises(RecordError, match="record 2: the priority nan"):
        buffer.update_priorities(ids[::-1], [0, 0, np.nan, 1])


def test_tuples_are_episode_keys(every_storage, opened):
    buffer = opened(rollstore.open(every_storage))
    with buffer.writer() as writer:
        writer.write({"n": 0}, episode=(np.int64(0), "red"))
        writer.write([{"n": 1}, {"n": 2}, {"n": 3}], episode=[(0, "blue"), (0, "red"), "(0, 'red')"])
        writer.write([{"n": 4}, {"n": 5, "terminated": True}], episode=(0, "red"))
    assert buffer.take(1, unit=Episodes())["n"].tolist() == [0, 2, 4, 5]
    with pytest.raises(RecordError, match="each part of an episode key"):
        buffer.write({"n": 6}, episode=(0, 1.5))


def test_a_tuple_with_a_key_for_each_record_means_what_it_did(caplog):
    buffer = rollstore.open()
    buffer.write([{"n": 0}, {"n": 1}], episode=(0, 1))
    buffer.write([{"n": 2}, {"n": 3}], episode=[(0,), (1,)])
    assert not caplog.records
    with caplog.at_level(logging.WARNING):
        buffer.write([{"n": 4}, {"n": 5}], episode=(1, "a"))
    assert "If it is one key" in caplog.text
    assert buffer.get(range(6)).episodes.tolist() == [0, 1, 0, 1, 1, 5]


def test_clear_removes_everything_and_a_rollout_starts_anew(storage, opened):
    buffer = opened(rollstore.open(storage, required_fields=["n"]))
    buffer.write([*episode(3, ended=False), {"other": 1}], episode=[0, 0, 0, None])
    buffer.lease(1)
    assert (buffer.clear(), len(buffer), len(buffer.set_aside()), buffer.clear()) == (4, 0, 0, 0)
    assert buffer.write(episode(3, first=3, ended=False), episode=0).tolist() == [4, 5, 6]
    (batch,) = buffer.scan(8, unit=Slices(2, stride=2, pad="always"))
    assert batch.step_ids.tolist() == [[4, 5], [6, -1]] and batch.episodes.tolist() == [0, 0]


CHANGES = st.lists(
    st.tuples(st.sampled_from(["write", "write", "update", "delete", "fail", "requeue"]), st.integers(0, 30)),
    max_size=25,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(changes=CHANGES)
def test_a_summary_is_that_of_a_scan_after_every_change(changes):
    rng = np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollstore._engine.summaries._BLOCK", 4)
        buffer = rollstore.open(capacity=14, on_full="evict", max_deliveries=1, indexed=["odd"])
        for change, number in changes:
            if change == "write":
                buffer.write([{"x": 1e9 + rng.random(2), "odd": k % 2} for k in range(number % 5 + 1)])
            elif change == "update":
                buffer.update([number], {"x": 1e9 + rng.random((1, 2)), "odd": [number % 2]})
            elif change == "fail":
                with pytest.raises(ZeroDivisionError), buffer.lease(1, partial=True, timeout=0):
                    raise ZeroDivisionError
            else:
                getattr(buffer, change)([number])
            for where in (None, {"odd": 1}):
                found, x = buffer.summary("x", where=where), [b["x"] for b in buffer.scan(99, where=where)]
                assert found.pop("count") == sum(map(len, x))
                for name, values in found.items():
                    expected = getattr(x[0], name)(axis=0) if x else np.nan
                    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-5)


def test_a_summary_loads_only_its_field_and_only_where_the_buffer_changed(loads):
    buffer = rollstore.open()
    buffer.write(Batch({"x": np.arange(10_000), "other": np.zeros(10_000)}))
    buffer.summary("x")["mean"] += 1
    assert loads == {"x": 10_000}
    buffer.write({"x": 10_000, "other": 0.0})
    assert buffer.summary("x")["mean"] == 5000
    assert loads == {"x": 10_000 + 10_001 - 2 * 4096}


def test_a_summary_skips_gaps_and_names_what_it_cannot_sum_up(storage, opened):
    buffer = opened(rollstore.open(storage))
    buffer.write(
        [
            {"obs": {"x": [1, 2]}, "text": "a", "tokens": [1]},
            {"obs": {"x": [3, 6]}, "tokens": [1, 2]},
            {"y": 1},
        ]
    )
    found = {name: np.asarray(values).tolist() for name, values in buffer.summary("obs.x").items()}
    assert found == {"count": 2, "mean": [2, 4], "std": [1, 2], "min": [1, 2], "max": [3, 6]}
    for field, message in (("obs", r"'obs\.x'"), ("text", "real numbers"), ("tokens", "one shape")):
        with pytest.raises(RecordError, match=message):
            buffer.summary(field)
    with pytest.raises(KeyError, match="no stored record"):
        buffer.summary("ops")


def test_all_of_it_is_there_for_asyncio(tmp_path):
    async def main():
        async with await rollstore.open_async(tmp_path / "b.db") as buffer:
            await buffer.write(episode(3), episode=("env", 0))
            assert "gain" in await buffer.sample(2, unit=Gain())
            assert [b.step_ids.tolist() async for b in buffer.scan(4, unit=Slices(2, 2, True))] == [
                [[0, 1], [2, -1]]
            ]
            assert ((await buffer.summary("n"))["max"], await buffer.clear()) == (2, 3)

    asyncio.run(main())


def test_a_write_of_many_environments_that_waits_for_room_survives_a_snapshot(tmp_path):
    buffer, keys = rollstore.open(capacity=3000), np.arange(3000)
    buffer.write(Batch({"n": keys}), episode=keys)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(buffer.write, Batch({"n": keys + 3000}), episode=keys, timeout=30)
        while not buffer.stats()["waiting_writes"]:
            assert not waiting.done()
        buffer.snapshot(tmp_path / "saved")
        buffer.take(3000)
        assert (buffer.get(waiting.result()).episodes == keys).all()
    assert len(rollstore.restore(tmp_path / "saved")) == 3000
