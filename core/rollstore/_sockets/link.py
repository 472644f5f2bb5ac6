"""The server's end of one connection. It never blocks, and never holds more than the budget allows."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import cast

import numpy as np

from rollstore._sockets.frames import HEAD, MARK

_BUFFER_BYTES = 64 << 10  # a request that fits needs no budget
_STALLED_SECONDS = 2.0
_LEAST_BYTES_PER_SECOND = 64 << 10
_RETRY_SECONDS = 0.01
_PIECE_BYTES = 256 << 10


class Budget:
    """The bytes of all messages that are half received or half sent."""

    def __init__(self, size: int) -> None:
        self._size, self._used = size, 0
        self._holders: dict[Link, int] = {}
        self._lock = threading.Lock()

    def hold(self, link: "Link", size: int, if_it_fits: bool = False) -> bool:
        """Make `size` all that the link holds. When room is short, stalled links are cut."""
        with self._lock:
            others = self._used - self._holders.get(link, 0)
            if size and others + size > self._size:
                for other in self._holders:
                    if other is not link and other.is_stalled:
                        other.cut()
                if if_it_fits:
                    return False
            self._used = others + size
            if size:
                self._holders[link] = size
            else:
                self._holders.pop(link, None)
            return True


class Link(asyncio.BufferedProtocol):
    """`receive` gets each whole message, and `refuse` the reason for one that will not be read."""

    def __init__(
        self,
        budget: Budget,
        most_bytes: int,
        receive: Callable[["Link", int, memoryview], None],
        refuse: Callable[["Link", int, str], None],
    ) -> None:
        self.most_bytes, self.receive, self.refuse, self._budget = most_bytes, receive, refuse, budget
        self.on_lost: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._buffer, self._filled = memoryview(np.empty(_BUFFER_BYTES, np.uint8).data), 0
        self._large: memoryview | None = None  # a message that is being read into memory of its own
        self._number = 0
        self._unsent: list[memoryview] = []
        self._unsent_bytes = 0
        self._is_backed_up = self._is_closed = False
        self._stalls_at = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed, self._large, self._unsent = True, None, []
        self._budget.hold(self, 0)
        self.on_lost()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() > self._stalls_at

    def cut(self) -> None:
        """Any thread may call it. The client connects again, and repeats its request."""
        self._loop.call_soon_threadsafe(self.transport.abort)

    def close(self) -> None:
        self._is_closed = True
        self.transport.close()
        self._loop.call_later(1, self.transport.abort)  # the peer may never read what is left

    def _note_progress(self, size: int) -> None:
        # A byte now and then is no progress.
        now = time.monotonic()
        self._stalls_at = min(self._stalls_at + size / _LEAST_BYTES_PER_SECOND, now + _STALLED_SECONDS)

    def _hold(self, receiving: int, if_it_fits: bool = False) -> bool:
        return self._budget.hold(self, receiving + self._unsent_bytes, if_it_fits)

    def get_buffer(self, sizehint: int) -> memoryview:
        return (self._large or self._buffer)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._large is None:
            self._read_buffer()
            return
        self._note_progress(nbytes)
        if self._filled == len(self._large):
            message, self._large, self._filled = self._large, None, 0
            self._hold(0)
            self.receive(self, self._number, message)

    def _read_buffer(self) -> None:
        buffer = self._buffer
        while self._filled >= HEAD.size and not (self._is_closed or self._is_backed_up or self._large):
            mark, number, size = HEAD.unpack_from(buffer)
            end = HEAD.size + size
            if mark != MARK:
                self.refuse(self, 0, "this is not Rollstore's protocol, or another version of it")
                self.close()
            elif size > self.most_bytes:
                self.refuse(self, number, f"a message of {size:,} bytes is more than {self.most_bytes:,}")
                self.close()
            elif end > _BUFFER_BYTES:
                self._start_large(number, size)
                return
            elif end > self._filled:
                return
            else:
                message, self._filled = bytearray(buffer[HEAD.size : end]), self._filled - end
                if self._filled:
                    buffer[: self._filled] = buffer[end : end + self._filled]
                self.receive(self, number, memoryview(message))

    def _start_large(self, number: int, size: int) -> None:
        self._stalls_at = time.monotonic() + _STALLED_SECONDS
        if not self._hold(size, if_it_fits=True):
            self.transport.pause_reading()
            self._loop.call_later(_RETRY_SECONDS, self._go_on)
            return
        self._large, self._number = memoryview(np.empty(size, np.uint8).data), number
        self._filled -= HEAD.size
        self._large[: self._filled] = self._buffer[HEAD.size : HEAD.size + self._filled]

    def _go_on(self) -> None:
        if not (self._is_closed or self._is_backed_up):
            self.transport.resume_reading()
            self._read_buffer()

    def send(self, data: bytes) -> None:
        if self._is_closed or self.transport.is_closing():
            return
        if len(data) <= _PIECE_BYTES and not self._is_backed_up:
            self.transport.write(data)
            return
        if not self._unsent:
            self._stalls_at = time.monotonic() + _STALLED_SECONDS
        elif not self._hold(len(self._large or b"") + len(data), if_it_fits=True):
            self.transport.abort()  # it asks faster than it reads
            return
        self._unsent.append(memoryview(data))
        self._unsent_bytes += len(data)
        self._send_more()

    def _send_more(self) -> None:
        """In pieces, since the transport would copy all that it cannot send at once."""
        while self._unsent and not (self._is_backed_up or self.transport.is_closing()):
            piece, self._unsent[0] = self._unsent[0][:_PIECE_BYTES], self._unsent[0][_PIECE_BYTES:]
            if not self._unsent[0]:
                self._unsent_bytes -= len(cast(bytes, self._unsent.pop(0).obj))
            self._note_progress(len(piece))
            self.transport.write(piece)
        self._hold(len(self._large or b""))

    def pause_writing(self) -> None:
        """A client that does not read its replies is not listened to either."""
        self._is_backed_up = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_backed_up = False
        self._loop.call_soon(self._resume)

    def _resume(self) -> None:
        self._send_more()
        self._go_on()
