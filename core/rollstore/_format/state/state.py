"""All that a buffer is, apart from its payloads."""

import enum
from collections import OrderedDict
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from rollstore._format.entries import Key, UnixTime, Write
from rollstore._format.settings import Settings
from rollstore._format.state.chunks import Chunks
from rollstore._format.state.dropping import AsideReason
from rollstore._format.state.recent_keys import RecentKeys
from rollstore._format.state.records import Records
from rollstore._format.state.write_times import WriteTimes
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
    OUTDATED = -8  # the buffer was upgraded before the entry landed
    LACKS_NOTES = -9  # the settings came to ask for more before the entry landed


Outcome = int | tuple[int, int]
"""For a stored write, its first id and its count."""


class EntryId(NamedTuple):
    """Names an entry, and so the lease or parked write that it made."""

    handle: int
    sequence: int


class Holding(msgspec.Struct, array_like=True):
    """Records that are leased, or that wait out a delay."""

    subscription: str
    ids: np.ndarray
    unit_sizes: np.ndarray | None = None
    delay: float = 0.0
    since: UnixTime = 0.0  # a hint


class HandleState(msgspec.Struct, array_like=True):
    """What the log says about one handle."""

    sequence: int = 0  # of its last entry
    outcome: Outcome = 0  # of that entry
    writers: int = 0  # how many times it is registered as a writer
    leases: dict[int, Holding] = {}
    acknowledged: list[int] = []  # the leases of its last Ack, so that a repeat succeeds
    parked_outcomes: dict[int, Outcome] = {}
    # Hints.
    label: str = ""
    heard_at: UnixTime = 0.0
    writer_since: UnixTime = 0.0
    began: dict[int, UnixTime] = {}  # of its parked writes and reservations, by their sequence


class Stream(msgspec.Struct, array_like=True):
    """Whether more records will come. It is "lost" if the last writer died without releasing it."""

    status: Literal["open", "ended", "lost"] = "open"
    writers: int = 0
    acquisitions: int = 0


class Totals(msgspec.Struct, array_like=True):
    """Running counts of records."""

    written: int = 0
    leased: int = 0
    acknowledged: int = 0
    failed: int = 0
    stale: int = 0
    evicted: int = 0
    sampled: int = 0  # units, and only where a setting shares samples


class History(msgspec.Struct, array_like=True):
    """Hints about the past, for `metrics`."""

    write_times: WriteTimes = msgspec.field(default_factory=WriteTimes)
    write_wait: Annotated[float, msgspec.Meta(ge=0, le=1e30)] = (
        0.0  # seconds, of all writes that were parked and no longer are
    )


class Observer:
    """Hears what replay does. It must not change the state."""

    def admitted(self, entry_id: EntryId, rows: slice) -> None:
        """The records of a write have been given these rows."""

    def updated(self, rows: np.ndarray, among: np.ndarray, fields: list[str]) -> None:
        """These fields have new values. `among` gives the index of each row in the update."""

    def removing(self, rows: Rows) -> None:
        """These rows are about to be removed."""

    def evicting(self, writer: int, rows: Rows) -> None:
        """A write of the handle `writer` is about to evict these rows."""

    def expired(self, handle: int) -> None:
        """The handle was declared dead, and has lost what it held."""

    def timer_started(self, kind: Literal["delay", "group"], subject: int) -> None:
        """A delay, named by its position, or an incomplete group, named by its id, has begun."""

    def lease_started(self, lease: EntryId) -> None:
        """Only with `max_lease_seconds`."""

    def set_aside(self, reason: AsideReason, count: int) -> None:
        """So many records are about to be set aside that no subscription had set aside."""


class State:
    """The result of replaying the log up to `position`."""

    def __init__(self) -> None:
        self.observer = Observer()
        self.format = 1
        self.creator = (
            0  # the handle that made the buffer, which tells it from others of its name; 0 if unknown
        )
        self.position = 0  # of the last entry that was applied
        self.revision = 0  # how often it has been configured
        self.settings = Settings()
        self.records = Records(self._removing, self._setting_aside)
        self.chunks = Chunks(self.records.table)
        self.next_id = 0
        self.stream = Stream()
        self.totals = Totals()
        self.handles: OrderedDict[int, HandleState] = OrderedDict()  # the one heard from last is last
        self.parked: dict[EntryId, Write] = {}
        self.delays: dict[int, Holding] = {}  # by the position of their entry
        self.recent_keys = RecentKeys()
        self.attempts: OrderedDict[Key, int] = (
            OrderedDict()
        )  # the highest of each recent group key, if above 0
        self.reservations: dict[EntryId, int] = {}  # how many records each still holds room for
        self.leases_single_records = False
        self.ratio_start = (0, 0)  # totals written and sampled when samples_per_insert was set
        self.updates = 0  # how many there have been
        self.filtered = 0  # records of uniform groups; a total that format 1 lacks
        self.undescribed = False  # whether some records lack the notes that the settings ask for
        self.checkpoint_covers = 0
        self.checkpoint_keys: list[str] = []
        self.checkpoint_size = 0
        self.uploads: list[str] = []  # the chunks of restores that are under way
        self.time = 0.0  # of the entry that is being applied; for hints alone
        self.history = History()

    def _setting_aside(self, reason: AsideReason, count: int) -> None:
        self.observer.set_aside(reason, count)

    def note_beginning(self, entry_id: EntryId) -> None:
        """Remember since when a write is parked or a reservation held, and forget those that have ended."""
        handle = self.handles[entry_id.handle]
        handle.began = {
            sequence: time
            for sequence, time in handle.began.items()
            if (entry_id.handle, sequence) in self.parked or (entry_id.handle, sequence) in self.reservations
        } | {entry_id.sequence: self.time}

    def _removing(self, rows: Rows) -> None:
        self.observer.removing(rows)
        self.chunks.release(rows)

    def settle(self, rows: np.ndarray) -> None:
        """Call it after statuses have changed. See `Records.settle`."""
        self.records.settle(rows, self.settings.keep_consumed, not self.undescribed)

    @property
    def reserved(self) -> int:
        """How many records all reservations hold room for."""
        return sum(self.reservations.values())

    @property
    def progress(self) -> int:
        """Grows with everything that could be the supplying of a field, or the first half of that."""
        return self.updates + self.totals.acknowledged + self.totals.stale + self.filtered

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
        """Writes wait while the readers are too far behind `samples_per_insert`."""
        settings = self.settings
        if not settings.samples_per_insert or self.records.count < (settings.min_size or 1):
            return True
        return self.samples_owed() <= settings.tolerance

    def ratio_allows_sample(self) -> bool:
        """Samples wait while the readers are too far ahead, unless a write is waiting too."""
        if not self.settings.samples_per_insert or self.stream.status != "open":
            return True
        return self.samples_owed() >= -self.settings.tolerance or bool(self.parked)
