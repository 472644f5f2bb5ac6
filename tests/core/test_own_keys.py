"""The keys that Rollstore makes for itself do not cost users theirs."""

import contextlib
import random

import pytest

import rollstore
from rollstore._format.state import recent_keys
from rollstore._format.state.recent_keys import RecentKeys, own_key
from rollstore._service.messages import WriteCall
from tests.support.local_servers import LocalServers

WINDOW = 20


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(recent_keys, "RECENT_KEYS", WINDOW)
    monkeypatch.setattr(recent_keys, "_SPARE", 2)


def flush_singly(buffer, count):
    with buffer.writer() as writer:
        for n in range(count):
            writer.write({"n": n})
            writer.flush()


def format_of(buffer):
    return buffer._handle.engine.current_state().format


@pytest.mark.parametrize("own_before", [0, 2 * WINDOW])
def test_the_last_keys_of_the_user_outlast_any_number_of_own_ones(open_buffer, own_before):
    buffer = open_buffer(min_writers=9)
    flush_singly(buffer, own_before)
    ids = [buffer.write({"n": key}, key=key).tolist() for key in range(WINDOW // 2)]
    flush_singly(buffer, 2 * WINDOW)
    ids += [buffer.write({"n": key}, key=key).tolist() for key in range(WINDOW // 2, WINDOW)]
    flush_singly(buffer, 2 * WINDOW)
    assert [buffer.write({"n": key}, key=key).tolist() for key in range(WINDOW)] == ids
    assert len(buffer) == own_before + 5 * WINDOW
    buffer.write({"n": 0}, key="one too many")
    assert buffer.write({"n": 0}, key=0).tolist() != ids[0]


def test_both_windows_survive_a_checkpoint_and_a_snapshot(open_sqlite, tmp_path):
    buffer = open_sqlite(min_writers=9)
    buffer.write({"n": 0}, key="mine")
    flush_singly(buffer, 2 * WINDOW)
    buffer.compact()
    buffer.snapshot(tmp_path / "saved")
    with rollstore.restore(tmp_path / "saved") as restored:
        for other in (open_sqlite(), restored):
            flush_singly(other, 2 * WINDOW)
            assert other.write({"n": 0}, key="mine").tolist() == [0]


def test_keys_of_one_kind_upgrade_nothing(open_sqlite):
    own, users = open_sqlite(name="own"), open_sqlite(name="users")
    flush_singly(own, 2 * WINDOW)
    for key in range(2 * WINDOW):
        users.write({"n": key}, key=key)
    assert format_of(own) == format_of(users) == 1


def test_format_1_keeps_the_last_keys_of_any_kind():
    rng, keys, written = random.Random(0), RecentKeys(), []
    for first in range(10 * WINDOW):
        written.append((own_key() if rng.random() < 0.7 else first, (first, 1)))
        keys.add(*written[-1], version=1)
        keys = RecentKeys(keys.in_order()) if first % 7 == 0 else keys
        assert list(keys.items()) == written[-WINDOW:]


def test_a_client_repeats_its_writes_safely_without_costing_the_user_a_key(storage):
    with contextlib.closing(LocalServers(storage)) as servers:
        buffer = servers.open()
        buffer.write({"n": 0}, key="mine")

        def lose_every_other(shard, call):
            if not isinstance(call, WriteCall) or servers.calls["WriteCall"] % 2:
                return False
            buffer._handle.engine.connection._epoch += 1  # it joins again, so only the log knows the write
            return True

        servers.on_call = lose_every_other
        ids = [int(buffer.write({"n": n})[0]) for n in range(2 * WINDOW)]
        assert (ids, servers.calls["Join"] > WINDOW) == (list(range(1, 2 * WINDOW + 1)), True)
        assert buffer.write({"n": 0}, key="mine").tolist() == [0]
