"""Servers that stop, storage that is slow, and many clients at once."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

import rollstore
from rollstore import BackendError
from rollstore._selection.pickers import OldestFirst
from rollstore._selection.read import Read
from rollstore._service.messages import ReadCall
from rollstore_backends.sqlite import SQLiteBackend
from tests.serving.tools import RawClient, check_heavy, encoded, heavy, shared_bytes, write_call
from tests.support.helpers import eventually, in_thread, numbers


class Watched(SQLiteBackend):
    """It notes the size of each group, and hangs or fails while a file says so."""

    def _obey(self):
        while Path(f"{self._file}.hang-{self.name}").exists():
            Path(f"{self._file}.is-hanging").touch()
            time.sleep(0.01)
        if Path(f"{self._file}.fail").exists():
            raise OSError("the disk is gone")

    def _rows(self, chunks):
        self._obey()
        return super()._rows(chunks)

    def append_many(self, known, entries, limit):
        with open(f"{self._file}.groups", "a") as groups:
            print(len(entries), file=groups)
        return super().append_many(known, entries, limit)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    file = tmp_path_factory.mktemp("watched") / "buffer.db"
    with rollstore.serve(file, storage_type="tests.serving.test_faults:Watched") as server:
        yield server, lambda suffix: Path(f"{file}.{suffix}")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_clients_ride_out_a_restart_with_their_leases(ending, serve, open_at, place, tmp_path):
    first = serve(tmp_path / "buffer.db", listen=place)
    reader, writer = open_at(place, capacity=4), open_at(place)
    writer.acquire()
    writer.write([heavy(n) for n in range(4)])
    lease = reader.lease(2)
    waiting_write, waiting_read = in_thread(writer.write, heavy(4)), in_thread(open_at(place).take, 3)
    eventually(lambda: reader.stats()["waiting_writes"] == 1)
    os.kill(first.pid, ending)
    assert first._child.wait(30) == (0 if ending == signal.SIGTERM else -ending)
    acknowledged = in_thread(lease.ack)
    serve(tmp_path / "buffer.db", listen=place)
    acknowledged.result(60)
    assert (waiting_write.result(60).tolist(), check_heavy(waiting_read.result(60))) == ([4], [2, 3, 4])
    assert (writer.release(), reader.stats()["totals"]["written"], len(reader)) == (0, 5, 0)


def test_clients_of_a_buffer_in_memory_are_told_that_its_records_are_lost(serve, open_at, place):
    first, before = serve(listen=place), shared_bytes(os.getpid())
    early, late = open_at(place), open_at(place)
    early.write([heavy(0), heavy(1)])
    assert shared_bytes(os.getpid()) > before + 300_000
    waiting = in_thread(early.take, 3)
    os.kill(first.pid, signal.SIGKILL)
    with pytest.raises(BackendError, match="are lost"):
        waiting.result(60)
    eventually(lambda: shared_bytes(os.getpid()) <= before, 10)
    serve(listen=place)
    newcomer = open_at(place)
    newcomer.write({"n": 9})
    with pytest.raises(BackendError, match="are lost"):
        late.take(1)
    assert numbers(newcomer.take(1)) == [9]


def test_a_slow_storage_call_stalls_no_other_buffer(watched, open_at):
    server, file = watched
    slow, other = open_at(server.url, name="slow"), open_at(server.url)
    file("hang-slow").touch()
    try:
        write = in_thread(slow.write, {"n": 0})
        eventually(file("is-hanging").exists)
        other.write({"n": 1})
        assert (numbers(open_at(server.url).take(1)), write.done()) == ([1], False)
    finally:
        file("hang-slow").unlink()
    assert write.result(60).tolist() == [0]


@pytest.mark.parametrize("fails", [False, True])
def test_appends_that_arrive_together_share_a_commit_and_its_fate(fails, watched, open_at):
    (server, file), name = watched, f"together-{fails}"
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(RawClient(server.url, name))) for _ in range(8)]
        file("groups").write_text("")
        if fails:
            file("fail").touch()
            stack.callback(file("fail").unlink)
        os.kill(server.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        for n, raw in enumerate(clients):
            raw.send(encoded(raw.request(write_call({"n": n})._replace(key=n))))
        os.kill(server.pid, signal.SIGCONT)
        replies = [raw.reply() for raw in clients]
    assert set(file("groups").read_text().split()) == {"8"}
    buffer = open_at(server.url, name=name)
    if fails:
        assert all(isinstance(reply.error, BackendError) for reply in replies) and len(buffer) == 0
    else:
        assert numbers(buffer.get([reply.value[0] for reply in replies])) == list(range(8))


@pytest.mark.parametrize("patience", [0, 0.4])
def test_readers_are_served_in_the_order_in_which_they_began_to_wait(patience, client):
    writer, takes = client(), []
    for reader in [client() for _ in range(5)]:
        takes.append(in_thread(reader.take, 1, timeout=60))
        eventually(lambda reader=reader: not reader._handle.engine.connection.transport._idle)
        time.sleep(0.03)
        len(writer)
    time.sleep(patience)  # after which the server asks whether a reader is still there
    for n, take in enumerate(takes):
        writer.write({"n": n})
        assert numbers(take.result(30)) == [n]


def test_a_reader_that_is_paused_while_it_waits_keeps_no_record_from_others(server, open_at):
    with contextlib.closing(RawClient(server.url, "paused reader")) as paused:
        paused.send(encoded(paused.request(ReadCall(Read(1, OldestFirst(), subscription="default"), 60, 0))))
        buffer = open_at(server.url, name="paused reader")
        time.sleep(0.5)
        buffer.write({"n": 0})
        assert numbers(buffer.take(1, timeout=20)) == [0]  # well before a lease would expire


def test_a_waiting_client_sees_what_a_direct_handle_writes(serve, open_at, tmp_path):
    served = open_at(serve(tmp_path / "buffer.db").url)
    taken = in_thread(served.take, 1, timeout=8)
    time.sleep(0.1)
    open_at(tmp_path / "buffer.db").write({"n": 0})
    assert numbers(taken.result(5)) == [0]
