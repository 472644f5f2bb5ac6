"""A loopback proxy that loses what passes through it."""

import contextlib
import socket
import threading
import time

from tests.support.servers import HOST

_LATE_SECONDS = 0.3


class Proxy:
    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._clients = set()
        self._plan, self._spared = None, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.drop_connections()

    def drop_connections(self):
        """Gives whether there were any."""
        clients = self._clients.copy()
        _hang_up(*clients)
        return bool(clients)

    def plan(self, harm, spared):
        """Harm one message, after sparing some.

        "drop reply" hangs up in its place. "swallow reply" leaves the client waiting. "delay request" hangs
        up on the client and then delivers its request late, so that the retry overtakes it.
        """
        with self._lock:
            self._plan, self._spared = harm, spared

    @property
    def is_done(self):
        return self._plan is None

    def _harm_for(self, direction):
        with self._lock:
            if self._plan is None or not self._plan.endswith(direction):
                return None
            self._spared -= 1
            harm, self._plan = (self._plan, None) if self._spared < 0 else (None, self._plan)
            return harm

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection((HOST, self._server_port)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass, args=(server, client, "reply"), daemon=True)
            replies.start()
            self._pass(client, server, "request")
            replies.join()
        self._clients.discard(client)

    def _pass(self, source, target, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                match self._harm_for(direction):
                    case "drop reply":
                        break
                    case "swallow reply":
                        while source.recv(1 << 18):
                            pass
                        break
                    case "delay request":
                        _hang_up(source)
                        time.sleep(_LATE_SECONDS)
                        target.sendall(data)
                        time.sleep(_LATE_SECONDS)
                        break
                target.sendall(data)
        _hang_up(source, target)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
