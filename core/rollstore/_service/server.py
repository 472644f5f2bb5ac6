"""A server: one replica of a buffer, or of a shard, with a session for each client."""

import contextlib
import dataclasses
import time

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._base.secrets import redact
from rollstore._config import shares
from rollstore._config.config import StorageConfig, limits_of, stored_settings
from rollstore._engine.local import LocalEngine
from rollstore._engine.opening import join_buffer, open_replica
from rollstore._engine.replica import Replica
from rollstore._engine.session import Session
from rollstore._service.messages import (
    Address,
    Destroy,
    Forget,
    HasOpen,
    Join,
    Leave,
    Plan,
    Reply,
    Request,
    Stop,
    Welcome,
)
from rollstore._service.session import ServerSession, Turn

_FORGET_AFTER = 600.0  # seconds of silence; a live client is heard far more often


class Server:
    """It opens the storage at the first join, where an error can reach the client."""

    def __init__(self, plan: Plan, host: str, node: str, restarted: bool) -> None:
        """`host` is what runs it, for errors. `restarted` says whether an earlier life of it has died."""
        self._plan, self._host, self._node = plan, host, node
        self._restarted = self._in_use = restarted
        self._stopped = False
        self._replica: Replica | None = None
        self.sessions: dict[int, ServerSession] = {}
        self._turns: dict[int, Turn] = {}

    async def answer(self, request: Request) -> Reply:
        try:
            match call := request.call:
                case Forget():
                    self._forget(call.handle)
                    return Reply()
                case Stop():
                    return Reply(self._stop(call))
                case HasOpen():
                    return Reply(self._replica is not None and self._plan.address.file == call.file)
            return await self._answer_client(request)
        except RollstoreError as error:
            client = self.sessions.get(request.handle)
            return Reply(error=error, was_expired=client is not None and client.was_expired())

    async def _answer_client(self, request: Request) -> Reply:
        if self._stopped:
            raise BackendError(f"the server of {self._plan.config.name!r} in {self._host} was shut down")
        client, call = self.sessions.get(request.handle), request.call
        if isinstance(call, Join) and (client is None or client.epoch < request.epoch):
            client, value = self._join(request.handle, request.epoch, call)
        elif isinstance(call, Join) or client is None or client.epoch != request.epoch:
            return Reply(unknown_client=True)
        elif isinstance(call, Destroy):
            self._destroy(client.engine)
            return Reply()
        else:
            value = await client.answer(request)
            if isinstance(call, Leave):
                del self.sessions[request.handle]
        state = client.engine.replica.state
        settings = (state.revision, state.settings) if state.revision != request.revision else None
        return Reply(value, None, settings, was_expired=client.was_expired())

    def _join(self, handle: int, epoch: int, join: Join) -> tuple[ServerSession, Welcome]:
        if join.address is not None:
            self._check_address(join.address)
        for silent in [
            h for h, other in self.sessions.items() if other.heard < time.monotonic() - _FORGET_AFTER
        ]:
            self._forget(silent)
        client = self.sessions.get(handle) or ServerSession(
            self._open_engine(handle, epoch, join), self._turns
        )
        client.resume(epoch, join)
        self.sessions[handle], self._in_use = client, True
        return client, Welcome(client.engine.replica.backend.path, self._plan.address.shards, self._node)

    def _check_address(self, given: Address) -> None:
        if given.storage_type is None:
            return
        own, backend = self._plan.address, self._replica.backend if self._replica else None
        same_path = (
            (given.file == own.file if own.file else given.path == own.path)
            or (backend is not None and given.path == backend.path)
            or self._plan.factory.sharing == "private"
        )
        differences = {
            "path": None if same_path else (own.file or own.path, given.file or given.path),
            "storage_type": (own.storage_type, given.storage_type),
            "options": (own.options, given.options or own.options),
            "shards": (own.shards, given.shards),
        }
        for name, pair in differences.items():
            if pair is not None and pair[0] != pair[1]:
                raise ConfigError(
                    f"{self._plan.config.name!r} already runs in {self._host} with "
                    f"{name}={redact(pair[0])!r}, but was asked for with {name}={redact(pair[1])!r}: use "
                    "another name or ray_namespace, or stop the running one with rollstore.shutdown"
                )

    def _open_engine(self, handle: int, epoch: int, join: Join) -> LocalEngine:
        plan, shards = self._plan, self._plan.address.shards
        config = dataclasses.replace(
            plan.config,
            name=shares.stored_name(plan.config.name, plan.shard, shards),
            create=join.config.create,
            **shares.share_of(stored_settings(join.config), shards),
        )
        replica = self._replica = self._replica or self._open_replica(config)
        with replica.lock:
            replica.sync()
            session = Session(replica, heartbeats=False, handle=handle)
        seed = join.config.seed
        if seed is not None:
            seed += (plan.shard << 64) + (epoch << 96)  # or else they would repeat each other's draws
        engine = LocalEngine(session, seed, limits_of(join.config))
        if not replica.state.revision:
            shares.refuse_other_division(plan.config.name, shards, replica.backend.names())
        elif shards > 1:
            self._check_shares(engine, join.config, config)
        join_buffer(engine, config, join.snapshot)
        return engine

    def _open_replica(self, config: StorageConfig) -> Replica:
        replica = open_replica(config, self._plan.factory, served=True)
        backend = replica.backend
        if self._restarted and not backend.durable and backend.sharing in ("private", "process"):
            replica.close()
            raise BackendError(
                f"the records of {config.name!r} are lost: they were in the memory of a server that died. "
                f"To start empty, open it again after rollstore.shutdown(name={self._plan.config.name!r}); "
                "to outlive the server, use durable storage"
            )
        return replica

    def _check_shares(self, engine: LocalEngine, whole: StorageConfig, share: StorageConfig) -> None:
        """As `join_buffer` does, but in the figures that the user knows."""
        shards = self._plan.address.shards
        for name in shares.DIVIDED:
            stored = getattr(engine.settings, name)
            if getattr(share, name) not in (None, stored):
                raise ConfigError(
                    f"the shards of {whole.name!r} hold {name}={stored and stored * shards} in all, "
                    f"not {name}={getattr(whole, name)}: leave that out, or use reconfigure"
                )

    def _forget(self, handle: int) -> None:
        """Free a client's memory. What it holds expires like that of any silent handle."""
        if client := self.sessions.pop(handle, None):
            with client.engine.session:
                client.engine.forget()

    def _stop(self, call: Stop) -> bool:
        if call.only_if_unused and self._in_use:
            return self._stopped
        if call.address is not None:
            self._check_address(call.address)
        self._stopped = True
        replica, self._replica = self._replica, None
        with contextlib.suppress(RollstoreError):  # storage that is down must not keep the server alive
            try:
                for client in self.sessions.values():
                    client.engine.leave()
            finally:
                self.sessions.clear()
                if replica is not None:
                    replica.close()
        return True

    def _destroy(self, engine: LocalEngine) -> None:
        engine.destroy()
        self.sessions.clear()  # without a word, which would bring the log back
        self._stopped, self._replica = True, None
