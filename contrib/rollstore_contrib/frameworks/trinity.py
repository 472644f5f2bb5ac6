"""`storage_type: rollstore` for the experience buffer of Trinity-RFT 0.6.0."""

import asyncio
import importlib
import inspect
import logging
import secrets
import time
from typing import Any

from trinity.buffer.buffer import get_buffer_writer
from trinity.buffer.buffer_reader import BufferReader
from trinity.buffer.buffer_writer import BufferWriter
from trinity.buffer.reader import READER
from trinity.common.experience import CustomField, Experience

import rollstore
from rollstore import AsyncBuffer, ConfigError
from rollstore_contrib.frameworks._buffers import keep_marks
from rollstore_contrib.frameworks._values import Values

__all__ = ["Reader", "Writer", "install"]

_STORAGE_TYPE = "rollstore"
_SWITCH = "call install(allow_pickle=True)"
_START = "start-at-version-"  # the mark for a trainer that dies before its first checkpoint
_LOOK_FOR_A_WRITER_SECONDS = 0.5
_ARGUMENTS = inspect.signature(Experience).parameters.keys()
# Trinity has no registry of writers, and each of these modules holds the function that chooses one.
_WRITER_USERS = ["trinity.buffer.buffer", "trinity.buffer", "trinity.buffer.pipelines.experience_pipeline"]

_logger = logging.getLogger("rollstore")


def install(*, allow_pickle: bool = False) -> None:
    """Make `storage_type: rollstore` known in this process. Call it from a Trinity plugin."""

    def writer_for(config: Any) -> Any:
        if config.storage_type == _STORAGE_TYPE:
            return Writer(config, allow_pickle=allow_pickle)
        return get_buffer_writer(config)

    READER.register_module(
        _STORAGE_TYPE, lambda config: Reader(config, allow_pickle=allow_pickle), force=True
    )
    for module in _WRITER_USERS:
        vars(importlib.import_module(module))["get_buffer_writer"] = writer_for


class _Client:
    def __init__(self, config: Any, *, allow_pickle: bool = False) -> None:
        """Takes Trinity's `StorageConfig` or `ExperienceBufferConfig`."""
        self._config = config = config.to_storage_config() if hasattr(config, "to_storage_config") else config
        if config.replay_buffer and config.replay_buffer.enable:
            raise ConfigError(
                f"storage_type {_STORAGE_TYPE!r} is a first-in first-out queue: disable replay_buffer"
            )
        if not config.path:
            raise ConfigError(f"the buffer {config.name!r} needs a path, such as sqlite:///experiences.db")
        self._settings = {"path": config.path, "name": config.name}
        if config.wrap_in_ray:
            self._settings |= {"wrap_in_ray": True, "ray_namespace": config.ray_namespace}
        self._values = Values(allow_pickle, _SWITCH)
        self._buffer = rollstore.open(self._settings)  # for the methods that are no coroutines in Trinity
        self._async_buffer: AsyncBuffer | None = None
        self._opening = asyncio.Lock()

    async def _queue(self) -> AsyncBuffer:
        async with self._opening:
            if self._async_buffer is None:
                self._async_buffer = await rollstore.open_async(self._settings)
        return self._async_buffer

    async def close(self) -> None:
        """Let go of the storage."""
        if self._async_buffer is not None:
            await self._async_buffer.close()
        self._buffer.close()


class Writer(_Client, BufferWriter):  # type: ignore[misc]
    """Stores experiences under their `info["model_version"]`."""

    def __init__(self, config: Any, *, allow_pickle: bool = False) -> None:
        super().__init__(config, allow_pickle=allow_pickle)
        self._buffer.reconfigure(max_groups=self._config.capacity)  # Trinity's capacity counts writes

    async def write(self, data: list[Any]) -> None:
        """Store all the experiences, or none."""
        if not data:
            return
        records, write = [self._record(each) for each in data], secrets.token_hex(8)
        versions = [each.info.get("model_version") for each in data]
        # A group goes stale as a whole, so each version has its own.
        groups = [f"{write}-{version}" for version in versions]
        await (await self._queue()).write(records, version=versions, group=groups)

    def _record(self, experience: Any) -> dict[str, Any]:
        fields = vars(experience) | {
            "eid": experience.eid.to_dict(),
            "custom_fields": [vars(field) for field in experience.custom_fields or ()],
        }
        return {name: self._values.stored(value, name) for name, value in fields.items() if value is not None}

    async def acquire(self) -> int:
        """Count one more writer, and return the count."""
        return await (await self._queue()).acquire()

    async def release(self) -> int:
        """Count one writer less, and return the count. At zero the stream ends."""
        return await (await self._queue()).release()


