"""Records that change, and reads that choose."""

import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

import rollstore
from rollstore import Batch
from rollstore._cli import build_app
from rollstore._engine import describing, snapshots
from rollstore._engine.repacking import Repacking
from rollstore.units import Groups, NStep, Slices
from rollstore_backends.sqlite import SQLiteBackend
from tests.support.helpers import Clock, assert_same, numbered, numbers, open_as, step


def everything(buffer, **read):
    return [record for batch in buffer.scan(99, **read) for record in batch.records()]


def test_an_update_adds_and_replaces_fields_on_every_backend(every_storage, opened):
    buffer = opened(rollstore.open(every_storage))
    ids = buffer.write([{"n": n, "state": np.zeros(2, "f"), "info": {"a": 1, "b": 2}} for n in range(4)])
    buffer.sample(9)  # fills the cache
    buffer.delete([3])
    assert (
        buffer.update([2, 0, 2, 3, 99], {"state": np.arange(15.0).reshape(5, 3), "text": list("abcde")}) == 2
    )
    assert buffer.update([0], {"info": {"c": [None]}, "text": ["longer"]}) == 1
    expected = [
        {"n": 0, "state": np.array([3.0, 4, 5]), "info": {"c": None}, "text": "longer"},
        {"n": 1, "state": np.zeros(2, "f"), "info": {"a": 1, "b": 2}},
        {"n": 2, "state": np.array([6.0, 7, 8]), "info": {"a": 1, "b": 2}, "text": "c"},
    ]
    readers = [buffer] if buffer.sharing == "private" else [buffer, opened(rollstore.open(every_storage))]
    for reader in readers:
        buffer.compact()
        assert_same(reader.get(ids[::-1]).records(), expected[::-1])
        assert_same(reader.sample(3, strategy="fifo").records(), expected)
        assert reader.stats()["bytes"] == (8 + 24 + 6) + (8 + 8 + 16) + (8 + 24 + 16 + 1)
    assert_same(buffer.take(3).records(), expected)
    assert buffer.stats()["bytes"] == 0


@pytest.mark.parametrize("compacted", [False, True])
def test_a_handle_with_a_cache_sees_the_updates_of_another(open_sqlite, compacted):
    sampler, updater = open_sqlite(), open_sqlite()
    updater._handle.engine.replica.compaction.least_entries = 1 if compacted else 1000
    ids = sampler.write(numbered(0, 1))
    for value in range(1, 4):
        sampler.update(ids, {"n": [-value, -value]})
        assert numbers(sampler.sample(2, strategy="fifo")) == [-value, -value]
        for _ in range(3):
            updater.update([1], {"n": [value]})
        assert numbers(sampler.sample(2, strategy="fifo")) == [-value, value]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"reward": [1.0]}, "2 ids need as many values"),
        ({"reward": 1.0}, "one value for each record"),
        ({}, "at least one field"),
        ([{"reward": 1.0}] * 2, "columns by name"),
        ({"terminated": [True, True]}, "end flag"),
        ({"reward": [1.0, "high"]}, "expected float32"),
        ({"n": [5, None]}, "required"),
        ({"x": [1, object()]}, "cannot be stored"),
        ({"x": [b"", bytes(95)]}, "record 1.*record_bytes"),
        ({"a": [1, 1], "b": [1, 1], "c": [1, 1]}, "limits.fields"),
        ({"info.a": [1, 1]}, "all of 'info'"),
        (Batch.from_records([{"x": 1}, {}]), "a value for each id"),
    ],
)
def test_a_bad_update_changes_nothing_and_leaves_the_lease_held(open_buffer, columns, message):
    limits = {"record_bytes": 100, "fields": 4}
    buffer = open_buffer(fields={"reward": "float32"}, required_fields=["n"], limits=limits)
    records = [{"n": n, "info": {"a": 0}} for n in range(2)]
    ids, lease = buffer.write(records), buffer.lease(2)
    for call in (lambda update: buffer.update(ids, update), lease.ack, lease.requeue):
        with pytest.raises(rollstore.RecordError, match=message):
            call(update=columns)
    assert everything(buffer) == records
    lease.requeue(update={"reward": [1, 2]})
    assert_same(buffer.take(2, timeout=0)["reward"], np.float32([1, 2]))


