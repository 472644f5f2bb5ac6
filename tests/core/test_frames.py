"""What `frames` and `compress` save, and what they do with bad settings and bad bytes."""

import sqlite3
import tracemalloc

import lz4.block
import numpy as np
import pytest
import zstandard

import rollstore
from rollstore import Chunk, ConfigError, CorruptionError
from rollstore._engine.repacking import Repacking
from rollstore._format.compression import decompressed
from rollstore._format.packed import REFERENCE, Packed
from rollstore._format.row_checksums import digest
from rollstore._payloads import frame_pool
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, Column, objects
from rollstore._records.frames import Form, Framed
from rollstore.units import Window
from tests.core.test_row_reads import Watch
from tests.core.test_updates import run
from tests.support.helpers import assert_same, open_as

FRAME = 84 * 84


def steps(count, environments=1, axis=0, colours=256):
    """The environments take turns."""
    length = count // environments
    frames = np.random.default_rng(0).integers(0, colours, (environments, length + 4, 84, 84), np.uint8)
    return [
        {"obs": np.stack(own[t : t + 4], axis), "next_obs": np.stack(own[t + 1 : t + 5], axis), "reward": 1.0}
        for t in range(length)
        for own in frames
    ]


def stored_bytes(buffer):
    replica = buffer._handle.engine.replica
    if not replica.does_io:
        return replica.payloads._framed.frame_bytes
    keys = list(replica.state.chunks.bytes_by_key())
    return sum(len(chunk.to_bytes(key)) for key, chunk in zip(keys, replica.backend.load(keys), strict=True))


@pytest.mark.parametrize(("environments", "axis"), [(1, 0), (4, -1), (16, 0)])
def test_a_step_takes_little_more_than_one_frame(open_buffer, environments, axis):
    buffer, written = open_buffer(frames={"obs": axis}), steps(512, environments, axis)
    with buffer.writer(max_age=60) as writer:
        for step in written:
            writer.write(step)
    assert stored_bytes(buffer) < 1.5 * FRAME * 512
    assert_same(buffer.take(512).records(), written)


@pytest.mark.parametrize("api", ["sync", "async"])
@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
def test_every_backend_gives_back_what_was_written(every_storage, opened, api, compress):
    written = [step | {"state": np.zeros(5000), "images": [step["obs"][0], b"png" * 99]} for step in steps(6)]
    settings = {"frames": {"obs": 0, "images": None}, "compress": compress, "cache_bytes": 0}
    buffer = opened(open_as(api, every_storage, **settings))
    buffer.write(written)
    buffer.update([2], {"obs": [written[0]["obs"]]})
    written[2]["obs"] = written[0]["obs"]
    assert_same(buffer.get([2]).records(), [written[2]])
    assert_same(buffer.take(6).records(), written)


@pytest.mark.parametrize("wrap", [lambda image: image, lambda image: [{"image": image}], np.ndarray.tobytes])
def test_eight_rollouts_store_their_image_once(open_buffer, wrap):
    buffer, rng, total = open_buffer(frames={"prompt": None}), np.random.default_rng(0), 0
    for prompt in range(20):
        image = rng.integers(0, 256, (300 + prompt, 300, 3), np.uint8)
        rollouts = [{"prompt": wrap(image.copy()), "tokens": np.arange(10 + n)} for n in range(8)]
        ids, total = buffer.write(rollouts, group=prompt, group_size=8), total + image.nbytes
        assert_same(buffer.get(ids).records(), rollouts)
    assert total < stored_bytes(buffer) < 1.02 * total


@pytest.mark.parametrize("compress", ["lz4", "zstd"])
def test_compress_alone_shrinks_any_large_array(open_buffer, compress):
    buffer = open_buffer(compress=compress)
    written = [{"depth": np.full((100, 100), n, np.float32), "mask": np.ones(2000 + n)} for n in range(20)]
    buffer.write(written)
    assert stored_bytes(buffer) < buffer.stats()["bytes"] / 20
    assert_same(buffer.take(20).records(), written)


def test_frames_with_one_digest_stay_apart(open_buffer, monkeypatch):
    monkeypatch.setattr(frame_pool, "xxh3_64_intdigest", lambda frame: 7)
    buffer, written = open_buffer(frames={"obs": 0}, capacity=4, on_full="evict"), steps(10)
    for step in written:
        buffer.write(step)
    assert_same(buffer.take(4).records(), written[-4:])


def test_the_frames_of_evicted_steps_are_used_again(opened):
    buffer = opened(rollstore.open("queue://", frames={"obs": 0}, capacity=10, on_full="evict"))
    for step in steps(200):
        buffer.write(step)
    (pool,) = buffer._handle.engine.replica.payloads._framed._arrays.values()
    assert len(pool.holder.rows) <= 20


def test_the_cache_counts_a_shared_frame_once(open_sqlite):
    buffer = open_sqlite(frames={"obs": 0}, cache_bytes=6_000_000, seed=0)
    buffer.write(steps(400))  # 22 MB before sharing
    for _ in range(20):
        buffer.sample(32)
    watch = Watch(buffer)
    buffer.sample(32)
    assert watch.bytes == 0
    buffer.delete(range(400))
    assert buffer._handle.engine.replica.payloads._room.left == 6_000_000


