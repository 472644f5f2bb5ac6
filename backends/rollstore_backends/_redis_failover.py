"""A connection that follows the primary through failovers, and waits for its replicas.

Redis answers before its replicas have a write, so a failover could undo what a call has reported. Hence
WAIT follows each append, in the same round trip, for every replica that could be promoted.
"""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import redis
from redis.exceptions import AskError, ClusterDownError, NoPermissionError, ReadOnlyError, TryAgainError

from rollstore import BackendError, RollstoreError
from rollstore.plugins import redact
from rollstore_backends._options import warn_once
from rollstore_backends._redis_directories import Directory, NoPrimary, Primary
from rollstore_backends._redis_link import Command, Link, raise_first_error

FAILOVER_TIMEOUT = 60.0  # by default, Sentinel takes 30 seconds to decide that a primary is down
# AskError includes MOVED. A slot that is being moved holds a whole buffer, so calls wait until it is there.
_ELSEWHERE = (AskError, TryAgainError, ClusterDownError, ReadOnlyError)
_LOOK_EVERY = 1.0  # a primary that was cut off and replaced does not know that itself
_PAUSE = 0.1


class PrimaryLink:
    """It has the methods of `Link`. Commands may be sent more than once."""

    def __init__(
        self,
        directory: Directory,
        timeout: float,
        connect_args: Mapping[str, Any],
        min_replicas: int,
        failover_timeout: float,
    ) -> None:
        self.directory = directory
        self._timeout, self._connect_args = timeout, connect_args
        self._min_replicas, self._failover_timeout = min_replicas, failover_timeout
        self._link: Link | None = None
        self._primary = Primary("", 0)
        self._replicas_before = 0
        self._next_look, self._directory_answers = 0.0, False
        self._first_failure, self._last_failure = 0.0, -math.inf

    @property
    def url(self) -> str:
        """That of the last primary."""
        return self._primary.url

    def call(self, *commands: Command, replicated: bool = False) -> Any:
        """With `replicated`, it returns once the replicas have what the commands wrote, and all before it."""
        replies = self.replies(commands, replicated)
        raise_first_error(replies)
        return replies[-1]

    def replies(self, commands: Sequence[Command], replicated: bool = False) -> list[Any]:
        while True:
            began = time.monotonic()
            # The engine repeats a failed call at once. That must not start the wait for a failover again.
            if began - self._last_failure > 1 + _PAUSE:
                self._first_failure = began
            try:
                replies = self._attempt(commands, replicated)
            except redis.AuthenticationError:
                raise
            except (redis.ConnectionError, redis.TimeoutError, *_ELSEWHERE) as error:
                self._disconnect()
                self.directory.ask_another()
                self._give_up_if_late(f"found no working primary ({type(error).__name__}: {error})")
                time.sleep(_PAUSE)
            else:
                self._last_failure = -math.inf
                return replies

    def _give_up_if_late(self, what: str) -> None:
        self._last_failure = time.monotonic()
        if self._last_failure - self._first_failure > self._failover_timeout:
            raise BackendError(f"{what} within the failover_timeout of {self._failover_timeout:g} s")

    def _attempt(self, commands: Sequence[Command], replicated: bool) -> list[Any]:
        link = self._current_link()
        replies = link.replies([*commands, self._wait_command()] if replicated else commands)
        for reply in replies:
            if isinstance(reply, _ELSEWHERE):
                raise reply
        if replicated:
            if isinstance(replies[-1], NoPermissionError):  # a user who may only read
                raise_first_error(replies)
            self._await_replicas(link, replies.pop())
        return replies

    @property
    def _needed(self) -> int:
        # A replica that is being promoted looks gone for a moment, so it takes two looks to give one up.
        return max(self._primary.replicas, self._replicas_before, self._min_replicas)

    def _wait_command(self) -> Command:
        milliseconds = math.ceil(1000 * min(self._timeout / 2, 0.25))
        return [b"WAIT", b"%d" % self._needed, b"%d" % milliseconds]

    def _await_replicas(self, link: Link, confirmed: Any) -> None:
        if not self._needed and self.directory.replaces_unannounced and self._directory_answers:
            self._next_look = 0.0  # no replica vouches for this primary, so the directory must
            self._check_still_primary(link)
        while isinstance(confirmed, int) and confirmed < self._needed:
            self._give_up_if_late(f"only {confirmed} of {self._needed} replicas confirmed a write")
            self._check_still_primary(link)
            [confirmed] = link.replies([self._wait_command()])
        if isinstance(confirmed, Exception):  # the server has become a replica
            raise NoPrimary(str(confirmed))
        if not self._needed:
            warn_once(
                f"Redis at {redact(self.url.rstrip('?'))} has no replica that is in sync, so a failover can "
                "lose what is written now: the option min_replicas makes writes wait for one"
            )

    def _check_still_primary(self, link: Link) -> None:
        if self._current_link() is not link:
            raise NoPrimary("the primary was replaced before its replicas had confirmed a write")

    def _current_link(self) -> Link:
        if self._link is None:
            self._look()
        elif time.monotonic() > self._next_look:
            with contextlib.suppress(RollstoreError):  # the primary can work while all sentinels are down
                self._look()
        if self._link is None:
            # WAIT counts only its own connection's writes, so this one must not be renewed in silence.
            self._link = Link(self.url, self._timeout, self._connect_args, resends=False)
        return self._link

    def _look(self) -> None:
        began, self._directory_answers = time.monotonic(), False
        try:
            primary = self.directory.primary()
            self._directory_answers = True
        finally:  # a directory that hangs may take only a small share of the time
            now = time.monotonic()
            self._next_look = now + max(_LOOK_EVERY, 5 * (now - began))
        self._replicas_before = self._primary.replicas if primary.url == self.url else 0
        if primary.url != self.url:
            self._disconnect()
        self._primary = primary

    def _disconnect(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def close(self) -> None:
        self._disconnect()
        self.directory.close()