def test_an_update_never_waits_for_room_but_holds_back_writes(open_buffer):
    buffer = open_buffer(max_bytes=100)
    assert buffer.update(buffer.write(numbered(0)), {"x": [bytes(500)]}) == 1
    with pytest.raises(rollstore.WaitTimeoutError):
        buffer.write({"n": 1}, timeout=0)


@pytest.mark.parametrize("api", ["sync", "async"])
def test_a_trainer_waits_for_the_reward_that_a_scorer_adds(storage, opened, api):
    settings = {
        "subscriptions": ["scorer", "trainer"],
        "wait_for": {"trainer": ["reward"]},
        "indexed": ["task"],
    }
    queue = opened(open_as(api, storage, **settings))
    queue.write(
        [{"task": task, "text": str(n)} for n, task in enumerate(["math", "math", "code"])], group=[0, 0, 1]
    )
    first = queue.lease(1, subscription="scorer", fields=["text"])
    assert first.batch.records() == [{"text": "0"}]
    first.ack(update={"reward": [1.0]})
    with pytest.raises(rollstore.WaitTimeoutError, match="2 records wait for fields"):
        queue.take(1, subscription="trainer", unit=Groups(), timeout=0)
    queue.lease(2, subscription="scorer").ack(update={"reward": [0.0, 0.5]})
    for task, rewards in [("code", [0.5]), ("math", [1.0, 0.0])]:
        batch = queue.take(1, subscription="trainer", unit=Groups(), where={"task": task}, timeout=0)
        assert batch["reward"].tolist() == rewards
    assert len(queue) == 0


def test_a_lost_lease_updates_nothing(open_buffer):
    buffer = open_buffer()
    buffer.write({"n": 0})
    lease = buffer.lease(1)
    buffer.rewind()
    for settle in (lease.ack, lease.requeue):
        with pytest.raises(rollstore.LeaseLostError):
            settle(update={"n": [1]})
    assert everything(buffer) == numbered(0)


def test_waiting_records_delay_the_end_and_are_set_aside_if_nobody_supplies_the_field(storage):
    clock = Clock()
    settings = {
        "subscriptions": ["scorer", "default"],
        "wait_for": {"default": ["reward"]},
        "max_deliveries": 1,
    }
    with clock.open(storage, **settings) as queue:
        with queue.writer() as writer:
            writer.write(numbered(0, 1, 2))
        with pytest.raises(ZeroDivisionError), queue.lease(1, subscription="scorer"):
            raise ZeroDivisionError
        assert numbers(queue.set_aside()) == [0] and len(queue) == 2
        ids = queue.take(2, subscription="scorer").ids
        clock.now = 29
        queue.update(ids[:1], {"reward": [1.0]})
        clock.now = 58
        with pytest.raises(rollstore.WaitTimeoutError):
            queue.take(2, timeout=0)
        clock.now = 60
        assert numbers(queue.take(2, timeout=0)) == [1]
        with pytest.raises(rollstore.EndOfStream):
            queue.take(1, timeout=0)
        queue.update([2], {"reward": [0.0]})
        assert queue.requeue([2]) == 1 and numbers(queue.take(1, timeout=0)) == [2]


