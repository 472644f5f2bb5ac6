"""Makes a request that arrives twice run once."""

from collections import deque
from collections.abc import Callable

from rollstore._engine.interface import Found
from rollstore._records.column_set import ColumnSet
from rollstore._service.messages import Reply, Request

Send = Callable[[Reply], None]
_MOST_KEPT = 4096
_MOST_BATCHES = 8


class Replies:
    """Of one client. A reply is kept until the client says that it has it."""

    def __init__(self) -> None:
        self._running: dict[int, list[Send]] = {}
        self._kept: dict[int, Reply] = {}
        self._seen: dict[int, None] = {}
        self._with_batches = deque[int]()

    def expect(self, request: Request, send: Send) -> Send | None:
        """What to call with the reply, or None if the request must not run again."""
        serial = request.serial
        for received in request.received:
            self._kept.pop(received, None)
        if serial in self._running:
            self._running[serial] = [*self._running[serial][-3:], send]
        elif serial in self._seen:
            # A client that still needs a reply that is gone joins again, which undoes what it never got.
            send(self._kept.get(serial) or Reply(unknown_client=True))
        else:
            if len(self._seen) == 2 * _MOST_KEPT:
                self._seen = dict.fromkeys(list(self._seen)[_MOST_KEPT:])
                self._kept = {each: reply for each, reply in self._kept.items() if each in self._seen}
            self._seen[serial], self._running[serial] = None, [send]
            return lambda reply: self._finish(serial, reply)
        return None

    def _finish(self, serial: int, reply: Reply) -> None:
        self._kept[serial] = reply
        if isinstance(reply.value, Found | ColumnSet):
            self._with_batches.append(serial)
            if len(self._with_batches) > _MOST_BATCHES:
                self._kept.pop(self._with_batches.popleft(), None)
        for send in self._running.pop(serial):
            send(reply)

    def forget(self) -> None:
        self._kept.clear()
