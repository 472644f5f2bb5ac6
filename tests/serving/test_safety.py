"""Broken, slow and unauthorised clients, against servers that these tests start."""

import contextlib
import os
import random
import socket
import ssl
import stat
import threading

import msgspec
import numpy as np
import psutil
import pytest

import rollstore
from rollstore import ConfigError, FullError
from rollstore._api.reads import make_read
from rollstore._batches import intake
from rollstore._config.config import StorageConfig
from rollstore._engine import commands
from rollstore._engine.interface import Change
from rollstore._records.column_set import ColumnSet
from rollstore._records.values import Limits
from rollstore._selection.read import Read
from rollstore._service import messages
from rollstore._service.messages import ReadCall, WriteCall
from rollstore._sockets import address
from rollstore._sockets.frames import HEAD, MARK, Hello, plain_frame
from rollstore.units import Groups, NStep
from tests.serving.tools import RawClient, connected, encoded, next_frame, write_call
from tests.support.helpers import eventually, numbered, numbers, step

KEY = "0123456789abcdef"
MB = 1 << 20


def test_only_its_user_can_reach_the_socket(memory_server):
    file = address.parse(memory_server.url).file
    assert (stat.S_IMODE(os.stat(file).st_mode), stat.S_IMODE(os.stat(os.path.dirname(file)).st_mode)) == (
        0o600,
        0o700,
    )


def test_a_file_in_the_sockets_place_is_left_alone(place):
    with open(file := address.parse(place).file, "w") as own:
        own.write("mine")
    with pytest.raises(ConfigError, match="exists and is not a socket"):
        address.listen(address.parse(place))
    with open(file) as own:
        assert own.read() == "mine"


def test_tcp_needs_the_key_and_shows_nothing_on_the_way(serve, open_at, monkeypatch):
    monkeypatch.delenv("ROLLSTORE_KEY", raising=False)
    for listen in ("rollstore://127.0.0.1:0", "rollstore://:short@127.0.0.1:0"):
        with pytest.raises(ConfigError, match="needs a key of at least 16 characters"):
            rollstore.serve(listen=listen)
    monkeypatch.setenv("ROLLSTORE_KEY", KEY)
    url = serve(listen="rollstore://127.0.0.1:0").url
    target, seen = address.parse(url)[1:3], bytearray()
    with pytest.raises(ConfigError, match="has another key"):
        rollstore.open(url.replace("://", f"://:{KEY[::-1]}@"))
    with socket.create_connection(target, 30) as plain:
        plain.sendall(plain_frame(Hello("default")))
        assert MARK not in next_frame(plain)

    # A client that does not check the server, and has no certificate of its own.
    careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
    with contextlib.suppress(OSError), careless.wrap_socket(socket.create_connection(target, 30)) as keyless:
        keyless.sendall(plain_frame(Hello("default")))
        assert keyless.recv(100) == b""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(MB):
                seen.extend(data)
                sink.sendall(data)

    def relay():
        with listener.accept()[0] as near, socket.create_connection(target) as far:
            threading.Thread(target=copy, args=[far, near], daemon=True).start()
            copy(near, far)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        buffer = open_at(f"rollstore://127.0.0.1:{listener.getsockname()[1]}", name="private-name")
        buffer.write({"text": "private words" * 100})
        assert buffer.take(1)["text"] == ["private words" * 100]
    assert len(seen) > 2600 and b"private" not in seen and KEY.encode() not in seen
    assert buffer._handle.engine.connection.transport.greeting.storage is None


def test_oversized_and_foreign_messages_are_refused_before_they_are_read(serve, open_at):
    url = serve(max_message=2 * MB).url
    with contextlib.closing(RawClient(url)) as raw:
        raw.connection.sendall(HEAD.pack(MARK, 1, 2**40))
        assert "is more than 2,097,152" in str(raw.reply().error)
        assert not next_frame(raw.connection)
    for first_bytes in (
        b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
        HEAD.pack(MARK, 0, MB),
        HEAD.pack(MARK, 0, 1) + b"\xc1",
    ):
        with connected(url) as stranger:
            stranger.sendall(first_bytes)
            assert b"refusal" in next_frame(stranger) and not next_frame(stranger)
    buffer = open_at(url, options={"bypass": False})
    with pytest.raises(FullError, match="raise its --max-message"):
        buffer.write({"obs": np.zeros(3 * MB, np.uint8)})
    buffer.write({"obs": np.zeros(MB, np.uint8)})
    for read in (
        lambda: buffer.sample(1000),
        lambda: buffer.sample(2**40, fields=[]),
        lambda: buffer.get([0] * 1000),
    ):
        with pytest.raises(ConfigError, match="more than the server's limit"):
            read()


