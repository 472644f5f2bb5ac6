"""The actor that runs a server."""

import contextlib
import os
import warnings

import ray

from rollstore._base.errors import RollstoreError
from rollstore._ray.packing import Packed, pack, unpack
from rollstore._service.messages import Plan, Reply, Stop
from rollstore._service.server import Server


class RollstoreActor:
    """It starts the server at the first call, where an error can reach the client."""

    def __init__(self, plan: Packed) -> None:
        self._packed_plan = plan
        self.server: Server | None = None
        with warnings.catch_warnings(action="ignore"):  # Ray answers with a call that it has deprecated
            self._restarted = ray.get_runtime_context().was_current_actor_reconstructed

    async def call(self, message: Packed) -> Packed:
        try:
            request = unpack(message)
            if self.server is None and isinstance(request.call, Stop) and request.call.address is None:
                return pack(Reply(not self._restarted))  # also if its plan cannot be loaded
            self.server = self.server or self._start()
            return pack(await self.server.answer(request))
        except RollstoreError as error:
            return pack(Reply(error=error))

    def _start(self) -> Server:
        plan: Plan = unpack(self._packed_plan)
        with contextlib.suppress(OSError):  # another node may lack it
            os.chdir(plan.directory)
        return Server(plan, "Ray", ray.get_runtime_context().get_node_id(), self._restarted)
