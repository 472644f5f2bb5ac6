import asyncio
import dataclasses
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

import rollstore
from rollstore import BackendError, ConfigError
from rollstore._config.config import make_config
from rollstore._sockets.host import Host
from tests.support.helpers import eventually, in_thread, numbered, numbers

KEY = "a key: with/odd@characters"


@dataclasses.dataclass(frozen=True)
class Every:
    step: int

    def pick(self, candidates, n, rng):
        return np.arange(0, len(candidates.ids), self.step)[:n]


class Counting:
    def __init__(self):
        self.calls = 0

    def pick(self, candidates, n, rng):
        return [0]


class Observer:
    def rollstore_after_read(self, batch):
        pass


class Plugin:
    def rollstore_strategies(self):
        return {"every": Every, "counting": Counting}


def test_clients_share_a_buffer_with_its_settings_and_other_names_are_apart(client):
    writer, reader, other = client(capacity=4), client(), client(name="another")
    assert writer.write(numbered(0, 1, 2)).tolist() == [0, 1, 2]
    assert (numbers(reader.take(2)), len(writer), len(other)) == ([0, 1], 1, 0)
    assert (reader.stats()["settings"]["capacity"], reader.sharing) == (4, "host")
    with pytest.raises(ConfigError, match="stored with capacity=4"):
        client(capacity=5)
    with pytest.raises(ConfigError, match="there is no buffer 'absent'"):
        client(name="absent", create=False)


def test_every_backend_can_be_served(every_storage, serve, open_at):
    url = serve(every_storage).url
    clients = [open_at(url, name=every_storage.get("name", "default")) for _ in range(6)]
    writes = [
        in_thread(lambda own=own, first=100 * index: [own.write({"n": first + n}) for n in range(5)])
        for index, own in enumerate(clients)
    ]
    assert sorted(int(ids[0]) for write in writes for ids in write.result(60)) == list(range(30))
    assert sorted(numbers(clients[0].take(30))) == [100 * index + n for index in range(6) for n in range(5)]


def test_settings_given_to_the_server_make_its_first_buffer(serve, open_at):
    buffer = open_at(serve("queue://", capacity=3).url, name="default")
    assert buffer.stats()["settings"]["capacity"] == 3


def test_batches_are_writable_and_the_clients_own(client):
    buffer = client()
    buffer.write([{"flag": True, "obs": np.zeros(3), "tokens": np.arange(n)} for n in (1, 2)])
    first = buffer.sample(2, strategy="fifo")
    first["obs"][:] = 1
    first["tokens"][1][:] = 7
    again = buffer.sample(2, strategy="fifo")
    assert (again["obs"].sum(), again["tokens"][1].tolist(), again["obs"].flags.aligned) == (0, [0, 1], True)


def test_pickled_and_forked_handles_are_new_clients(client):
    buffer = client()
    with pickle.loads(pickle.dumps(buffer)) as copy:
        copy.write({"n": 0})
    child = multiprocessing.get_context("fork").Process(target=buffer.write, args=[{"n": 1}])
    child.start()
    child.join()
    assert numbers(buffer.take(2, timeout=30)) == [0, 1]


def test_many_coroutines_wait_on_one_connection_and_a_cancelled_one_takes_nothing(server):
    async def main():
        async with rollstore.open_async(server.url, name="coroutines") as buffer:
            cancelled = asyncio.ensure_future(buffer.take(1))
            await asyncio.sleep(0.05)
            cancelled.cancel()
            await asyncio.wait([cancelled])
            files = len(os.listdir("/proc/self/fd"))
            takes = [asyncio.ensure_future(buffer.take(1, timeout=60)) for _ in range(200)]
            await asyncio.sleep(0.2)
            assert len(os.listdir("/proc/self/fd")) < files + 20
            await buffer.write(numbered(*range(200)))
            return sorted(numbers(batch)[0] for batch in await asyncio.gather(*takes))

    assert asyncio.run(main()) == list(range(200))


def test_snapshots_are_the_clients_files(client, server, tmp_path):
    buffer = client(capacity=9)
    buffer.write([{"n": n, "obs": np.random.default_rng(n).bytes(700_000)} for n in range(4)])
    buffer.snapshot(tmp_path / "saved")
    for target in ("queue://", server.url):
        with rollstore.restore(tmp_path / "saved", target, name="restored") as restored:
            assert restored.take(4).records() == buffer.sample(4, strategy="fifo").records()
            assert restored.stats()["settings"]["capacity"] == 9
            restored.destroy()


def test_a_destroyed_buffer_is_gone_for_all_and_its_name_is_free(client):
    first, second = client(), client()
    first.write({"n": 0})
    first.destroy()
    assert len(client()) == 0
    with pytest.raises(BackendError, match="destroyed"):
        second.write({"n": 1})