VALUES = [
    1,
    2.5,
    np.float32(0.7),
    True,
    "math",
    np.arange(3),
    [1],
    2**60 + 1,
    2**60,
    None,
    float("nan"),
    {"a": 1},
]


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (1, [0, 3, 6]),
        (0.7, [2]),
        (np.float32(0.7), [2]),
        ({">=": 0.7, "<": 3}, [0, 1, 2, 3, 6]),
        ({">": 0.7, "<=": 3}, [0, 1, 3, 5, 6]),
        ("math", [4]),
        (["math", 2.5, "code"], [1, 4]),
        ([], []),
        (2**60 + 1, [7]),
        ({"!=": [1, "math"]}, [1, 2, 5, 7, 8]),
    ],
)
def test_where_chooses_by_value_and_by_length(open_buffer, condition, expected, later):
    buffer = open_buffer(indexed=[] if later else ["info.x"])
    for number, value in enumerate(VALUES):
        buffer.write({"n": number, "info": {"x": value}})
    buffer.write({"n": 99})
    buffer.reconfigure(indexed=["info.x"])
    where = {"info.x": condition}
    assert [record["n"] for record in everything(buffer, where=where)] == expected
    assert numbers(buffer.take(99, where=where, partial=True, timeout=0)) == expected
    assert len(buffer) == len(VALUES) + 1 - len(expected)


@pytest.mark.parametrize(
    "where", [{"n": 1}, {"x": {"~": 1}}, {"x": {">": "a"}}, {"x": None}, "x > 1", {"_version": "a"}]
)
def test_a_filter_that_cannot_be_meant_is_refused(open_buffer, where):
    buffer = open_buffer(indexed=["x"])
    for read in (buffer.sample, buffer.take, lambda n, **read: next(buffer.scan(n, where=where))):
        with pytest.raises(rollstore.ConfigError, match="where"):
            read(1, where=where, timeout=0)


def test_where_follows_updates_and_metadata(open_buffer):
    buffer = open_buffer(indexed=["x"], seed=0)
    buffer.write([{"n": n, "x": 0} for n in range(4)], version=[1, 5, 5, None], priority=1)

    def drawn(**where):
        batch = buffer.sample(200, where=where)
        assert batch.probabilities[0] == 1 / len(set(numbers(batch)))
        return sorted(set(numbers(batch)))

    assert (drawn(x=0), drawn(_version={">": 1}), drawn(_priority=1)) == ([0, 1, 2, 3], [1, 2], [0, 1, 2, 3])
    buffer.update([1], {"x": [7]})
    buffer.update_priorities([2], [3])
    assert (drawn(x=0), drawn(x=0, _version=5), drawn(_priority=1)) == ([0, 2, 3], [2], [0, 1, 3])


def test_a_reader_with_a_filter_skips_only_its_own_stale_records(open_buffer):
    queue = open_buffer(indexed=["task"])
    queue.write([{"n": n, "task": "ab"[n % 2]} for n in range(4)], version=[0, 0, 5, 5])
    assert numbers(queue.take(1, where={"task": "a"}, min_version=3)) == [2]
    assert numbers(queue.take(2, timeout=0)) == [1, 3]


def test_a_group_matches_if_all_its_members_do_and_a_window_if_its_anchor_does(open_buffer):
    buffer = open_buffer(indexed=["reward"])
    buffer.write([step(n, reward=n % 3) for n in range(4)], group=[0, 1, 1, 0], episode=0)
    where = {"reward": {"<": 2}}
    assert buffer.sample(1, strategy="lifo", unit=Groups(), where=where).ids.tolist() == [0, 3]
    assert buffer.sample(1, strategy="lifo", unit=Slices(2), where=where)["reward"].tolist() == [[1, 2]]


def test_a_writer_that_missed_the_new_settings_is_indexed_all_the_same(open_sqlite):
    writer, reader = open_sqlite(), open_sqlite()
    reader.reconfigure(indexed=["n"])
    writer.write({"n": 1})
    reader.reconfigure(indexed=["n", "x"])
    writer.update([0], {"x": [2]})
    assert numbers(reader.take(1, where={"n": 1, "x": 2}, timeout=0)) == [1]


