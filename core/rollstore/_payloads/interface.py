"""What an engine needs from whatever keeps the values of its records."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Container

import numpy as np

from rollstore._format.entries import Entry
from rollstore._format.state.state import EntryId, State
from rollstore._records.column_set import ColumnSet
from rollstore._storage.chunk import Chunk
from rollstore._tables.table import Rows


class MissingChunk(Exception):
    """Either the records have left or moved since the log was last read, or the storage is damaged."""

    def __init__(self, key: str) -> None:
        self.key = key


class Payloads(ABC):
    """It follows the state: `admit`, `patch` and `release` are called in the middle of replaying an entry."""

    @abstractmethod
    def attach(self, state: State) -> None:
        """Go on with a state that was loaded. It has the local columns of the last one."""

    @abstractmethod
    def put(self, entry: Entry, batch: ColumnSet) -> tuple[Entry, list[Chunk]]:
        """Take the values of a write or an update. Returns the entry and the chunks to append."""

    @abstractmethod
    def patch(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        """An update has been applied. See `Observer.updated`."""

    def keep(self, rows: np.ndarray, batch: ColumnSet) -> None:  # noqa: B027 (optional)
        """These are the present values of some fields, which a later read need not load."""

    def keeps_sizes(self, rows: np.ndarray, batch: ColumnSet) -> bool:
        """Whether it is certain, without a look at any value, that this update changes no size."""
        return False

    def admit(self, entry_id: EntryId, rows: slice) -> None:  # noqa: B027 (optional)
        """The records of a write have been given these rows."""

    def finish(self, entry_id: EntryId) -> None:  # noqa: B027 (optional)
        """An entry has been applied, so its caller may change the arrays that it gave."""

    @abstractmethod
    def gather(self, rows: np.ndarray, fields: Container[str] | None, cache: bool) -> ColumnSet:
        """Copies of some records, or of some of their top-level fields. May raise MissingChunk."""

    def peek(self, rows: np.ndarray, fields: Container[str]) -> ColumnSet | None:
        """As `gather`, but with less copying, so the result is valid only until the buffer changes.

        None means that there is no such shortcut: call `gather`.
        """
        return None

    def one_read(self) -> contextlib.AbstractContextManager[None]:
        """The gathers inside it load no chunk twice."""
        return contextlib.nullcontext()

    @abstractmethod
    def release(self, rows: Rows) -> None:
        """These records are about to be removed."""
