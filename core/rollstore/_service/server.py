"""A server: one replica of a buffer, or of a shard, with a session for each client."""

import asyncio
import contextlib
import dataclasses
import tempfile
import time
from typing import IO

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._base.logs import logger
from rollstore._base.secrets import redact
from rollstore._config import shares
from rollstore._config.config import StorageConfig, limits_of, stored_settings
from rollstore._engine import commands
from rollstore._engine.local import LocalEngine
from rollstore._engine.logged import LoggedReplica
from rollstore._engine.opening import join_buffer, open_replica
from rollstore._engine.replica import Replica
from rollstore._engine.session import Session
from rollstore._service import eager, messages
from rollstore._service.ahead import LeasesAhead
from rollstore._service.group_commit import GroupCommit
from rollstore._service.line import Line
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
from rollstore._service.replies import Send
from rollstore._service.session import ServerSession
from rollstore._service.shared_memory import Slots
from rollstore._service.shared_payloads import SharedPayloads
from rollstore._service.transport import ServerGoneError

_FORGET_AFTER = 600.0  # seconds of silence; a live client is heard far more often
_SWEEP_SECONDS = 5.0
_FREE_AFTER = 30.0
_SHARE_COMMITS = {
    messages.WriteCall,
    messages.SlotWrite,
    messages.ReadCall,
    messages.Ack,
    messages.Ping,
    commands.UpdatePriorities,
}