def test_indexing_that_was_cut_short_is_finished_by_the_next_reader(open_sqlite, monkeypatch):
    first = open_sqlite()
    first.write(numbered(*range(5)))
    monkeypatch.setattr(describing, "_RECORDS_PER_ENTRY", 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(describing, "notes_on", lambda *_: 1 / 0)
        first.reconfigure(indexed=["n"], wait_for={"default": ["n"]})
    assert numbers(open_sqlite().take(3, where={"n": {">": 1}}, timeout=0)) == [2, 3, 4]


def test_fields_gives_just_those_with_every_unit(open_buffer):
    buffer = open_buffer()
    buffer.write([step(n) | {"info": {"a": n, "b": 0}} for n in range(3)], episode=0)
    fields = ["info.a", "next_obs", "absent"]
    assert_same(buffer.get([1], fields).records(), [{"next_obs": np.float32([1.5]), "info": {"a": 1}}])
    (window,) = buffer.sample(1, unit=NStep(3, 0.5), fields=fields).records()
    assert_same(window, {"info": {"a": 0}, "next_obs": np.float32([2.5]), "discount": np.float64(0.125)})
    assert buffer.sample(1, unit=Slices(3), fields="reward").keys() == ["reward"]
    assert (len(batch := buffer.take(2, fields=[])), batch.keys()) == (2, [])


def test_views_mix_in_exact_shares_and_pickle(open_sqlite):
    buffer = open_sqlite(indexed=["task", "n"])
    buffer.write([{"task": "ab"[n % 2], "n": n, "other": 0} for n in range(8)])
    views = [buffer.view(fields=["n"], where={"task": task}) for task in "ab"]
    mixed = pickle.loads(
        pickle.dumps(rollstore.mix([(views[0], 1), (views[1], 3)]).view(where={"n": {"<": 2}}))
    )
    batch = mixed.sample(8)
    assert (batch.keys(), numbers(batch)) == (["n"], [0] * 2 + [1] * 6)
    mixed.update_priorities(batch.ids[-1:], [5])
    assert buffer.get([0, 1]).priorities.tolist() == [1, 5]
    assert everything(views[1], fields=["other"], where={"n": {">": 6}}) == [{"other": 0}]


class Counting(SQLiteBackend):
    loaded = stored = 0

    def load(self, keys):
        chunks = super().load(keys)
        Counting.loaded += sum(len(chunk.to_bytes("")) for chunk in chunks if chunk)
        return chunks

    def load_ranges(self, ranges):
        found = super().load_ranges(ranges)
        Counting.loaded += sum(map(len, found.values()))
        return found

    def append_after(self, known, header, chunks, limit):
        Counting.stored += len(header) + sum(len(chunk.to_bytes("")) for chunk in chunks.values())
        return super().append_after(known, header, chunks, limit)


def frames(count):
    pixels = np.arange(count, dtype="u1")[:, None] + np.zeros((count, 20_000), "u1")
    return Batch({"obs": pixels, "n": np.arange(count), "next_obs": pixels + 1})


def test_heavy_fields_are_neither_read_nor_written_again_when_left_out(tmp_path, opened, monkeypatch):
    settings, written = {"path": tmp_path / "a.db", "storage_type": f"{__name__}:Counting"}, frames(40)
    buffer = opened(rollstore.open(settings))
    buffer.write(written)
    buffer.snapshot(tmp_path / "saved")
    for each in (buffer, opened(rollstore.restore(tmp_path / "saved", settings, name="restored"))):
        monkeypatch.setattr(Counting, "loaded", 0)
        monkeypatch.setattr(Counting, "stored", 0)
        each.update(range(40), {"reward": np.ones(40)})
        assert everything(each, fields=["n", "reward"]) == [{"n": n, "reward": 1} for n in range(40)]
        assert Counting.loaded + Counting.stored < 5000
        each.get([0], fields=["obs"])
        assert Counting.loaded < 300_000
        assert next(each.scan(40)).keys() == ["obs", "n", "next_obs", "reward"]
        assert_same(each.sample(40, strategy="fifo", fields=written.keys()).records(), written.records())


def test_the_space_of_replaced_values_is_freed(every_storage, opened, monkeypatch):
    monkeypatch.setattr(Repacking, "spare_bytes", 10_000)
    buffer, rng, expected = (
        opened(rollstore.open(every_storage)),
        np.random.default_rng(0),
        np.zeros((100, 60)),
    )
    buffer.write(Batch({"state": expected, "n": np.arange(100)}))
    for turn in range(1, 41):
        ids = rng.choice(100, 40, replace=False)
        expected[ids] = turn
        buffer.update(ids, {"state": expected[ids]})
    buffer.compact()
    backend = buffer._handle.engine.replica.backend
    stored = sum(len(chunk.to_bytes("")) for chunk in backend.load(backend.chunk_keys()) if chunk)
    assert stored < 3 * expected.nbytes + 20_000
    assert_same(next(buffer.scan(100))["state"], expected)


def test_a_snapshot_has_the_updates_that_came_while_it_was_saved(open_buffer, tmp_path, monkeypatch, opened):
    buffer, write_records, turns = open_buffer(indexed=["n"]), snapshots.write_records, []
    buffer.write(numbered(*range(9)))

    def update_meanwhile(*arguments):
        write_records(*arguments)
        if len(turns) < 3:
            turns.append(buffer.update([1, 7], {"n": [100 + len(turns)] * 2}))

    monkeypatch.setattr(snapshots, "_PART_RECORDS", 3)
    monkeypatch.setattr(snapshots, "write_records", update_meanwhile)
    buffer.snapshot(tmp_path / "saved")
    for target in ("queue://", tmp_path / "restored.db"):
        restored = opened(rollstore.restore(tmp_path / "saved", target))
        assert numbers(next(restored.scan(9))) == [0, 102, 2, 3, 4, 5, 6, 102, 8]
        assert restored.take(2, where={"n": 102}).ids.tolist() == [1, 7]


def run(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        ("UPDATE rollstore_chunks SET data = 'x' WHERE chunk LIKE '%-4-0'", [(0, 5), (2, None), (3, None)]),
        (
            "UPDATE rollstore_log SET header = x'00' WHERE position = 3",
            [(0, 5), (1, 6), (2, None), (3, None)],
        ),
    ],
    ids=["an update's chunk", "a write's entry"],
)
def test_verify_and_salvage_see_updates_and_heavy_fields(tmp_path, opened, damage, expected):
    import sqlite3

    with rollstore.open(tmp_path / "a.db", indexed=["reward"]) as buffer:
        buffer.write(frames(4).select([0, 1]))
        buffer.write(frames(4).select([2, 3]))
        buffer.update([1], {"reward": [6]})
        buffer.update([0], {"reward": [5]})
    assert run("verify", tmp_path / "a.db").exit_code == 0
    with sqlite3.connect(tmp_path / "a.db") as database:
        assert database.execute(damage.replace("'x'", "x'00'")).rowcount == 1
    database.close()
    assert run("verify", tmp_path / "a.db", "--salvage", tmp_path / "b.db").exit_code == 1
    saved = opened(rollstore.open(tmp_path / "b.db"))
    assert [(record["n"], record.get("reward")) for record in everything(saved)] == expected
    assert all((record["obs"] == record["n"]).all() and len(record["obs"]) for record in everything(saved))
    assert numbers(saved.sample(1, where={"reward": 5})) == [0]