def test_a_strategy_travels_by_its_registered_name_or_is_refused(serve, open_at, memory_server):
    hooks = [Plugin()]
    buffer = open_at(serve("queue://", hooks=hooks).url, hooks=hooks)
    buffer.write(numbered(*range(7)))
    assert numbers(buffer.sample(3, strategy=Every(3))) == [0, 3, 6]
    assert numbers(buffer.take(2, strategy={"class": "every", "args": {"step": 2}})) == [0, 2]
    with pytest.raises(ConfigError, match="'calls' must be both an argument and an attribute"):
        buffer.sample(1, strategy="counting")
    with pytest.raises(ConfigError, match="register its class with the hook rollstore_strategies"):
        open_at(memory_server.url).sample(1, strategy=Every(1))
    with pytest.raises(ConfigError, match="unknown strategy in the server 'every'"):
        open_at(memory_server.url, hooks=hooks).sample(1, strategy=Every(1))


def test_tcp_carries_threads_and_coroutines(serve, open_at):
    url = serve("queue://", listen=f"rollstore://:{KEY}@127.0.0.1:0").url
    buffer = open_at(url, name="default", options={"bypass": False})
    buffer.write({"n": 0, "obs": np.arange(1_000_000)})

    async def take():
        async with rollstore.open_async(url) as reader:
            return await reader.take(1)

    assert np.array_equal(asyncio.run(take())["obs"][0], np.arange(1_000_000))
    assert buffer.sharing == "network"
    assert "odd" not in repr(buffer) + repr(make_config("rollstore://odd-key-without-a-colon@host:1", {}))


@pytest.mark.parametrize(
    ("url", "settings", "problem"),
    [
        ("rollstore://127.0.0.1", {}, "is not the URL of a server"),
        ("rollstore+tcp://127.0.0.1:1", {}, "is not the URL of a server"),
        ("rollstore://127.0.0.1:1/replay", {}, "choose a buffer with name="),
        ("rollstore+unix:///" + "long" * 30, {}, "at most 103 bytes"),
        ("rollstore+unix:///absent", {"options": {"synchronous": "full"}}, "go to the server"),
        ("rollstore+unix:///absent", {"wrap_in_ray": True}, "cannot be opened with wrap_in_ray=True"),
    ],
)
def test_mistakes_are_explained(url, settings, problem):
    with pytest.raises(ConfigError, match=problem):
        rollstore.open(url, **settings)


def test_a_missing_server_and_a_bad_storage_are_reported_at_once(place, tmp_path):
    with pytest.raises(BackendError, match="start it with `rollstore serve`"):
        rollstore.open(place, options={"connect_timeout": 0})
    with pytest.raises(ConfigError, match="unknown sqlite option 'sync'"):
        rollstore.serve(tmp_path / "buffer.db", options={"sync": 1})


@pytest.mark.parametrize(
    ("settings", "problem"),
    [({"seed": 1}, "does not take seed=1"), ({"hooks": [Observer()]}, "after_read would never run")],
)
def test_a_server_refuses_what_it_would_ignore(settings, problem):
    with pytest.raises(ConfigError, match=problem):
        Host(make_config("queue://", settings), 1 << 30, may_return=False)


def test_the_command_prints_its_url_and_stops_cleanly_at_sigterm(tmp_path, place):
    folder = os.path.dirname(place.partition("://")[2])
    command = [sys.executable, "-m", "rollstore", "serve", str(tmp_path / "buffer.db")]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": folder}, **options) as process:
        try:
            url = process.stdout.readline().strip()
            with rollstore.open(url) as buffer:
                buffer.write(numbered(0, 1))
                second = subprocess.run(command, env=os.environ | {"TMPDIR": folder}, timeout=60, **options)
                assert (second.returncode, "a server already listens" in second.stderr) == (1, True)
                process.send_signal(signal.SIGTERM)
                assert process.wait(30) == 0
        finally:
            process.kill()
        assert process.stderr.read().splitlines() == [
            "Serving until SIGTERM or Ctrl-C. On this host, large payloads pass through shared memory that "
            "needs no room in /dev/shm."
        ]
    assert not os.path.exists(url.partition("://")[2])
    with rollstore.open(tmp_path / "buffer.db") as direct:
        assert numbers(direct.take(2)) == [0, 1]


def test_a_child_server_starts_in_a_deep_folder_and_ends_with_a_parent_that_is_killed(tmp_path, monkeypatch):
    (deep := tmp_path / ("deep" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    program = "import os, rollstore; print(rollstore.serve().url, flush=True); os.kill(os.getpid(), 9)"
    url = subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, timeout=60
    ).stdout
    assert url.startswith("rollstore+unix:///")
    eventually(lambda: not os.path.exists(os.path.dirname(url.strip().partition("://")[2])))
