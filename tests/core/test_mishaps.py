"""Interrupts, races and failures of the storage in the middle of a call."""

import asyncio
import os
import signal

import numpy as np
import pytest

import rollstore
from rollstore._engine import uploading
from rollstore._payloads import pools
from rollstore.units import Episodes, Groups, NStep, Slices
from tests.support.helpers import eventually, in_thread, numbered, numbers, step, until_waiting


@pytest.fixture
def failing(monkeypatch):
    """Makes a handle's appends fail while `failing.on`, before or after they land."""
    monkeypatch.setattr("rollstore._storage.caller.RETRY_SECONDS", 0)

    def failing(buffer, lands):
        backend = buffer._handle.engine.replica.backend
        real = backend.append_and_read

        def append_and_read(*arguments):
            if failing.on and failing.spare <= 0:
                if lands:
                    real(*arguments)
                raise OSError("down")
            failing.spare -= 1
            return real(*arguments)

        monkeypatch.setattr(backend, "append_and_read", append_and_read)

    failing.on, failing.spare = True, 0
    return failing


def test_parked_write_learns_its_outcome_across_its_own_checkpoint(open_sqlite, monkeypatch):
    writer, reader = open_sqlite(capacity=1), open_sqlite()
    writer.write({"n": 0})
    compaction = writer._handle.engine.replica.compaction
    due = iter([True])
    monkeypatch.setattr(compaction, "is_due", lambda *_: next(due, False))
    monkeypatch.setattr(compaction, "drop_all", lambda: reader.take(1))
    assert in_thread(writer.write, {"n": 1}).result(30).tolist() == [1]


@pytest.mark.parametrize("lands", [False, True])
def test_take_whose_ack_fails_loses_and_strands_nothing(open_sqlite, failing, lands):
    buffer, other = open_sqlite(), open_sqlite()
    buffer.write({"n": 0})
    failing(buffer, lands)
    failing.spare = 1
    assert numbers(buffer.take(1)) == [0]
    failing.on = False
    eventually(lambda: not other.stats()["subscriptions"]["default"]["leased"])
    assert len(other) == (0 if lands else 1)


def test_failed_acquire_does_not_end_the_stream(open_sqlite, failing):
    buffer, other = open_sqlite(), open_sqlite()
    failing(buffer, lands=True)
    with pytest.raises(rollstore.BackendError):
        buffer.acquire()
    failing.on = False
    eventually(lambda: other.stats()["writers"] == 0)
    assert other.stats()["stream"] == "open"


def test_flush_that_failed_after_landing_is_not_stored_twice(open_sqlite, failing):
    buffer = open_sqlite()
    with buffer.writer(max_age=600) as writer:
        writer.write({"n": 0})
        writer.write({"n": 1})
        failing(buffer, lands=True)
        with pytest.raises(rollstore.BackendError):
            writer.flush()
        failing.on = False
        writer.write({"n": 2})
    assert numbers(buffer.take(9)) == [0, 1, 2]


def test_hopeless_write_at_exit_spares_those_behind_it(open_buffer):
    buffer = open_buffer()
    buffer.write({"n": 0}, group="a", group_size=2)
    with pytest.raises(rollstore.RecordError, match="group_size"), buffer.writer(max_age=600) as writer:
        writer.write({"n": 1}, group="a", group_size=3)
        writer.write({"n": 2})
    assert numbers(buffer.take(9)) == [2]


def test_producer_that_is_blocked_in_a_writer_can_be_cancelled(caplog):
    async def main():
        buffer = await rollstore.open_async(capacity=1)

        async def produce():
            async with buffer.writer(max_records=2) as writer:
                for number in range(9):
                    await writer.write({"n": number})

        producer = asyncio.create_task(produce())
        await asyncio.sleep(0.01)
        producer.cancel()
        await asyncio.wait([producer], timeout=30)
        assert producer.cancelled() and (await buffer.stats())["stream"] == "ended"

    asyncio.run(main())
    assert "unstored" in caplog.text


def test_ctrl_c_waits_until_a_buffer_in_memory_is_whole(monkeypatch, tmp_path):
    buffer, put = rollstore.open(), pools.Pools.put
    buffer.write({"n": 0})

    def interrupted_put(*arguments):
        monkeypatch.undo()
        os.kill(os.getpid(), signal.SIGINT)
        put(*arguments)

    monkeypatch.setattr(pools.Pools, "put", interrupted_put)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            buffer.sample(1)
    finally:
        signal.signal(signal.SIGINT, before)
    buffer.snapshot(tmp_path / "saved")
    assert numbers(rollstore.restore(tmp_path / "saved").take(1, timeout=0)) == [0]


