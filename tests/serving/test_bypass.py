"""Large payloads go round the server."""

import contextlib
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import rollstore
from rollstore._service import bypass, messages, record_bytes, shared_memory
from rollstore._service.shared_memory import SharedMemory
from rollstore.units import NStep
from tests.serving.tools import LossyProxy, RawClient, check_heavy, heavy, shared_bytes
from tests.support.helpers import assert_same, eventually, in_thread, step

MB = 1 << 20


@pytest.fixture
def counted(place):
    """Puts a proxy that counts bytes before a server."""
    with contextlib.ExitStack() as stack:
        yield lambda url, odds=0: stack.enter_context(contextlib.closing(LossyProxy(place, url, odds)))


def test_payloads_do_not_pass_through_the_socket(server, counted, open_at):
    proxy = counted(server.url)
    writer, reader = open_at(proxy.url), open_at(proxy.url)
    for start in range(0, 24, 8):
        writer.write([heavy(n) for n in range(start, start + 8)])
    writer.write(heavy(24, size=10))
    assert check_heavy(reader.take(12)) == list(range(12))
    some = reader.take(13, strategy="lifo", fields=["n", "pixels"])
    assert [(r["n"], r["pixels"][-1], len(r)) for r in some.records()] == [
        (n, n, 2) for n in range(24, 11, -1)
    ]
    assert proxy.bytes < 50_000


def test_without_the_bypass_they_do(memory_server, counted, open_at):
    buffer = open_at((proxy := counted(memory_server.url)).url, options={"bypass": False})
    buffer.write(heavy(0))
    assert check_heavy(buffer.take(1)) == [0] and proxy.bytes > 400_000


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
def test_clients_that_reach_the_storage_use_it(kind, new_storage, serve, counted, open_at, monkeypatch):
    monkeypatch.setattr(SharedMemory, "of_server", lambda name: open("/proc/elsewhere"))  # noqa: SIM115
    storage = new_storage(kind)
    proxy = counted(serve(storage).url, odds=0.2)
    buffer = open_at(proxy.url, name=storage["name"])
    for start in range(0, 48, 8):
        assert buffer.write([heavy(n) for n in range(start, start + 8)], key=start)[0] == start
    assert buffer.write([heavy(n) for n in range(8)], key=0)[0] == 0
    buffer.update([9], {"tokens": [np.arange(9 % 7 + 1)]})
    assert [n for _ in range(4) for n in check_heavy(buffer.take(12))] == list(range(48))
    assert proxy.bytes < 100_000
    buffer.compact()
    with contextlib.closing(open_at(storage, name=storage["name"])._handle.engine.replica.backend) as backend:
        assert len(backend.chunk_keys()) == 1  # the checkpoint


def test_a_storage_that_is_out_of_reach_is_done_without(sqlite_server, open_at, tmp_path, caplog):
    buffer = open_at(sqlite_server.url, options={"storage": str(tmp_path / "absent.db")})
    buffer.write([heavy(n) for n in range(16)])
    assert check_heavy(buffer.take(8)) + check_heavy(buffer.take(8)) == list(range(16))
    assert caplog.text.count("its storage is out of reach") == 1


def test_all_calls_work_on_records_in_shared_memory(memory_server, open_at, tmp_path):
    records = [step(n, terminated=n == 7) | heavy(n) for n in range(8)]
    found = []
    for buffer in (open_at(memory_server.url, indexed=["tokens"]), rollstore.open(indexed=["tokens"])):
        buffer.write(records[:4], episode=0)
        buffer.write(records[4:], episode=0)
        buffer.update([1, 5], {"reward": [7.0, 9.0], "note": ["a", "b"]})
        buffer.delete([0])
        buffer.snapshot(tmp_path / "saved")
        batches = [
            buffer.sample(16, seed=1),
            buffer.sample(8, unit=NStep(3, 0.5), seed=2),
            buffer.sample(4, where={"tokens": {">": 4}}, fields=["tokens"], seed=3),
            buffer.get([5, 2, 2]),
            *buffer.scan(5),
            rollstore.restore(tmp_path / "saved").take(7),
        ]
        buffer.reconfigure(max_uses=1, frames={"pixels": None})
        buffer.write(records[:2])
        found.append([batch.records() for batch in [*batches, buffer.sample(9, strategy="fifo")]])
    np.testing.assert_equal(*found)


def test_records_that_gain_fields_stay_in_shared_memory(memory_server, counted, open_at):
    buffer = open_at((proxy := counted(memory_server.url)).url)
    ids = buffer.write([heavy(n) for n in range(8)])
    buffer.update(ids, {"reward": np.zeros(8)})
    buffer.update(ids[2:5], {"reward": [2.0, 3.0, 4.0], "logprobs": [np.ones(n) for n in (2, 3, 4)]})
    batch = buffer.take(8)
    assert check_heavy(batch) == list(range(8)) and batch["reward"].tolist() == [0, 0, 2, 3, 4, 0, 0, 0]
    assert [len(each.get("logprobs", ())) for each in batch.records()] == [0, 0, 2, 3, 4, 0, 0, 0]
    assert proxy.bytes < 50_000


