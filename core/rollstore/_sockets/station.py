"""One buffer's server in a thread of its own, so that its storage can be slow without stalling the others."""

import asyncio
import contextlib
import gc
import socket
import threading
from collections.abc import Callable

from rollstore._base.errors import RollstoreError
from rollstore._base.logs import logger
from rollstore._base.secrets import scrub
from rollstore._service.messages import Reply, Request
from rollstore._service.server import Server
from rollstore._service.wire import MalformedError, Wire
from rollstore._sockets.frames import frame
from rollstore._sockets.link import Link

Respond = Callable[[bytes], None]
_IDLE_SECONDS = 1.0
_collecting = threading.Lock()  # `gc.collect` does nothing while another thread collects


class Station:
    """It ends once it has no connections, and nothing that would be lost."""

    def __init__(self, new_server: Callable[[], Server], wire: Wire, secrets: list[str]) -> None:
        self._new_server, self._wire, self._secrets = new_server, wire, secrets
        self._server = new_server()
        self._connections, self._has_ended = 0, False
        self._lock = threading.Lock()
        self._links: set[Link] = set()
        self._loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._run, name="rollstore-buffer", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        self._loop.call_later(_IDLE_SECONDS, self._end_if_idle)
        self._loop.run_forever()
        self._loop.run_until_complete(self._wind_up())
        self._loop.close()
        self._replace_server()

    def _replace_server(self) -> None:
        self._server = self._new_server()
        with _collecting:
            gc.collect()  # or the memory of its records would stay for a long while

    async def _wind_up(self) -> None:
        for link in list(self._links):  # first, so that no waiting call gets an error for its reply
            link.transport.abort()
        self._server.suspend()
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _end_if_idle(self) -> None:
        with self._lock:
            self._has_ended |= not (self._connections or self._server.is_needed)
        if self._has_ended:
            self._loop.stop()
        else:
            self._loop.call_later(_IDLE_SECONDS, self._end_if_idle)

    @property
    def is_in_use(self) -> bool:
        """On storage that ends with the server, this says whether the buffer exists."""
        return self._server.is_needed

    def stop(self) -> None:
        self._has_ended = True
        self._soon(self._loop.stop)

    def _soon(self, action: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(action)

    def enter(self) -> bool:
        """Count a connection. False if it is too late."""
        with self._lock:
            self._connections += 1
            return not self._has_ended

    def leave(self) -> None:
        with self._lock:
            self._connections -= 1

    def adopt(self, connection: socket.socket, new_link: Callable[[], Link], greeting: bytes) -> None:
        """Serve a socket in this thread. Handing each request over would cost as much as a small write."""

        async def adopt() -> None:
            link = new_link()
            link.receive = lambda _, number, message: self._answer(number, message, link.send)
            link.on_lost = lambda: self._lose(link)
            await self._loop.connect_accepted_socket(lambda: link, connection)
            self._links.add(link)
            link.send(greeting)

        asyncio.run_coroutine_threadsafe(adopt(), self._loop)

    def _lose(self, link: Link) -> None:
        self._links.discard(link)
        self.leave()

    def forward(self, number: int, message: memoryview, respond: Respond) -> None:
        """For a connection that another thread serves."""
        self._soon(lambda: self._answer(number, message, respond))

    def _answer(self, number: int, message: memoryview, respond: Respond) -> None:
        def send(reply: Reply) -> None:
            respond(self._encoded(number, reply))

        try:
            if type(request := self._wire.decode(message)) is not Request:
                raise MalformedError("the message is not a request")
        except RollstoreError as error:
            send(Reply(error=error))
            return
        if self._server.is_stopped and not self._has_ended:  # its buffer was destroyed
            self._replace_server()
        self._server.submit(request, send)

    def _encoded(self, number: int, reply: Reply) -> bytes:
        try:
            if reply.error is not None and not isinstance(reply.error, RollstoreError):
                raise reply.error
            return frame(number, self._wire.encode(reply))
        except Exception as error:
            reason = scrub(f"{type(error).__name__}: {error}", self._secrets)
            logger.warning("A call failed: %.500s", reason)
            return frame(number, self._wire.encode(Reply(error=RollstoreError(f"in the server: {reason}"))))
