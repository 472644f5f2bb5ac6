"""Calls a backend, retries what may pass, and reports failures without passwords."""

import time
from collections.abc import Callable
from typing import Any

from rollstore._base.errors import BackendError, ConfigError, CorruptionError, RecordError
from rollstore._base.secrets import redact, scrub, secrets_in
from rollstore._base.waiting import T

RETRY_SECONDS = 3.0


class Caller:
    """`label` names the buffer in errors."""

    def __init__(self, path: str, name: str, options: Any) -> None:
        self.label = f"{name!r} at {redact(path)}" if path else repr(name)
        self._secrets = secrets_in(path, options)

    def call(self, action: Callable[..., T], *args: Any) -> T:
        """Every call is safe to repeat: a header that lands twice is void the second time."""
        pause, deadline = 0.01, None
        while True:
            try:
                return self.call_once(action, *args)
            except BackendError:
                deadline = deadline or time.monotonic() + RETRY_SECONDS
                if time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 0.5)

    def call_once(self, action: Callable[..., T], *args: Any) -> T:
        try:
            return action(*args)
        except (ConfigError, RecordError, CorruptionError) as error:
            failure: Exception = type(error)(f"{self.label}: {scrub(str(error), self._secrets)}")
            cause: BaseException | None = error.__cause__
        except Exception as error:
            what = str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"
            failure, cause = BackendError(f"{self.label}: {scrub(what, self._secrets)}"), error
        # Raised out here, so that a traceback cannot show a driver's message with a password in it.
        raise failure from (None if self._secrets else cause)
