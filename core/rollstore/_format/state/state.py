"""All that a buffer is, apart from its payloads."""

import enum
from collections import OrderedDict
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from rollstore._format.entries import Key, Write
from rollstore._format.settings import Settings
from rollstore._format.state.chunks import Chunks
from rollstore._format.state.records import Records
from rollstore._tables.table import Rows


class Refusal(enum.IntEnum):
    """Outcomes other than success. Negative, so that an outcome can also be an id or a count."""

    VOID = -1
    PARKED = -2
    FULL = -3
    TOO_LARGE = -4
    ENDED = -5
    WITHDRAWN = -6
    GROUP_SIZE = -7


Outcome = int | tuple[int, int]
"""For a stored write, its first id and its count."""


class EntryId(NamedTuple):
    """Names an entry, and so the lease or parked write that it made."""

    handle: int
    number: int


class Held(msgspec.Struct, array_like=True):
    """Records that are leased, or that wait out a delay."""

    subscription: str
    ids: np.ndarray
    unit_sizes: np.ndarray | None = None
    delay: float = 0.0


class Handle(msgspec.Struct, array_like=True):
    number: int = 0
    outcome: Outcome = 0
    writers: int = 0
    leases: dict[int, Held] = {}
    acknowledged: list[int] = []  # the leases of its last Ack, so that a repeat succeeds
    parked_outcomes: dict[int, Outcome] = {}


class Stream(msgspec.Struct, array_like=True):
    status: Literal["open", "ended", "lost"] = "open"
    writers: int = 0
    acquisitions: int = 0


class Totals(msgspec.Struct, array_like=True):
    written: int = 0
    leased: int = 0
    acknowledged: int = 0
    failed: int = 0
    stale: int = 0
    evicted: int = 0
    sampled: int = 0  # units, and only where a setting shares samples


class Observer:
    """Hears what replay does. It must not change the state."""

    def admitted(self, entry_id: EntryId, rows: slice) -> None:
        pass

    def removing(self, rows: Rows) -> None:
        pass

    def evicting(self, writer: int, rows: Rows) -> None:
        pass

    def timer_started(self, kind: Literal["delay", "group"], number: int) -> None:
        pass


class State:
    def __init__(self) -> None:
        self.observer = Observer()
        self.position = 0
        self.revision = 0
        self.settings = Settings()
        self.records = Records(self._removing)
        self.chunks = Chunks()
        self.next_id = 0
        self.stream = Stream()
        self.totals = Totals()
        self.handles: OrderedDict[int, Handle] = OrderedDict()  # the one heard from last is last
        self.parked: dict[EntryId, Write] = {}
        self.delays: dict[int, Held] = {}  # by the position of their entry
        self.recent_keys: OrderedDict[Key, tuple[int, int]] = OrderedDict()
        self.leases_single_records = False
        self.ratio_start = (0, 0)  # totals written and sampled when samples_per_insert was set
        self.checkpoint_covers = 0
        self.checkpoint_keys: list[str] = []
        self.checkpoint_size = 0
        self.uploads: list[str] = []

    def _removing(self, rows: Rows) -> None:
        self.observer.removing(rows)
        if self.chunks.table.count:
            self.chunks.release(self.records.table.ids[rows])

    def settle(self, rows: np.ndarray) -> None:
        self.records.settle(rows, self.settings.keep_consumed)

    def samples_owed(self) -> float:
        """How far the readers are behind `samples_per_insert`."""
        written, sampled = (
            self.totals.written - self.ratio_start[0],
            self.totals.sampled - self.ratio_start[1],
        )
        paid_for = written - (self.settings.min_size or 0)
        return (self.settings.samples_per_insert or 0) * paid_for - sampled

    # One of these two always holds, whatever the batch sizes, so the ratio cannot deadlock.

    def ratio_allows_write(self) -> bool:
        settings = self.settings
        if not settings.samples_per_insert or self.records.count < (settings.min_size or 1):
            return True
        return self.samples_owed() <= settings.tolerance

    def ratio_allows_sample(self) -> bool:
        if not self.settings.samples_per_insert or self.stream.status != "open":
            return True
        return self.samples_owed() >= -self.settings.tolerance or bool(self.parked)
