"""Servers on a thread of the test's own process. Their messages are pickled, as Ray's are."""

import asyncio
import collections
import contextlib
import pickle
import threading

import rollstore
from rollstore._api.handle import Handle
from rollstore._config.config import make_config
from rollstore._extensions.registry import find_backend
from rollstore._service.connection import Connection, tell
from rollstore._service.messages import Address, Join, Plan, Stop
from rollstore._service.remote import RemoteEngine
from rollstore._service.server import Server
from rollstore._service.transport import Unreachable
from rollstore._sharding.engine import ShardedEngine


class _Exchange:
    def __init__(self, future, lost):
        self.block, self._future, self._lost = future.result, future, lost

    async def wait(self):
        await asyncio.wrap_future(self._future)

    def reply(self):
        if self._lost:
            raise Unreachable("the reply was lost")
        return pickle.loads(pickle.dumps(self._future.result()))


class LocalTransport:
    label = "the test's server"

    def __init__(self, servers, shard):
        self._servers, self._shard = servers, shard

    def send(self, request):
        servers = self._servers
        servers.calls[type(request.call).__name__] += 1
        lost = servers.on_call(self._shard, request.call)
        answer = servers.each[self._shard].answer(pickle.loads(pickle.dumps(request)))
        return _Exchange(asyncio.run_coroutine_threadsafe(answer, servers.loop), lost)

    def stop_server(self):
        pass

    def close(self):
        pass


class LocalServers:
    """`on_call(shard, call)` runs before each call, and its reply is lost if that returns true."""

    def __init__(self, storage, shards=1):
        self._storage, self._buffers = storage, []
        self._config = config = make_config(storage, {"wrap_in_ray": True, "shards": shards})
        self._address = Address(config.storage_type, config.path, None, {}, shards)
        self.calls, self.on_call = collections.Counter(), lambda shard, call: False
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.each = [self._server(shard, False) for shard in range(shards)]

    def _server(self, shard, restarted):
        plan = Plan(self._config, find_backend(self._config.storage_type), self._address, ".", shard)
        return Server(plan, "this test", "here", restarted)

    def restart(self, shard=0):
        async def suspend():
            self.each[shard].suspend()

        asyncio.run_coroutine_threadsafe(suspend(), self.loop).result()
        self.each[shard] = self._server(shard, True)

    def open(self, **settings):
        config = make_config(self._storage, settings)
        join = Join(config, self._address)
        shards = [RemoteEngine(Connection(LocalTransport(self, n), join), "") for n in range(len(self.each))]
        engine = ShardedEngine(shards, config.seed) if len(shards) > 1 else shards[0]
        self._buffers.append(rollstore.Buffer(Handle(config, engine=engine)))
        return self._buffers[-1]

    def close(self):
        self.on_call = lambda shard, call: False
        for buffer in self._buffers:
            buffer.close()
        for shard in range(len(self.each)):
            with contextlib.suppress(rollstore.RollstoreError):
                tell(LocalTransport(self, shard), Stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