class Server:
    """It opens the storage at the first join, where an error can reach the client."""

    def __init__(
        self, plan: Plan, host: str, node: str, restarted: bool, most_bytes: int | None = None
    ) -> None:
        """`host` is what runs it, for errors. `restarted` says whether an earlier life of it has died.

        With `most_bytes`, clients are not trusted: their calls are checked, and no sample may be larger.
        """
        self._most_bytes = most_bytes
        self._plan, self._host, self._node = plan, host, node
        self._restarted = self._in_use = restarted
        self._stopped = False
        self._replica: Replica | None = None
        self.sessions: dict[int, ServerSession] = {}
        self._ahead = LeasesAhead()
        self._group: GroupCommit | None = None
        self._slots: Slots | None = None
        self._sent_snapshots: dict[int, IO[bytes]] = {}

    @property
    def is_needed(self) -> bool:
        """Whether it has clients, or records that would be lost with it."""
        replica = self._replica
        return bool(self.sessions or (replica and replica.state.revision and not replica.backend.durable))

    @property
    def is_stopped(self) -> bool:
        return self._stopped

    async def answer(self, request: Request) -> Reply:
        """Raises what is no RollstoreError, such as the error of a user's strategy."""
        result: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.submit(request, lambda reply: None if result.done() else result.set_result(reply))
        reply = await result
        if reply.error is not None and not isinstance(reply.error, RollstoreError):
            raise reply.error
        return reply

    def submit(self, request: Request, send: Send) -> None:
        """`answer` without a task. `send` gets the reply, perhaps before this returns."""
        client = self.sessions.get(request.handle)
        if client is not None and client.epoch == request.epoch:
            if (once := client.replies.expect(request, send)) is None:
                return
            send = once
        work = self._send_answer(request, send)
        if self._group is None:
            eager.start(work)
        else:
            self._group.run_soon(request.handle, type(request.call) in _SHARE_COMMITS, work)

    async def _send_answer(self, request: Request, send: Send) -> None:
        try:
            reply = await self._answer(request)
        except Exception as error:
            reply = Reply(error=error)
        send(reply)

    async def _answer(self, request: Request) -> Reply:
        try:
            match call := request.call:
                case messages.SendSnapshot():
                    return Reply(self._receive_snapshot(request.handle, call))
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
            if client is None:
                return Reply(error=error)
            return Reply(error=error, was_expired=client.was_expired(), warnings=client.new_warnings())

    async def _answer_client(self, request: Request) -> Reply:
        if self._stopped:
            raise BackendError(f"the server of {self._plan.config.name!r} in {self._host} was shut down")
        client, call = self.sessions.get(request.handle), request.call
        if isinstance(call, Join) and (client is None or client.epoch < request.epoch):
            client, value = self._join(request.handle, request.epoch, call)
        elif client is None or client.epoch != request.epoch:
            return Reply(unknown_client=True)
        elif isinstance(call, Join):  # its reply was lost
            value = self._welcome(client.engine.replica)
        elif isinstance(call, Destroy):
            self._destroy(client.engine)
            return Reply()
        else:
            value = await client.answer(request)
            if isinstance(call, Leave):
                self.sessions.pop(request.handle, None)
        state = client.engine.replica.state
        settings = (state.revision, state.settings) if state.revision != request.revision else None
        return Reply(value, None, settings, False, client.was_expired(), client.new_warnings())

    def _join(self, handle: int, epoch: int, join: Join) -> tuple[ServerSession, Welcome]:
        if join.address is not None:
            self._check_address(join.address)
        if (client := self.sessions.get(handle)) is None:
            engine = self._open_engine(handle, epoch, join)
            client = ServerSession(engine, self._line, self._ahead, self._slots, self._most_bytes)
        client.resume(epoch, join)
        self.sessions[handle], self._in_use = client, True
        return client, self._welcome(client.engine.replica)

    def _welcome(self, replica: Replica) -> Welcome:
        backend, memory = replica.backend, self._slots.memory.name if self._slots else None
        path = backend.path if self._most_bytes is None else ""  # it may hold a password
        return Welcome(
            path, self._plan.address.shards, self._node, _identity(replica), memory, backend.sharing
        )

    def _receive_snapshot(self, handle: int, part: messages.SendSnapshot) -> bool:
        """False if the parts before it are gone."""
        if not part.offset:
            if len(self._sent_snapshots) >= 16:  # of clients that died halfway
                self._sent_snapshots.pop(next(iter(self._sent_snapshots))).close()
            self._sent_snapshots.setdefault(handle, tempfile.TemporaryFile())  # noqa: SIM115
        if (file := self._sent_snapshots.get(handle)) is None or not 0 <= part.offset <= file.seek(0, 2):
            return False
        file.seek(part.offset)
        file.write(part.data.tobytes())
        return True

    def _sweep(self) -> None:
        if self._replica is None:
            return
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        for handle, client in list(self.sessions.items()):
            if (silent := time.monotonic() - client.heard) > _FORGET_AFTER:
                self._forget(handle)
            elif silent > _FREE_AFTER:
                client.free_memory()
        if self._slots is not None:
            self._slots.release_idle()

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
            if join.identity and (not replica.state.revision or _identity(replica) not in (0, join.identity)):
                raise ServerGoneError(
                    f"{config.name!r} was destroyed, or its storage was replaced: open it again"
                    if replica.backend.durable
                    else f"the records of {config.name!r} are lost: they were in the memory of a server that "
                    "has stopped, or the buffer was destroyed. Open it again to start empty"
                )
            session = Session(replica, heartbeats=False, handle=handle, label=join.config.label or "")
        seed = join.config.seed
        if seed is not None:
            seed += (plan.shard << 64) + (epoch << 96)  # or else they would repeat each other's draws
        engine = LocalEngine(session, seed, limits_of(join.config))
        if not replica.state.revision:
            shares.refuse_other_division(plan.config.name, shards, replica.backend.names())
        elif shards > 1:
            self._check_shares(engine, join.config, config)
        try:
            join_buffer(engine, config, self._snapshot_for(handle, join))
        except BaseException:
            engine.forget()
            raise
        return engine

    def _snapshot_for(self, handle: int, join: Join) -> str | IO[bytes] | None:
        if join.snapshot is None or (join.snapshot and self._most_bytes is None):
            return join.snapshot
        if (
            file := self._sent_snapshots.pop(handle, None)
        ) is None:  # a path of a client's choice is no option
            raise BackendError("the snapshot did not reach the server: restore it again")
        file.seek(0)
        return file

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
        try:
            self._slots = Slots()
        except OSError as error:
            logger.warning(
                "Large payloads will pass through the server, for lack of shared memory: %s", error
            )
        if isinstance(replica, LoggedReplica):
            self._group = GroupCommit(replica)
        elif self._slots is not None:
            replica.payloads = SharedPayloads(replica.state, self._slots)
        self._line = Line(replica)
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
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
            client.free_memory()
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

    def suspend(self) -> None:
        """Let go of the storage, but leave the clients what they hold, for the next server."""
        with contextlib.suppress(RollstoreError):
            for client in self.sessions.values():
                client.stop_writes()
        replica = self._end()
        with contextlib.suppress(RollstoreError):
            if replica is not None:
                replica.close()

    def _destroy(self, engine: LocalEngine) -> None:
        engine.destroy()
        self._end()

    def _end(self) -> Replica | None:
        """Without a word in the log."""
        replica, self._stopped, self._replica, self._slots = self._replica, True, None, None
        while self.sessions:
            self.sessions.popitem()[1].engine.session.closed = True
        if replica is not None:
            replica.changes.notify()
        return replica


def _identity(replica: Replica) -> int:
    return replica.state.creator if replica.does_io else replica.origin