def test_slow_senders_and_readers_hold_up_nobody_and_stay_under_the_cap(serve, open_at):
    server = serve(max_message=8 * MB)
    buffer = open_at(server.url, name="default", options={"bypass": False})
    buffer.write({"n": 0, "obs": np.zeros(MB, np.uint8)})
    before = psutil.Process(server.pid).memory_info().rss
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(connected(server.url))  # which never says hello
        for _ in range(4):
            deaf = stack.enter_context(contextlib.closing(RawClient(server.url)))
            asks = [encoded(deaf.request(ReadCall(Read(1), 0, 0))) for _ in range(100)]
            deaf.connection.sendall(b"".join(HEAD.pack(MARK, 1, len(ask)) + ask for ask in asks))
        slow = [stack.enter_context(contextlib.closing(RawClient(server.url))) for _ in range(20)]
        for raw in slow:
            raw.connection.settimeout(0.02)
            with contextlib.suppress(OSError):
                raw.connection.sendall(HEAD.pack(MARK, 1, 8 * MB) + bytes(7 * MB))
        buffer.write({"n": 1, "obs": np.ones(4 * MB, np.uint8)})
        assert numbers(buffer.take(2, timeout=30)) == [0, 1]
        assert psutil.Process(server.pid).memory_info().rss - before < 80 * MB  # they asked for 540 MB


def test_a_client_chooses_no_path_and_no_import(serve, tmp_path):
    (tmp_path / "storage").mkdir()
    with rollstore.open() as private:
        private.write({"n": 0})
        private.snapshot(tmp_path / "secret")
    url = serve(tmp_path / "storage" / "buffer.jsonl").url
    with contextlib.closing(RawClient(url, "../../escaped")) as raw:
        raw.handle += 1
        assert "did not reach the server" in str(
            raw.ask(messages.Join(StorageConfig(), None, str(tmp_path / "secret"))).error
        )
        elsewhere = StorageConfig(
            storage_type="this:Zen", path=str(tmp_path / "other.db"), hooks=["this:Zen"]
        )
        assert raw.ask(messages.Join(elsewhere, None)).error is None
        assert raw.ask(write_call({"n": 1})).value.tolist() == [0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["secret", "storage"]


def valid_calls(rng):
    ids, values = np.arange(3), intake.to_columns([{"reward": 1.0, "tag": [1, "a"]}] * 3, Limits())
    ragged = [{"tokens": np.arange(n), "info": {"a": [n, None]}, "reward": 0.5} for n in range(3)]
    writes = [
        write_call([step(n) for n in range(3)], episode=0, priority=[1, 2, 3], version=2),
        write_call(ragged, group="g", group_size=3),
    ]
    reads = [
        make_read(None, 2, "prioritized", NStep(2, 0.9), 0, where={"reward": {">": 0}}),
        make_read(None, 1, "highest_priority", Groups(), None, subscription="default", fields=["reward"]),
        make_read(None, 2, "fifo", None, None, subscription="default"),
    ]
    return [
        *(call._replace(key=rng.getrandbits(60)) for call in writes * 2),
        *(ReadCall(read, 0.0, 0.0, "memory") for read in reads),
        messages.Ack([rng.randrange(9)], Change(ids, values)),
        messages.GiveBack(rng.randrange(9), "requeued", 0.0, None),
        messages.TakeSlot(1000),
        messages.TakeTurn(1, 1),
        messages.SetWriters(1),
        messages.FetchSnapshot(0, 0),
        commands.UpdatePriorities(ids, np.ones(3)),
        commands.Update(Change(ids, values)),
        commands.Fetch(ids, True, ("reward",)),
        commands.Delete(ids + rng.randrange(50)),
        commands.Rewind(None, "default", 1),
        commands.Reconfigure({"indexed": ("reward",), "max_deliveries": 3, "fields": {"other": "int8"}}),
    ]


ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**63,
    -(2**63),
    1e308,
    float("nan"),
    "",
    "reward",
    b"",
    [],
    {},
    [0],
    [1],
    [3],
]
ODD += [[5, "<f8", [3], 0], [5, "<i8", [3, 1], 0], [5, "<U1", [3], 0], [5, "|b1", [0], 0], [6, 1, None, [0]]]