@pytest.mark.parametrize("seed", range(5))
def test_updates_of_records_in_shared_memory_give_what_they_do_without_a_server(seed, memory_server, open_at):
    found = []
    for buffer in (
        open_at(memory_server.url, capacity=12, on_full="evict"),
        rollstore.open(capacity=12, on_full="evict"),
    ):
        rng, seen, live = np.random.default_rng(seed), [], []
        for turn in range(40):
            if turn % 4 == 0:
                extras = [{}, {}, {"reward": 1.0}, {"info": {"a": 1}}]
                records = [heavy(turn + n) | extras[rng.integers(4)] for n in range(rng.integers(1, 6))]
                live = [*live, *buffer.write(records).tolist()][-12:]
            name = ["reward", "logprobs", "info", "tokens"][rng.integers(4)]
            values = [float(turn), np.arange(turn), {"b": turn}, None, "text"]
            ids = rng.choice(live, 3)
            buffer.update(ids, {name: [values[rng.integers(5)] for _ in ids]})
            batches = [buffer.sample(6, seed=turn), buffer.sample(6, seed=turn, fields=["n", name])]
            seen.append([buffer.stats()["bytes"], *(batch.records() for batch in batches)])
        found.append(seen)
    np.testing.assert_equal(*found)


def test_writes_that_wait_for_room_keep_their_payloads(memory_server, open_at):
    reader = open_at(memory_server.url, capacity=2)
    writer = open_at(memory_server.url)
    writes = [in_thread(writer.write, [heavy(n), heavy(n + 1)]) for n in range(0, 12, 2)]
    eventually(lambda: reader.stats()["waiting_writes"] == 5)
    with pytest.raises(rollstore.WaitTimeoutError):
        writer.write(heavy(99), timeout=0.01)
    assert sorted(n for _ in writes for n in check_heavy(reader.take(2, timeout=30))) == list(range(12))


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_reader_never_gets_a_slot_that_was_used_again(moment, memory_server, open_at, monkeypatch):
    reader = open_at(memory_server.url, capacity=2, on_full="evict")
    writer = open_at(memory_server.url)
    writer.write([heavy(0), heavy(1)])
    owner, name = (bypass, "copy_out") if moment == "before" else (record_bytes, "unpack")
    original = getattr(owner, name)

    def overtaken(*args):
        if name == "unpack" and len(args) == 1:  # that of a message
            return original(*args)
        monkeypatch.setattr(owner, name, original)
        for start in (2, 4, 6):
            writer.write([heavy(start), heavy(start + 1)])
        return original(*args)

    monkeypatch.setattr(owner, name, overtaken)
    batch = reader.sample(2, strategy="fifo")
    assert check_heavy(batch) == batch.ids.tolist() == [6, 7]


def test_a_paused_writer_cannot_harm_the_records_of_others(memory_server, open_at):
    with contextlib.closing(RawClient(memory_server.url, "paused")) as paused:
        slot = paused.ask(messages.TakeSlot(200_500)).value
        paused.ask(messages.Forget(paused.handle))
        buffer = open_at(memory_server.url, name="paused")
        for n in range(4):
            buffer.write(heavy(n))
        memory = SharedMemory.of_server(buffer._handle.engine.connection.welcome.memory)
        memory.write(slot, [b"\xff" * 200_500], 200_500)
        assert check_heavy(buffer.take(4)) == [0, 1, 2, 3]


def test_slots_are_used_again_and_a_few_survivors_do_not_keep_them(serve, open_at):
    server = serve()
    buffer = open_at(server.url)
    for _ in range(60):
        ids = buffer.write([heavy(n) for n in range(20)])
        buffer.delete(ids[1:])
    assert shared_bytes(server.pid) < 100 * MB  # of 240 MB written
    assert check_heavy(buffer.take(60)) == [0] * 60


def test_memory_that_is_full_is_reported_and_done_without(memory_server, open_at, monkeypatch, caplog):
    buffer = open_at(memory_server.url)
    buffer.write(heavy(0))
    monkeypatch.setattr(shared_memory, "_POPULATE_WRITE", -1)
    buffer.write(heavy(1))
    monkeypatch.setattr(shared_memory.os, "pwritev", lambda *_: 1)
    buffer.write(heavy(2))
    buffer.write(heavy(3))
    assert check_heavy(buffer.take(4)) == [0, 1, 2, 3]
    assert caplog.text.count("will pass through the server, as shared memory failed") == 1


def test_it_needs_no_room_in_dev_shm_and_leaves_nothing_there():
    program = """
import os, rollstore
from tests.serving.tools import check_heavy, heavy, shared_bytes
with rollstore.serve() as server, rollstore.open(server.url) as buffer:
    buffer.write([heavy(n) for n in range(50)])
    assert shared_bytes(server.pid) > 10_000_000 and check_heavy(buffer.take(50)) == list(range(50))
    os.kill(server.pid, 9)
assert not os.listdir("/dev/shm")
"""
    in_container = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"',
        "-",
    ]
    if subprocess.run(["sh", "-c", '"$@"', "-", *in_container, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot have a mount namespace")
    subprocess.run(
        [*in_container, sys.executable, "-c", program], check=True, cwd=os.path.dirname(__file__) + "/../.."
    )


@pytest.mark.parametrize("bypasses", [True, False])
def test_large_arrays_of_any_layout_arrive_as_they_were(bypasses, client):
    image = np.arange(60_000).reshape(200, 100, 3)
    kinds = [
        image[::-1],
        image.T,
        image.astype(">i4"),
        image.astype(ml_dtypes.bfloat16),
        image.astype("M8[s]"),
    ]
    records = [
        {str(index): np.roll(kind, n) if n else kind for index, kind in enumerate(kinds)} for n in range(3)
    ]
    buffer = client(options={"bypass": bypasses}, fields={"declared": "float32[*]"})
    buffer.write(records := [record | {"declared": np.ones(20_000, np.float32)} for record in records])
    batch = buffer.take(3)
    assert_same(batch.records(), records)
    assert (batch["1"].shape, type(batch["declared"])) == ((3, 3, 100, 200), list)