def test_frames_that_are_left_out_are_not_read(open_sqlite):
    buffer = open_sqlite(frames={"obs": 0})
    buffer.write(steps(100))
    watch = Watch(buffer)
    buffer.update(range(50), {"reward": [2.0] * 50})
    assert buffer.take(100, fields=["reward"])["reward"].tolist() == [2] * 50 + [1] * 50
    assert watch.bytes < 30_000


def test_a_window_of_one_image_and_many_actions_reads_one_image(open_sqlite):
    buffer = open_sqlite(frames={"obs": 0}, cache_bytes=0, seed=0)
    written = [step | {"action": n, "terminated": n == 299} for n, step in enumerate(steps(300))]
    buffer.write(written, episode=0)
    watch = Watch(buffer)
    batch = buffer.sample(4, unit=Window({"obs": [0], "action": range(50)}))
    assert_same(list(batch["obs"][:, 0]), [written[n]["obs"] for n in batch.ids])
    assert not watch.loads and watch.bytes < 4 * 2 * written[0]["obs"].nbytes


def test_repacking_and_snapshots_keep_frames_shared(open_sqlite, tmp_path, opened, monkeypatch):
    monkeypatch.setattr(Repacking, "spare_bytes", 10_000)
    buffer, written = open_sqlite(frames={"obs": 0}), steps(300)
    buffer.write(written)
    kept = [n for n in range(300) if n % 30 < 10]
    buffer.delete(sorted(set(range(300)) - set(kept)))
    buffer.snapshot(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 1.5 * FRAME * 100
    for each in (buffer, opened(rollstore.restore(tmp_path / "saved", tmp_path / "other.db"))):
        assert stored_bytes(each) < 1.7 * FRAME * 100
        assert_same(each.get(kept).records(), [written[n] for n in kept])


def test_a_damaged_chunk_costs_only_its_own_records(tmp_path, opened):
    path, written = tmp_path / "a.db", steps(30, colours=2)
    with rollstore.open(path, frames={"obs": 0}, compress="lz4") as buffer:
        for start in (0, 10, 20):
            buffer.write(written[start : start + 10])
    assert run("verify", path).exit_code == 0
    with sqlite3.connect(path) as database, database.blobopen("rollstore_chunks", "data", 2) as blob:
        blob[-100] ^= 1
    database.close()
    assert run("verify", path, "--salvage", tmp_path / "b.db").exit_code == 1
    restored = opened(rollstore.open(tmp_path / "b.db"))
    assert_same(restored.take(20).records(), written[:10] + written[20:])


@pytest.mark.parametrize(
    "settings",
    [{"frames": ["obs"]}, {"frames": {"obs": "first"}}, {"frames": {"obs": 0.5}}, {"compress": "gzip"}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        rollstore.open("queue://", **settings)


def test_an_unknown_method_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match="lz4"):
        rollstore.open("queue://", compress="gzip")


def test_the_frame_array_also_grows_where_its_map_cannot_move():
    holder, frames = frame_pool.FrameArray(3000), [bytes([n]) * 3000 for n in range(20)]
    for number, frame in enumerate(frames):
        view = holder.rows[:]
        holder.put(number, frame)
    assert [row.tobytes() for row in holder.rows[:20]] == frames and view[0, 0] == 0


def test_either_setting_needs_format_2(open_buffer):
    assert open_buffer(compress="lz4")._handle.engine.replica.state.format == 2


ZEROS = bytes(50 << 20)


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"\1" + lz4.block.compress(ZEROS, store_size=False),
        lambda: b"\1" + lz4.block.compress(bytes(99), store_size=False),
        lambda: b"\2" + zstandard.compress(ZEROS),
        lambda: b"\2" + zstandard.ZstdCompressor(write_content_size=False).compress(ZEROS),
        # It claims 100 bytes, in a header for one segment, and goes on with the blocks of many more.
        lambda: (
            b"\2\x28\xb5\x2f\xfd\x20\x64"
            + zstandard.ZstdCompressor(write_content_size=False).compress(ZEROS)[6:]
        ),
        lambda: b"\2junk",
        lambda: b"\0" + bytes(101),
        lambda: b"\7" + bytes(100),
        lambda: b"",
    ],
)
def test_a_frame_never_expands_past_its_size(make):
    stored = make()
    tracemalloc.start()
    try:
        with pytest.raises(CorruptionError, match="frame is malformed"):
            decompressed(stored, 100)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("form", "count"),
    [
        (Form("|u1", (2**40,), None), 1),
        (Form("|u1", (2**27,), None), 3),  # each is within the bound, but not all together
        (Form("|u1", (-5, -20), None), 1),
        (Form("|u1", (1, 100), 2), 1),
        (Form("|u1", (2, 50), 0), 1),
        (Form("|O", (100,), None), 1),
        (Form("|u1", (99,), None), 1),
        (Form("str", (100,), None), 1),
    ],
)
def test_a_chunk_that_claims_wrong_sizes_is_refused(form, count, listed):
    frame = b"\0" + b"\xff" * 100
    references = np.array([[[0, len(frame), digest(frame)]]] * count, REFERENCE)
    column = (
        objects((Framed(form, own) for own in references), count) if listed else Column(ARRAY, references)
    )
    content = Packed(ColumnSet({("obs",): column}, count), {} if listed else {("obs",): form}, frame)
    with pytest.raises(CorruptionError, match="malformed"):
        Chunk.from_bytes("key", Chunk(content).to_bytes("key")).records()