def mutated(message, rng):
    """Mostly a value of the tree is replaced, so that the message gets past the parser."""
    if rng.random() < 0.4:
        data = bytearray(message)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
        return bytes(data[: rng.choice([None] * 9 + [rng.randrange(len(data))])])
    end = 8 + int.from_bytes(message[:8], "little")
    tree, places = msgspec.msgpack.decode(message[8:end]), []

    def collect(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            places.append((node, key))
            collect(node[key])

    collect(tree[1]["call"])
    node, key = rng.choice(places)
    node[key] = rng.choice(ODD)
    data = msgspec.msgpack.encode(tree)
    return len(data).to_bytes(8, "little") + data + bytes(-(8 + len(data)) % 16) + message[end + -end % 16 :]


@pytest.mark.parametrize("kind", ["queue", "sqlite"])
def test_fuzzed_messages_get_a_reply_and_leave_the_buffer_sound(kind, new_storage, serve, open_at):
    storage, rng = new_storage(kind), random.Random(int(os.environ.get("FUZZ_SEED", 0)))
    server = serve(storage, max_message=64 * MB)
    bystander = open_at(server.url, name="bystander")
    bystander.write(numbered(0, 1))
    succeeded = 0
    with contextlib.closing(RawClient(server.url, indexed=["reward"])) as raw:
        for _ in range(int(os.environ.get("FUZZ_ROUNDS", 100))):
            for call in valid_calls(rng):
                raw.send(mutated(encoded(raw.request(call)), rng))
                raw.send(encoded(raw.request(messages.Ping())))  # the first may be one that waits
                replies = [raw.reply()]
                with contextlib.suppress(TimeoutError):
                    raw.connection.settimeout(0.2)
                    replies.append(raw.reply())
                raw.connection.settimeout(30)
                succeeded += all(reply.error is None for reply in replies)
                assert not any(isinstance(reply.error, rollstore.CorruptionError) for reply in replies), call
    assert succeeded > 100
    assert numbers(bystander.take(2)) == [0, 1]
    assert psutil.Process(server.pid).memory_info().rss < 400 * MB
    for target in [server.url, *[storage] * (kind == "sqlite")]:
        buffer = open_at(target, name="default")
        assert sum(len(batch.records()) for batch in buffer.scan(64)) > 0
        buffer.acquire()
        assert buffer.get(buffer.write({"n": 5}))["n"].tolist() == [5]


def test_values_that_would_break_the_log_are_refused(server):
    ids, empty = np.arange(1), ColumnSet({}, 2**40)
    with contextlib.closing(RawClient(server.url, "hostile")) as raw:
        raw.ask(write_call({"n": 0}))
        for call in (
            commands.UpdatePriorities(ids, np.array([np.nan])),
            commands.Delete(ids.astype(float)),
            commands.Reconfigure({"capacity": -1}),
            commands.Reconfigure({"fields": {"n": "no such type"}}),
            messages.SetWriters(-5),
            WriteCall(empty, np.zeros(1, int), 1, 0.0),
        ):
            assert isinstance(raw.ask(call).error, rollstore.RollstoreError), call
        assert raw.ask(commands.Size()).value == 1


def test_connections_leave_nothing_behind(serve):
    server = serve()
    process = psutil.Process(server.pid)
    files, threads = process.num_fds(), process.num_threads()
    for number in range(10):
        with rollstore.open(server.url, name=f"buffer {number}") as buffer:
            buffer.destroy()
        connected(server.url).close()
    eventually(lambda: process.num_fds() <= files and process.num_threads() <= threads, 20)
