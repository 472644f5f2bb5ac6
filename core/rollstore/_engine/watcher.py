"""The one thread that looks at a replica's log between calls, for its waiters and its timers."""

import threading
import weakref
from collections.abc import Callable

from rollstore._base.errors import BackendError, RollstoreError

_LINGERS = 1.0
_AFTER_AN_ERROR = 0.1


class Watcher:
    """`look` returns the seconds until it should run again, or None if there is no need."""

    def __init__(self, look: Callable[[], float | None]) -> None:
        self._look = weakref.WeakMethod(look)  # so that a handle that is dropped takes its thread with it
        self._thread: threading.Thread | None = None
        self._lock, self._wanted = threading.Lock(), threading.Event()
        self._stopped = False
        self.is_looking = False  # if not, a thread may still linger, but would end without another look

    def start(self, pause: float) -> None:
        """Look in `pause` seconds, unless the thread is running anyway."""
        if threading.current_thread() is self._thread:  # or each look would at once ask for the next
            return
        with self._lock:
            if self._thread is not None and not self.is_looking:
                self._wanted.set()
            self.is_looking = True
            if self._thread is None and not self._stopped:
                self._thread = threading.Thread(
                    target=self._run, args=[pause], name="rollstore-log", daemon=True
                )
                self._thread.start()

    def wake(self) -> None:
        """Look at once."""
        self._wanted.set()
        self.start(0)

    def stop(self) -> None:
        with self._lock:
            self._stopped, thread = True, self._thread
        self._wanted.set()
        if thread:
            thread.join()

    def _run(self, pause: float | None) -> None:
        while True:
            self._wanted.wait(_LINGERS if pause is None else pause)
            with self._lock:
                if self._stopped or (pause is None and not self._wanted.is_set()):
                    self._thread = None
                    return
                self._wanted.clear()
                self.is_looking = False  # or a cause that comes just after this look would be missed
            if (pause := self._look_once()) is not None:
                self.is_looking = True

    def _look_once(self) -> float | None:
        try:
            return look() if (look := self._look()) else None
        except RollstoreError as error:  # the next call meets it
            return _AFTER_AN_ERROR if isinstance(error, BackendError) else None
