"""A reader that loops gets its next lease with the reply to its `ack`, and nobody is the worse for it."""

import asyncio
import contextlib
import subprocess
import sys
import time

import pytest

import rollstore
from rollstore._service import ahead
from rollstore._service.messages import Ack
from tests.ray_adapter.tools import numbered, numbers_of
from tests.support.helpers import eventually, in_thread
from tests.support.local_servers import LocalServers


@pytest.fixture
def servers(storage, monkeypatch):
    """With times that a loaded machine keeps too."""
    monkeypatch.setattr(ahead, "_LOOP_SECONDS", 0.5)
    monkeypatch.setattr(ahead, "_OUTCOME_SECONDS", 10)
    with contextlib.closing(LocalServers(storage)) as started:
        yield started


def filled(servers, **settings):
    buffer = servers.open(**settings)
    buffer.write(numbered(range(40)), version=5)
    return buffer


def loop(buffer, times, **read):
    seen = []
    for _ in range(times):
        with buffer.lease(2, **read) as lease:
            seen += numbers_of(lease.batch)
    return seen


def leased(buffer):
    return buffer.stats()["subscriptions"]["default"]["leased"]


@pytest.mark.parametrize("taking", [False, True])
def test_a_loop_makes_one_call_for_a_batch(servers, taking):
    buffer = filled(servers)
    seen = [n for _ in range(20) for n in numbers_of(buffer.take(2))] if taking else loop(buffer, 20)
    assert seen == list(range(40))
    assert (servers.calls["Ack"], servers.calls["ReadCall"], servers.calls["GiveBack"]) == (20, 3, 0)


def test_a_coroutine_that_loops_does_too(servers):
    buffer = rollstore.AsyncBuffer(filled(servers)._handle)

    async def take_all():
        return [n for _ in range(20) for n in numbers_of(await buffer.take(2))]

    assert (asyncio.run(take_all()), servers.calls["ReadCall"]) == (list(range(40)), 3)


@pytest.mark.parametrize("who", ["itself", "another"])
def test_whoever_comes_after_a_loop_finds_the_records_untouched(servers, who):
    buffer = filled(servers)
    reader = buffer if who == "itself" else servers.open()
    loop(buffer, 4)
    batch = reader.take(3, timeout=0)
    assert (numbers_of(batch), batch.uses.tolist(), servers.calls["GiveBack"]) == ([8, 9, 10], [1, 1, 1], 1)


def test_another_client_that_asks_after_a_loop_sees_no_lease(servers):
    buffer, other = filled(servers), servers.open()
    loop(buffer, 4)
    assert (leased(other), other.stats()["totals"]["leased"], servers.calls["GiveBack"]) == (0, 8, 1)


def test_closing_after_a_loop_counts_no_use(servers):
    with filled(servers) as buffer:
        loop(buffer, 4)
    assert servers.open().take(2).uses.tolist() == [1, 1]


def test_an_ack_in_a_loop_still_tells_of_a_lost_lease(servers):
    buffer = filled(servers)
    loop(buffer, 4)
    lease = buffer.lease(2)
    buffer.rewind()
    with pytest.raises(rollstore.LeaseLostError):
        lease.ack()
    assert loop(buffer, 1) == [8, 9]


def test_lost_replies_in_a_loop_lose_and_repeat_nothing(servers):
    buffer = filled(servers)
    servers.on_call = lambda _, call: isinstance(call, Ack) and servers.calls["Ack"] % 3 == 0
    assert (loop(buffer, 20), len(buffer)) == (list(range(40)), 0)


@pytest.mark.parametrize("storage", ["sqlite"], indirect=True)
def test_a_lease_that_came_ahead_outlives_a_restart(servers):
    buffer = filled(servers)
    seen = loop(buffer, 4)
    servers.restart()
    assert (seen + loop(buffer, 16), len(buffer)) == (list(range(40)), 0)


@pytest.mark.parametrize(
    ("settings", "read"),
    [({"max_deliveries": 1}, {}), ({"capacity": 40, "on_full": "evict"}, {}), ({}, {"strategy": "uniform"})],
)
def test_nothing_comes_ahead_where_that_could_leave_a_trace(servers, settings, read):
    loop(filled(servers, **settings), 6, **read)
    assert servers.calls["ReadCall"] == 6


def test_nothing_is_skipped_for_a_read_that_was_never_asked(servers):
    buffer = filled(servers)
    loop(buffer, 4, min_version=5)
    with buffer.lease(2, min_version=5):
        buffer.write(numbered([40]), version=1)
    assert numbers_of(buffer.take(31, timeout=0))[-1] == 40


def test_a_loop_does_not_overtake_a_reader_that_waits(servers):
    buffer, other = filled(servers), servers.open()
    loop(buffer, 2)
    with buffer.lease(2):
        asked = servers.calls["ReadCall"]
        waiting = in_thread(lambda: other.take(35, timeout=60))
        eventually(lambda: servers.calls["ReadCall"] > asked)
        time.sleep(0.1)
    buffer.write(numbered([40]))
    assert (numbers_of(waiting.result(60)), servers.calls["GiveBack"]) == (list(range(6, 41)), 0)


def test_a_program_that_ends_after_a_loop_leaves_no_lease_in_a_real_server():
    program = """if True:
        import sys, rollstore
        from rollstore._service import ahead
        ahead._LOOP_SECONDS = 0.5
        buffer = rollstore.open(sys.argv[1])
        for _ in range(5):
            buffer.take(2)
        assert len(buffer._handle.engine.connection.leases) == 1
    """
    with rollstore.serve("queue://") as server, rollstore.open(server.url) as buffer:
        buffer.write(numbered(range(20)))
        subprocess.run([sys.executable, "-c", program, server.url], check=True)
        batch = buffer.take(2, timeout=0)
    assert (numbers_of(batch), batch.uses.tolist()) == ([10, 11], [1, 1])