def test_buffer_in_memory_that_was_torn_says_so(monkeypatch, tmp_path):
    buffer = rollstore.open()
    monkeypatch.setattr(pools.Pools, "put", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        buffer.write(numbered(0))
    with pytest.raises(rollstore.CorruptionError, match="interrupted"):
        buffer.snapshot(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rival", ["restore", "open"])
def test_restore_that_loses_a_race_says_so_and_harms_nothing(tmp_path, monkeypatch, rival):
    source, target, checkpoint_of = rollstore.open(), tmp_path / "new.db", uploading.checkpoint_of
    source.write(numbered(0, 1))
    source.snapshot(tmp_path / "saved")

    def overtaken(*arguments, **keywords):
        monkeypatch.undo()
        (
            rollstore.restore(tmp_path / "saved", target) if rival == "restore" else rollstore.open(target)
        ).close()
        return checkpoint_of(*arguments, **keywords)

    monkeypatch.setattr(uploading, "checkpoint_of", overtaken)
    with pytest.raises(rollstore.ConfigError, match="already exists"):
        rollstore.restore(tmp_path / "saved", target)
    with rollstore.open(target) as buffer:
        assert numbers(buffer.take(2, partial=True, timeout=0)) == ([0, 1] if rival == "restore" else [])


def test_snapshot_to_a_folder_is_refused(tmp_path):
    with pytest.raises(rollstore.ConfigError, match="is a folder"):
        rollstore.open().snapshot(tmp_path)


@pytest.mark.parametrize(("name", "value"), [("priorities", np.inf), ("groups", 1.5), ("versions", -7)])
def test_metadata_that_was_edited_in_place_is_checked(open_buffer, name, value):
    buffer = open_buffer()
    buffer.write({"n": 0}, priority=2, group="a", version=1)
    batch = buffer.take(1)
    getattr(batch, name)[:] = value
    with pytest.raises(rollstore.RecordError):
        buffer.write(batch)
    assert len(buffer) == 0


def test_group_with_a_member_that_lacks_a_required_field_is_set_aside_whole(open_buffer):
    buffer = open_buffer(required_fields=["reward"])
    for number, reward in enumerate([1.0, None, 1.0]):
        buffer.write({"n": number, "reward": reward}, group="a", group_size=3)
    assert (len(buffer), buffer.requeue(buffer.set_aside().ids)) == (0, 3)
    assert numbers(buffer.take(1, unit=Groups(), timeout=0)) == [0, 1, 2]


def test_last_member_of_a_group_passes_writes_that_wait_for_that_group(open_buffer):
    buffer = open_buffer(max_groups=1)
    buffer.write({"n": 0}, group="a", group_size=2)
    blocked = in_thread(buffer.write, {"n": 2}, group="b")
    until_waiting(buffer)
    buffer.write({"n": 1}, group="a", group_size=2, timeout=0)
    assert numbers(buffer.take(1, unit=Groups(), timeout=0)) == [0, 1]
    assert blocked.result(60).tolist() == [2]


def test_copying_never_invents_episodes():
    first, second, target = (rollstore.open(seed=0) for _ in range(3))
    for source, reward in ((first, 1.0), (second, 100.0)):
        source.write([step(n, reward, terminated=n == 3) for n in range(4)], episode=0)
    target.write(first.sample(8))
    target.write(next(first.scan(4, shuffle=True)))
    with pytest.raises(rollstore.WaitTimeoutError):
        target.sample(1, unit=Slices(2), timeout=0)
    for source in (first, second) * 2:
        target.write(source.take(2))
    assert target.take(2, unit=Episodes(), timeout=0)["reward"].tolist() == [1] * 4 + [100] * 4


@pytest.mark.parametrize("field", ["done", "next_state"])
def test_n_step_refuses_fields_under_other_names(field):
    buffer = rollstore.open()
    buffer.write([{"reward": 1.0, field: 0}] * 2, episode=0)
    with pytest.raises(rollstore.RecordError, match=field):
        buffer.sample(1, unit=NStep(2, 0.9))


def test_episodes_and_groups_that_never_finish_do_not_pile_up(monkeypatch):
    for module in ("episodes", "groups"):
        monkeypatch.setattr(f"rollstore._format.state.{module}.MOST_OPEN", 5)
    buffer = rollstore.open(capacity=2, on_full="evict")
    for number in range(20):
        buffer.write(step(number), episode=number, group=number, group_size=2)
    (running,) = buffer._handle.engine.replica.state.records.episodes.open.values()
    assert (len(running), buffer.stats()["incomplete_groups"]) == (5, 5)