def salvaged(tmp_path, table, column, holding):
    """Damages the last row of the table that holds these bytes."""
    import json
    import sqlite3

    with sqlite3.connect(tmp_path / "a.db") as database:
        rows = database.execute(f"SELECT {column} FROM {table}").fetchall()
        found = [data for (data,) in rows if holding in data][-1]
        database.execute(f"UPDATE {table} SET {column} = x'00' WHERE {column} = ?", [found])
    database.close()
    report = json.loads(run("verify", tmp_path / "a.db", "--salvage", tmp_path / "b.db", "--json").output)
    return rollstore.open(tmp_path / "b.db"), report["salvage"]["without_a_field"]


@pytest.mark.parametrize("place", [("rollstore_chunks", "data"), ("rollstore_log", "header")])
def test_salvage_sets_aside_what_lost_only_a_field(tmp_path, opened, place):
    with rollstore.open(tmp_path / "a.db", indexed=["n"]) as buffer:
        buffer.write([{"n": n, "score": 0} for n in range(3)])
        buffer.update([0, 1], {"score": [1, 1]})
        buffer.update([0, 1], {"score": [2, 2]})
        buffer.write({"n": 3})
    saved, incomplete = salvaged(tmp_path, *place, b"score")
    assert (opened(saved).set_aside().records(), incomplete) == (numbered(0, 1), 2)
    assert everything(saved) == [{"n": 2, "score": 0}, {"n": 3}]
    saved.requeue([0, 1])
    assert saved.stats()["bytes"] == 40 and numbers(saved.take(2, where={"n": [1, 3]})) == [1, 3]


