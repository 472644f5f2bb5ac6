"""The actor: one replica of a buffer, or of a shard, with an engine for each client."""

import contextlib
import dataclasses
import functools
import os
import time
import warnings

import ray

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._base.secrets import redact
from rollstore._config import shares
from rollstore._config.config import StorageConfig, limits_of, stored_settings
from rollstore._engine import snapshots
from rollstore._engine.local import LocalEngine
from rollstore._engine.opening import join_buffer, open_replica
from rollstore._engine.replica import Replica
from rollstore._engine.session import Session
from rollstore._ray.packing import Packed, pack, unpack
from rollstore._service.messages import Join, Place, Plan, Reply, Request, Welcome
from rollstore._service.session import Guest, Turn

_FORGET_AFTER = 600.0  # seconds of silence; a live client is heard far more often


class RollstoreActor:
    """It opens the storage at the first join, where an error can reach the client."""

    def __init__(self, plan: Packed) -> None:
        self._packed_plan = plan
        with warnings.catch_warnings(action="ignore"):  # Ray answers with a call that it has deprecated
            self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._in_use = self._restarted
        self._stopped = False
        self._replica: Replica | None = None
        self._guests: dict[int, Guest] = {}
        self._turns: dict[int, Turn] = {}

    @functools.cached_property
    def _plan(self) -> Plan:
        return unpack(self._packed_plan)  # type: ignore[no-any-return]

    async def call(self, message: Packed) -> Packed:
        try:
            return pack(await self._answer(unpack(message)))
        except RollstoreError as error:
            return pack(Reply(error=error))

    async def _answer(self, request: Request) -> Reply:
        if request.method in ("forget", "stop", "stop_if_unused"):
            return Reply(getattr(self, f"_{request.method}")(*request.args))
        if self._stopped:
            raise BackendError(f"the Ray actor of {self._plan.config.name!r} was shut down")
        guest = self._guests.get(request.handle)
        if request.method == "join" and (guest is None or guest.epoch < request.epoch):
            guest, value = self._join(request.handle, request.epoch, *request.args)
        elif request.method == "join" or guest is None or guest.epoch != request.epoch:
            return Reply(unknown_client=True)
        elif request.method == "destroy":
            self._destroy(guest.engine)
            return Reply()
        else:
            value = await guest.answer(request)
            if request.method == "leave":
                del self._guests[request.handle]
        state = guest.engine.replica.state
        return Reply(
            value, None, (state.revision, state.settings) if state.revision != request.revision else None
        )

    def _join(self, handle: int, epoch: int, join: Join) -> tuple[Guest, Welcome]:
        if join.place is not None:
            self._check_place(join.place)
        for silent in [
            h for h, other in self._guests.items() if other.heard < time.monotonic() - _FORGET_AFTER
        ]:
            self._forget(silent)
        guest = self._guests.get(handle) or Guest(self._open_engine(handle, epoch, join), self._turns)
        guest.resume(epoch, join.writers, join.leases)
        self._guests[handle], self._in_use = guest, True
        node = ray.get_runtime_context().get_node_id()
        return guest, Welcome(guest.engine.replica.backend.path, self._plan.place.shards, node)

    def _check_place(self, given: Place) -> None:
        if given.storage_type is None:
            return
        own, backend = self._plan.place, self._replica.backend if self._replica else None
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
                    f"{self._plan.config.name!r} already runs in Ray with {name}={redact(pair[0])!r}, but "
                    f"was asked for with {name}={redact(pair[1])!r}: use another name or ray_namespace, or "
                    "stop the running one with rollstore.shutdown"
                )

    def _open_engine(self, handle: int, epoch: int, join: Join) -> LocalEngine:
        plan, shards = self._plan, self._plan.place.shards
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
        if join.snapshot is not None:
            snapshots.restore(session, engine.reading, join.snapshot)
            if changes := stored_settings(config):
                engine.reconfigure(changes)
        if not replica.state.revision:
            shares.refuse_other_division(plan.config.name, shards, replica.backend.names())
        elif shards > 1:
            self._check_shares(engine, join.config, config)
        join_buffer(session, config)
        return engine

    def _open_replica(self, config: StorageConfig) -> Replica:
        with contextlib.suppress(OSError):  # another node may lack it
            os.chdir(self._plan.directory)
        replica = open_replica(config, self._plan.factory, time.monotonic)
        replica.pools.lends = True
        backend = replica.backend
        if self._restarted and not backend.durable and backend.sharing in ("private", "process"):
            replica.close()
            raise BackendError(
                f"the records of {config.name!r} are lost: they were in the memory of an actor that died. "
                f"To start empty, open it again after rollstore.shutdown(name={self._plan.config.name!r}); "
                "to outlive the actor, use durable storage"
            )
        return replica

    def _check_shares(self, engine: LocalEngine, whole: StorageConfig, share: StorageConfig) -> None:
        """As `join_buffer` does, but in the figures that the user knows."""
        shards = self._plan.place.shards
        for name in shares.DIVIDED:
            stored = getattr(engine.settings, name)
            if getattr(share, name) not in (None, stored):
                raise ConfigError(
                    f"the shards of {whole.name!r} hold {name}={stored and stored * shards} in all, "
                    f"not {name}={getattr(whole, name)}: leave that out, or use reconfigure"
                )

    def _forget(self, handle: int) -> None:
        """Free a client's memory. What it holds expires like that of any silent handle."""
        if guest := self._guests.pop(handle, None):
            with guest.engine.session:
                guest.engine.reading.close()
                guest.engine.replica.evicted.pop(handle, None)

    def _stop(self, place: Place | None) -> None:
        if place is not None:
            self._check_place(place)
        self._stopped = True
        replica, self._replica = self._replica, None
        with contextlib.suppress(RollstoreError):  # storage that is down must not keep the actor alive
            try:
                for guest in self._guests.values():
                    guest.engine.leave()
            finally:
                self._guests.clear()
                if replica is not None:
                    replica.close()

    def _destroy(self, engine: LocalEngine) -> None:
        engine.destroy()
        self._guests.clear()  # without a word, which would bring the log back
        self._stopped, self._replica = True, None

    def _stop_if_unused(self) -> bool:
        if not self._in_use:
            self._stop(None)
        return self._stopped