class Reader(_Client, BufferReader):  # type: ignore[misc]
    """The trainer's side. Its state is a mark, so a trainer that resumes reads the same batches again."""

    def __init__(self, config: Any, *, allow_pickle: bool = False) -> None:
        super().__init__(config, allow_pickle=allow_pickle)
        self._mark: str | None = None
        # One read a step, so this is the version of the trainer's weights. None if that is not known.
        self._reads: int | None = 0

    async def read(
        self, batch_size: int | None = None, min_model_version: float | None = None, **kwargs: Any
    ) -> list[Any]:
        """A whole batch, oldest first. Raises `StopAsyncIteration` once the writers have left fewer."""
        size = self._config.batch_size if batch_size is None else batch_size
        self._mark = self._mark or self._start()
        deadline = time.monotonic() + self._config.max_read_timeout
        queue, oldest = await self._queue(), int(min_model_version) if min_model_version else None
        while True:
            try:
                timeout = max(deadline - time.monotonic(), 0)
                async with queue.lease(size, min_version=oldest, timeout=timeout) as lease:
                    if len(lease.batch) == size:
                        experiences = [self._experience(record) for record in lease.batch.records()]
                        break
                    await lease.requeue()
            except (rollstore.EndOfStream, rollstore.WriterLostError):
                pass
            if (await queue.stats())["stream"] == "ended":
                raise StopAsyncIteration(f"the last writer has released {self._config.name!r}")
            if time.monotonic() >= deadline:
                raise rollstore.WaitTimeoutError(
                    f"the writer of {self._config.name!r} died, and none took its place within "
                    f"max_read_timeout={self._config.max_read_timeout:g} s"
                )
            await asyncio.sleep(_LOOK_FOR_A_WRITER_SECONDS)
        if self._reads is not None:
            self._reads += 1
        return experiences

    def _experience(self, record: dict[str, Any]) -> Any:
        fields = self._values.restored(record)
        fields["custom_fields"] = [CustomField(**field) for field in fields.get("custom_fields", ())]
        experience = Experience(**{name: fields.pop(name) for name in _ARGUMENTS & fields.keys()})
        vars(experience).update(fields)  # such as the type, which the constructor guesses from the mask
        return experience

    def _newest_version(self) -> int | None:
        """Of the weights, or of what is stored, which another trainer's weights may have made."""
        return None if self._reads is None else max(self._reads, self._buffer.stats()["max_version"] or 0)

    def _start(self) -> str:
        """Trinity loads no state if it has no checkpoint, so this mark has the version in its name."""
        mark = next((name for name in self._buffer.stats()["marks"] if name.startswith(_START)), None)
        if mark:
            self._buffer.rewind(mark, max_version=int(mark.removeprefix(_START)))
        else:
            self._buffer.rewind()
            self._buffer.mark(mark := f"{_START}{self._newest_version()}")
        return str(mark)

    def state_dict(self) -> dict[str, Any]:
        """Set a mark. The one before stays, since Trinity has yet to save the new state."""
        earlier, self._mark = self._mark or self._start(), f"checkpoint-{secrets.token_hex(4)}"
        self._buffer.mark(self._mark)
        keep_marks(self._buffer, {self._mark, earlier})
        return {"mark": self._mark, "reads": self._reads, "max_version": self._newest_version()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make all that was read since `state_dict` unread, and set aside what later weights made."""
        if not state_dict:
            return
        self._mark, self._reads = state_dict.get("mark", "checkpoint"), state_dict.get("reads")
        if self._mark in self._buffer.stats()["marks"]:
            self._buffer.rewind(self._mark, max_version=state_dict["max_version"])
        else:
            _logger.warning(
                "%r has no mark for this checkpoint, so reading goes on where it stopped", self._buffer
            )
            self._buffer.rewind(max_version=state_dict.get("max_version"))

    def __len__(self) -> int:
        return len(self._buffer)