def test_salvage_keeps_records_whose_heavy_field_is_damaged(tmp_path, opened):
    with rollstore.open(tmp_path / "a.db") as buffer:
        buffer.write(frames(4).select([0, 1]))
        buffer.write(frames(4).select([2, 3]))
        buffer.lease(3)
        saved, incomplete = salvaged(tmp_path, "rollstore_chunks", "data", bytes([4] * 99))
    aside = opened(saved).set_aside()
    assert (numbers(aside), aside.keys()) == ([2, 3], ["obs", "n"])
    assert (incomplete, [record["obs"].max() for record in everything(saved)]) == (2, [0, 1])


def test_salvage_does_not_apply_the_update_of_a_lost_lease(tmp_path, opened):
    with rollstore.open(tmp_path / "a.db") as buffer:
        buffer.write({"score": 0})
        buffer.mark("damage")
        lease = buffer.lease(1)
        buffer.rewind()
        with pytest.raises(rollstore.LeaseLostError):
            lease.ack(update={"score": [7]})
    saved, incomplete = salvaged(tmp_path, "rollstore_log", "header", b"damage")
    assert (everything(opened(saved)), incomplete) == ([{"score": 0}], 0)


def test_a_scan_leaves_out_what_has_stopped_matching(open_buffer):
    buffer = open_buffer(indexed=["solved"])
    buffer.write([{"n": n, "solved": False} for n in range(3)])
    passes = buffer.scan(3, where={"solved": False}, epochs=2, fields=np.array("n"))
    assert numbers(next(passes)) == [0, 1, 2]
    buffer.update([1], {"solved": [True]})
    assert numbers(next(passes)) == [0, 2]


def test_an_update_cannot_make_an_indexed_name_ambiguous(open_buffer):
    buffer = open_buffer(indexed=["s.r"])
    buffer.update(buffer.write({"n": 0}), {"s.r": [1]})
    with pytest.raises(rollstore.RecordError, match="ambiguous"):
        buffer.update([0], {"s": {"r": [5]}})
    with pytest.raises(rollstore.ConfigError, match="indexed cannot be"):
        buffer.reconfigure(indexed=["\ud800"])


def test_export_query_and_report_see_updates(tmp_path):
    with rollstore.open(path := tmp_path / "a.jsonl") as buffer:
        buffer.update(buffer.write([{"reward": 1.0}]), {"reward": [4321.0]})
    assert run("export", path, tmp_path / "out.jsonl").exit_code == 0
    assert run("report", path, "-o", tmp_path / "report.html").exit_code == 0
    shown = [(tmp_path / name).read_text().replace(",", "") for name in ("out.jsonl", "report.html")]
    assert all(
        "4321" in text for text in (*shown, run("query", path, "SELECT reward FROM records", "--json").output)
    )
    assert "4321" not in path.read_text()


def test_a_stream_that_ends_again_gives_waiting_records_their_full_time(storage):
    clock = Clock()
    with clock.open(storage, wait_for={"default": ["reward"]}) as queue:
        with queue.writer() as writer:
            writer.write(numbered(0))
        clock.now = 29
        with queue.writer() as writer:
            writer.write(numbered(1))
        clock.now = 31
        with pytest.raises(rollstore.WaitTimeoutError):
            queue.take(1, timeout=0)
        clock.now = 60
        with pytest.raises(rollstore.EndOfStream):
            queue.take(1, timeout=0)
        assert numbers(queue.set_aside()) == [0, 1]
