"""The service needs nothing of Ray: here it runs over a transport of a few lines, which loses replies."""

import asyncio
import itertools
import pickle
import threading

import pytest

import rollstore
from rollstore._api.handle import Handle
from rollstore._config.config import make_config
from rollstore._extensions.registry import find_backend
from rollstore._service.connection import Connection
from rollstore._service.messages import Address, Join, Plan, Stop
from rollstore._service.remote import RemoteEngine
from rollstore._service.server import Server
from rollstore._service.transport import Unreachable
from tests.support.helpers import eventually, in_thread, numbered, numbers


class Exchange:
    def __init__(self, future, lost):
        self.block, self._future, self._lost = future.result, future, lost

    def reply(self):
        if self._lost:
            raise Unreachable("the reply was lost")
        return pickle.loads(pickle.dumps(self._future.result()))


class InProcess:
    label = "the test's server"

    def __init__(self, server, loop, losing):
        self._server, self._loop, self._losing = server, loop, losing

    def close(self):
        pass

    def send(self, request):
        answer = self._server.answer(pickle.loads(pickle.dumps(request)))
        lost = not isinstance(request.call, Join) and next(self._losing)
        return Exchange(asyncio.run_coroutine_threadsafe(answer, self._loop), lost)


@pytest.fixture
def connect(storage):
    config, loop, buffers = make_config(storage, {}), asyncio.new_event_loop(), []
    threading.Thread(target=loop.run_forever, daemon=True).start()
    address = Address(config.storage_type, config.path, None, {}, 1)
    server = Server(
        Plan(config, find_backend(config.storage_type), address, ".", 0), "this test", "here", False
    )

    def connect(losing=(False,), **settings):
        own = make_config(storage, settings)
        connection = Connection(InProcess(server, loop, itertools.cycle(losing)), Join(own, address))
        buffers.append(rollstore.Buffer(Handle(own, engine=RemoteEngine(connection, ""))))
        return buffers[-1]

    yield connect
    for buffer in buffers:
        buffer.close()
    loop.call_soon_threadsafe(lambda: (server._stop(Stop()), loop.stop()))


def test_lost_replies_lose_and_repeat_nothing(connect):
    writer, reader = connect([False, True, False]), connect([False, True, False, False, False])
    taken = in_thread(lambda: [n for _ in range(6) for n in numbers(reader.take(2, timeout=60))])
    for start in range(0, 12, 3):
        writer.write(numbered(start, start + 1, start + 2))
    assert (taken.result(90), len(writer)) == (list(range(12)), 0)


def test_a_client_that_fell_silent_is_expired_and_warned(connect, caplog):
    silent, other = connect(lease_seconds=0.3), connect()
    silent._handle.engine.connection.stop.set()
    silent.write({"n": 0})
    lease = silent.lease(1)
    assert numbers(other.take(1, timeout=60)) == [0]
    with pytest.raises(rollstore.LeaseLostError):
        lease.ack()
    eventually(lambda: "declared it dead" in caplog.text)
