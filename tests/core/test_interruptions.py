"""A signal may arrive at any point of any call. Here real ones do, at each line in turn."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import rollstore
from rollstore._base import signals
from tests.support.helpers import in_thread, numbered, numbers

CORE = os.path.dirname(rollstore.__file__)


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


class SignalAt:
    """Sends a signal when the core starts its n-th function, which is where Python looks for signals."""

    def __init__(self, point, number):
        self._left, self._number = point, number
        self.sent = False

    def _step(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(CORE):
            self._left -= 1
            if self._left < 0:
                self.sent = True
                sys.setprofile(None)
                signal.raise_signal(self._number)

    def __enter__(self):
        sys.setprofile(self._step)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)


def points(number):
    """Until a call has ended before its signal came."""
    for point in itertools.count():
        yield (at := SignalAt(point, number))
        if not at.sent:
            assert point > 2
            return


@pytest.mark.parametrize("method", ["lease", "take"])
def test_ctrl_c_in_a_read_strands_and_loses_nothing(open_buffer, method):
    buffer, got, written = open_buffer(), [], 0
    with handling(signal.SIGINT, signal.default_int_handler):
        for at in points(signal.SIGINT):
            buffer.write(numbered(written, written + 1))
            written, result = written + 2, None
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    at.__enter__()
                    result = getattr(buffer, method)(2, timeout=0)
                finally:
                    sys.setprofile(None)
                time.sleep(0)
                assert not at.sent, "the interruption was swallowed"
            if method == "lease" and result is not None:
                result.ack()
                result = result.batch
            got += [] if result is None else numbers(result)
            assert in_thread(buffer.stats).result(30)["subscriptions"]["default"]["leased"] == 0
    assert got + numbers(buffer.take(written, partial=True, timeout=0)) == list(range(written))


def test_ctrl_c_in_reserve_holds_no_room(open_buffer):
    buffer = open_buffer(capacity=10)
    with handling(signal.SIGINT, signal.default_int_handler):
        for at in points(signal.SIGINT):
            with contextlib.suppress(KeyboardInterrupt):
                with at:
                    room = buffer.reserve(2)
                room.release()
            assert buffer.stats()["reserved"] == 0


@pytest.mark.parametrize("call", ["write", "sample", "plain sample", "update_priorities", "writer"])
def test_a_handler_may_save_a_snapshot_and_write_in_the_middle_of_any_call(open_buffer, tmp_path, call):
    buffer, handled = open_buffer(capacity=40, on_full="evict"), []

    def write(count=1):
        value = np.full(3, len(expected) + 1000 * len(handled))
        ids = buffer.write({"x": value} if count == 1 else [{"x": value}] * count)
        expected.update(dict.fromkeys(ids.tolist(), value[0]))

    def through_a_writer():
        with buffer.writer(max_age=600) as writer:
            writer.write({"x": np.full(3, -1)})

    def check(batch):
        assert batch["x"].tolist() == [[expected.get(each, -1)] * 3 for each in batch.ids.tolist()]

    def handler(*_):
        handled.append(True)
        buffer.snapshot(tmp_path / "saved")
        write(2)

    calls = {
        "write": write,
        "sample": lambda: check(buffer.sample(4, strategy="prioritized")),
        "plain sample": lambda: len(buffer) and check(buffer.sample(30)),
        "update_priorities": lambda: buffer.update_priorities([0], [2.0]),
        "writer": through_a_writer,
    }
    expected = {}
    buffer.acquire()
    with handling(signal.SIGTERM, handler):
        for turn, at in enumerate(points(signal.SIGTERM)):
            write()
            with at:
                calls[call]()
            assert len(handled) == turn + at.sent
            check(next(buffer.scan(99)))
    assert len(rollstore.restore(tmp_path / "saved")) > 0


def test_ctrl_c_in_a_writers_block_gives_its_registration_back(open_buffer):
    buffer = open_buffer()
    buffer.acquire()
    with handling(signal.SIGINT, signal.default_int_handler):
        for at in points(signal.SIGINT):
            with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as block:
                writer = buffer.writer(max_age=600)
                block.push(writer)
                with at:
                    writer.__enter__().write({"n": 0})
                    writer.flush()
            assert buffer.stats()["writers"] == 1


def test_a_second_ctrl_c_gets_through_a_storage_that_hangs(open_sqlite, monkeypatch):
    buffer = open_sqlite()
    monkeypatch.setattr(signals, "_SECONDS_BEFORE_FORCE", 0.01)

    def hanging(*_):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.05)
        threading.Event().wait()

    with handling(signal.SIGINT, signal.default_int_handler):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(buffer._handle.engine.replica.backend, "headers", hanging)
            len(buffer)
        assert in_thread(buffer.write, {"n": 0}).result(30).tolist() == [0]


@pytest.mark.parametrize("turns", range(6))
def test_a_writer_that_is_cancelled_in_its_exit_stores_its_records_and_releases(storage, turns):
    async def main():
        async with rollstore.open_async(storage) as buffer:

            async def produce():
                async with buffer.writer(max_age=600) as writer:
                    await writer.write({"n": 0})
                    await writer._lock.acquire()  # as the flush by age does
                    asyncio.get_running_loop().call_later(0.001 * turns, writer._lock.release)
                    leaving.set()

            leaving = asyncio.Event()
            task = asyncio.create_task(produce())
            await leaving.wait()
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            stats = await buffer.stats()
            assert (stats["writers"], stats["size"], task.cancelled()) == (0, 1, True)

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["nothing", "flush", "exit"])
def test_a_writer_that_is_inherited_through_fork_stores_each_record_once(open_sqlite, ending):
    buffer = open_sqlite()
    with buffer.writer(max_age=600) as writer:
        writer.write({"n": 0})

        def child():
            writer.write({"n": 1})
            {"nothing": int, "flush": writer.flush, "exit": lambda: writer.__exit__(None, None, None)}[
                ending
            ]()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert (process.exitcode, buffer.stats()["writers"]) == (0, 1)
    assert sorted(numbers(buffer.take(9))) == [0, 1]
