"""Clients and proxies that speak the server's protocol themselves."""

import collections
import contextlib
import itertools
import os
import random
import socket
import threading

import numpy as np

from rollstore._batches import intake
from rollstore._config.config import StorageConfig
from rollstore._records.sizes import measure
from rollstore._records.values import Limits
from rollstore._service.by_name import Plugins
from rollstore._service.messages import Join, Request, WriteCall
from rollstore._service.wire import Wire
from rollstore._sockets import address
from rollstore._sockets.frames import HEAD, MARK, Hello, plain_frame

wire = Wire(Plugins(None))


def heavy(number, size=200_000):
    """A record whose every byte follows from its number."""
    return {"n": number, "pixels": np.full(size, number % 251, np.uint8), "tokens": np.arange(number % 7 + 1)}


def check_heavy(batch):
    for record in batch.records():
        expected = heavy(record["n"], len(record["pixels"]))
        assert all(np.array_equal(record[name], expected[name]) for name in expected), record["n"]
    return [record["n"] for record in batch.records()]


def shared_bytes(pid):
    """The memory that the shared files of a process take."""
    sizes = {}
    for name in os.listdir(folder := f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"{folder}/{name}").startswith("/memfd:rollstore"):
                found = os.stat(f"{folder}/{name}")
                sizes[found.st_ino] = found.st_blocks * 512
    return sum(sizes.values())


def connected(url):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(address.parse(url).file)
    return connection


def next_frame(connection):
    """With its head; empty once the connection has ended."""
    with contextlib.suppress(ConnectionError):
        data, size = bytearray(), HEAD.size
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
            size = HEAD.size + HEAD.unpack_from(data)[2] if len(data) >= HEAD.size else size
        return bytes(data) if len(data) == size else b""
    return b""


def encoded(message):
    return b"".join(wire.encode(message).pieces)


def write_call(data, **metadata):
    batch = intake.to_columns(data, Limits())
    intake.attach_metadata(batch, intake.WriteOptions(**metadata))
    return WriteCall(batch, measure(batch), 0, 0.0)


class RawClient:
    """Sends whatever it is given."""

    def __init__(self, url, name="default", **settings):
        self.connection, self._serials = connected(url), itertools.count()
        self.handle = random.getrandbits(62)
        self.connection.sendall(plain_frame(Hello(name)))
        assert next_frame(self.connection)
        assert self.ask(Join(StorageConfig(name=name, **settings), None)).error is None

    def request(self, call):
        return Request(self.handle, 0, next(self._serials), 0, call)

    def send(self, body):
        self.connection.sendall(HEAD.pack(MARK, 1, len(body)) + body)

    def reply(self):
        return wire.decode(memoryview(next_frame(self.connection))[HEAD.size :])

    def ask(self, call):
        self.send(encoded(self.request(call)))
        return self.reply()

    def close(self):
        self.connection.close()


class LossyProxy:
    """Loses requests, loses replies, and delivers requests twice: at once, or after some later ones."""

    HARMS = ("lose request", "lose reply", "repeat", "repeat late")

    def __init__(self, url, server_url, odds):
        self.url, self._server_url, self._odds = url, server_url, odds
        self.done, self.bytes = collections.Counter(), 0
        self._chance = random.Random(0)
        self._listener = address.listen(address.parse(url))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client, connected(self._server_url) as server:
            server.settimeout(None)
            server.sendall(hello := next_frame(client))
            client.sendall(next_frame(server))
            losing, late = set(), []
            threading.Thread(target=self._relay_replies, args=[server, client, losing], daemon=True).start()
            while request := next_frame(client):
                self.bytes += len(request)
                harm = self._chance.choice(self.HARMS) if self._chance.random() < self._odds else None
                self.done[harm] += 1
                if harm == "lose request":
                    break
                if harm == "lose reply":
                    losing.add(HEAD.unpack_from(request)[1])
                server.sendall(request)
                if harm == "repeat" or (late and self._chance.random() < 0.3):
                    self._deliver(hello, request if harm == "repeat" else late.pop())
                if harm == "repeat late":
                    late.append(request)
            client.shutdown(socket.SHUT_RDWR)
            server.shutdown(socket.SHUT_RDWR)

    def _deliver(self, hello, request):
        with connected(self._server_url) as other:
            other.sendall(hello)
            next_frame(other)
            other.sendall(request)

    def _relay_replies(self, server, client, losing):
        with contextlib.suppress(OSError):
            while (reply := next_frame(server)) and HEAD.unpack_from(reply)[1] not in losing:
                self.bytes += len(reply)
                client.sendall(reply)
            client.shutdown(socket.SHUT_RDWR)
