"""The stored records' metadata, and how far each subscription has come with each."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from rollstore._format.notes import Notes
from rollstore._format.settings import Settings
from rollstore._format.state.dropping import ASIDE_REASONS, AsideReason, Dropping, DropReason
from rollstore._format.state.episodes import EpisodeLinks
from rollstore._format.state.groups import GroupTable
from rollstore._format.state.noted import NotedField
from rollstore._format.state.subscriptions import (
    ASIDE,
    DELAYED,
    DONE,
    LEASED,
    READY,
    SKIP_REASONS,
    UNREAD,
    WAITING,
    Subscription,
)
from rollstore._tables.indexes import PRESENCE, PRIORITY, STATUS, USES, VALUES, Indexes, Scoring
from rollstore._tables.table import NO_ROWS, Rows, Table, TableColumn, count_of, listed
from rollstore._tables.trees import MaxTree

# A record's retention follows from its statuses. It is ACTIVE while some subscription has yet to finish with
# it, and CONSUMED once all are DONE. The other two take no room: it is SHELVED if it is set aside for some
# and
# done for the rest, and KEPT if it would have left, but for a mark.
ACTIVE, CONSUMED, SHELVED, KEPT = range(4)

NO_VERSION = 2**53  # passes every min_version, and is exact as a float
ASIDE_REASON_COLUMN = "aside reason"


def shown_versions(versions: np.ndarray) -> np.ndarray:
    """As users see them, with -1 for none."""
    return np.where(versions == NO_VERSION, -1, versions)


class Records:
    """Every change goes through here, so that the counts and the indexes stay true."""

    def __init__(
        self,
        on_removal: Callable[[Rows], None],
        on_aside: Callable[[AsideReason, int], None] = lambda *_: None,
    ) -> None:
        self._on_removal, self._on_aside = on_removal, on_aside
        self.table = table = Table()
        self.indexes = Indexes(table)
        self.groups = GroupTable(table, self.indexes)
        self.episodes = EpisodeLinks(table, self.indexes)
        self.subscriptions: dict[str, Subscription] = {}
        self.noted: dict[str, NotedField] = {}
        self.size = table.column("size", np.int64)
        self.priority = table.column("priority", np.float64, 1.0)
        self.version = table.column("version", np.int64, NO_VERSION)
        self.uses = table.column("uses", np.int32)
        self.retention = table.column("place", np.uint8, ACTIVE)
        self.aside_reason = table.column(ASIDE_REASON_COLUMN, np.uint8)  # a hint: its place in ASIDE_REASONS
        # Shelved records take no room, or a few bad ones would block the buffer for good.
        self.count = 0
        self.bytes = 0
        self.consumed = 0
        self.all_bytes = 0  # with those that take no room

    @property
    def group_count(self) -> int:
        """As `max_groups` counts: a record without a group is a group of one."""
        return self.count - self.groups.followers

    @property
    def in_a_run(self) -> bool:
        """Whether every row from the first to the last is stored and not shelved."""
        return self.count == self.table.end - self.table.first

    @property
    def any_protected(self) -> bool:
        """Whether a lease or a rewind may protect some record from eviction."""
        return any([each.counts[LEASED] or len(each.rewound) for each in self.subscriptions.values()])  # noqa: C419 (faster)

    def track_updates(self) -> TableColumn:
        """The number of each record's last update. It is made on demand, as format 1 has no such column."""
        return self.table.column("updated", np.int64)

    def visible(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows that samples and scans see."""
        alive: np.ndarray = self.table.alive.take(rows)
        return alive if self.count == self.table.count else alive & (self.retention[rows] < SHELVED)

    def present(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows that are stored, and not just because a mark keeps them."""
        alive: np.ndarray = self.table.alive.take(rows)
        return alive if self.count == self.table.count else alive & (self.retention[rows] != KEPT)

    def find_present(self, ids: np.ndarray) -> np.ndarray:
        """The rows of those of the ids that are `present`."""
        rows = self.table.find(ids)
        return rows[self.present(rows)]  # type: ignore[no-any-return]

    def pinned(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows that a rewind to some mark would bring back."""
        mask = np.zeros(len(rows), bool)
        for subscription in self.subscriptions.values():
            if (marks := subscription.marks) is not None:
                mask |= marks.since(min(marks.serials.values()), rows)
        return mask

    @property
    def has_marks(self) -> bool:
        """Whether any subscription has a mark."""
        return any([each.marks for each in self.subscriptions.values()])  # noqa: C419 (faster)

    def with_status(self, rows: np.ndarray, *statuses: int) -> np.ndarray:
        """A mask of the rows that have one of the statuses for some subscription."""
        mask = np.zeros(len(rows), bool)
        for subscription in self.subscriptions.values():
            mask |= subscription.has(rows, *statuses)
        return mask

    def set_aside_rows(self) -> np.ndarray:
        """The rows that are set aside for any subscription."""
        if not any(each.counts[ASIDE] for each in self.subscriptions.values()):
            return NO_ROWS
        rows = self.table.living()
        return rows[self.with_status(rows, ASIDE)]  # type: ignore[no-any-return]

    def default_priority(self) -> float:
        """A record without a priority gets the largest one among the visible records, or 1."""
        if self.priority.values is None or not self.count:
            return 1.0
        return self.largest_priorities().largest

    def largest_priorities(self) -> MaxTree:
        """An index of the priorities of the visible records."""

        def score(rows: np.ndarray) -> np.ndarray:
            return np.where(self.visible(rows), self.priority[rows], -np.inf)

        return self.indexes.tree(MaxTree, Scoring("largest priority", PRESENCE | PRIORITY, score))

    def add(self, ids: np.ndarray, sizes: np.ndarray, nbytes: int) -> slice:
        """Add records that are ready for every subscription. `sizes` has one value, or one for each."""
        rows = self.table.append(ids)
        if self.size.values is None and self.table.count == len(ids):
            self.size.default = int(sizes[0])  # records of one size then need no column
        self.size[rows] = sizes
        self.count += len(ids)
        self.bytes += nbytes
        self.all_bytes += nbytes
        for subscription in self.subscriptions.values():
            subscription.counts[READY] += len(ids)
        self.indexes.touch(rows, PRESENCE)
        return rows

    def remove(self, rows: Rows, all_leased: bool = False) -> None:
        """Remove distinct living rows."""
        if not count_of(rows):
            return
        self._on_removal(rows)
        if self.count == self.table.count:
            self._count(rows, -1)
            self.all_bytes = self.bytes
        else:
            self._count(listed(rows)[self.retention[rows] < SHELVED], -1)
            self.all_bytes -= self.size.total(rows)
        if self.consumed:
            self.consumed -= self.retention.count(rows, CONSUMED)
        for subscription in self.subscriptions.values():
            subscription.forget(rows, all_leased)
        if self.groups.in_use:
            self.groups.leave(rows)
        if self.episodes.id_of.values is not None:
            self.episodes.leave(rows)
        self.table.remove(rows)
        self.indexes.touch(rows, PRESENCE)

    def retire(self, rows: Rows) -> None:
        """Remove rows that are not leased, as an eviction does. Those that are pinned are KEPT instead."""
        if self.has_marks:
            rows = listed(rows)
            pinned = self.pinned(rows)
            for subscription in self.subscriptions.values():
                for status in (*UNREAD, ASIDE):
                    subscription.set_status(subscription.having(rows[pinned], status), status, DONE)
            self._set_retention(rows[pinned], np.full(np.count_nonzero(pinned), KEPT))
            rows = rows[~pinned]
        self.remove(rows)

    def resize(self, rows: np.ndarray, growth: np.ndarray) -> None:
        """An update has changed the sizes of these distinct rows by this much."""
        if np.count_nonzero(growth):
            self.size.array()[rows] += growth
            self.bytes += int(growth[self.visible(rows)].sum())
            self.all_bytes += int(growth.sum())

    def note(self, rows: Rows, notes: Mapping[str, Notes], among: np.ndarray | None = None) -> None:
        """Take in notes on these rows, and let them be READY or WAITING as their fields now call for."""
        for name in notes.keys() & self.noted.keys():
            self.noted[name].set(rows, notes[name], among)
        self.indexes.touch(rows, VALUES)
        for subscription in self.subscriptions.values():
            if subscription.waits_for:
                self.change_status(subscription, listed(rows), (READY, WAITING), READY)

    def _count(self, rows: Rows, sign: int) -> None:
        self.count += sign * count_of(rows)
        self.bytes += sign * self.size.total(rows)
        if self.groups.in_use:
            self.groups.count(rows, sign)

    def set_status(self, subscription: Subscription, rows: Rows, old: int, new: int) -> None:
        """Change the status of rows that all have the status `old` for the subscription.

        A row that would become READY becomes WAITING instead if it lacks a field that is waited for.
        """
        self.indexes.touch(rows, STATUS)
        if new == READY and subscription.waits_for:
            rows = listed(rows)
            lacking = np.any([self.noted[name].lacking(rows) for name in subscription.waits_for], axis=0)
            subscription.set_status(rows[lacking], old, WAITING)
            rows = rows[~lacking]
        elif new == DONE and subscription.marks is not None:
            subscription.marks.finish(rows)
        subscription.set_status(rows, old, new)

    def change_status(
        self, subscription: Subscription, rows: np.ndarray, old: tuple[int, ...], new: int
    ) -> np.ndarray:
        """Like `set_status`, for those of the rows that have one of the old statuses. Returns them."""
        found = [(status, subscription.having(rows, status)) for status in old]
        for status, some in found:
            if len(some):
                self.set_status(subscription, some, status, new)
        return np.concatenate([some for _, some in found])

    def dropping(self, reason: DropReason) -> Dropping:
        """Put it around every change by which records stop being unread without an acknowledgement."""
        return Dropping(self.subscriptions.values(), reason)

    def skip(self, subscription: Subscription, rows: np.ndarray, reason: DropReason) -> np.ndarray:
        """Those of the rows that are ready or waiting become DONE unseen. Returns them."""
        with self.dropping(reason):
            rows = self.change_status(subscription, rows, (READY, WAITING), DONE)
        if subscription.marks is not None:
            subscription.marks.skipped_as[rows] = SKIP_REASONS.index(reason) + 1
        return rows

    def set_aside(self, rows: np.ndarray, reason: AsideReason) -> None:
        """Set the rows aside for each subscription that has neither leased nor finished them."""
        for subscription in self.subscriptions.values():
            self.set_aside_for(subscription, rows, (READY, DELAYED, WAITING), reason)

    def set_aside_for(
        self, subscription: Subscription, rows: np.ndarray, old: tuple[int, ...], reason: AsideReason
    ) -> np.ndarray:
        """Set aside those of the rows that have one of the old statuses, and return them.

        A record that another subscription has set aside keeps that reason, which is the cause of this one.
        """
        assert reason != "unknown"
        if not len(rows := subscription.having(rows, *old)):
            return rows
        if len(first := rows[~self.with_status(rows, ASIDE)]):
            self.aside_reason[first] = ASIDE_REASONS.index(reason)
            self._on_aside(reason, len(first))
        with self.dropping(reason):
            return self.change_status(subscription, rows, old, ASIDE)

    def stranded(self, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that wait for a field, while no subscription has them to work on."""
        return rows[self.with_status(rows, WAITING) & ~self.with_status(rows, READY, LEASED, DELAYED)]  # type: ignore[no-any-return]

    def give_up_on(self, rows: np.ndarray) -> np.ndarray:
        """Set rows aside, with their group mates, where they are waiting. Returns all that changed."""
        changed = [NO_ROWS]
        for subscription in self.waiting_subscriptions():
            mates = self.groups.with_mates(subscription.having(rows, WAITING))
            changed.append(self.set_aside_for(subscription, mates, (READY, WAITING), "lacking_fields"))
        return np.unique(np.concatenate(changed))

    def waiting_subscriptions(self) -> Iterator[Subscription]:
        """Those that have a record that waits for a field."""
        return (subscription for subscription in self.subscriptions.values() if subscription.counts[WAITING])

    def settle(self, rows: np.ndarray, keep_consumed: bool, described: bool) -> None:
        """Give the rows the retention that their statuses call for, and remove those that need not stay.

        A record that one subscription has set aside gets no field from it, so others stop waiting for it,
        provided that all records are `described`.
        """
        while (
            described
            and any(self.waiting_subscriptions())
            and len(lost := self.stranded(rows[self.with_status(rows, ASIDE)]))
        ):
            rows = np.union1d(rows, self.give_up_on(lost))
        new = np.where(self.with_status(rows, ASIDE), SHELVED, CONSUMED)
        new[self.with_status(rows, *UNREAD)] = ACTIVE
        leaves = (new == CONSUMED) & (not keep_consumed or self.retention[rows] == KEPT)
        if self.has_marks:
            new[kept := leaves & self.pinned(rows)] = KEPT
            leaves &= ~kept
        self._set_retention(rows, new)
        self.remove(rows[leaves])

    def _set_retention(self, rows: np.ndarray, new: np.ndarray) -> None:
        old = self.retention[rows]
        if (new != old).any():
            self._count(rows[(old >= SHELVED) & (new < SHELVED)], +1)
            self._count(rows[(old < SHELVED) & (new >= SHELVED)], -1)
            self.consumed += int(np.count_nonzero(new == CONSUMED) - np.count_nonzero(old == CONSUMED))
            self.retention[rows] = new
            self.indexes.touch(rows, PRESENCE)

    def prioritize(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of these rows."""
        self.priority.array()[rows] = priorities  # of repeated rows, NumPy assigns the last
        self.indexes.touch(rows, PRIORITY)

    def use(self, rows: Rows, change: int = 1) -> None:
        """Count a use of each of some distinct rows."""
        self.uses.array()[rows] += change
        self.indexes.touch(rows, USES)

    def configure(self, settings: Settings) -> bool:
        """Keep just these subscriptions and noted fields. Returns whether a noted field is new.

        A new subscription starts with every stored record.
        """
        living, names = self.table.living(), set(settings.noted_fields)
        new_fields = sorted(names - self.noted.keys())
        for name in self.noted.keys() - names:
            self.noted.pop(name).drop_columns()
        self.noted |= {name: NotedField(self.table, name) for name in new_fields}
        for name in self.subscriptions.keys() - set(settings.subscriptions):
            self.subscriptions.pop(name).drop_columns()
        for name in settings.subscriptions:
            if name not in self.subscriptions:
                subscription = self.subscriptions[name] = Subscription(self.table, name)
                subscription.counts[READY] = self.table.count
                subscription.set_status(living[self.retention[living] == SHELVED], READY, ASIDE)
                subscription.set_status(living[self.retention[living] == KEPT], READY, DONE)
            subscription, waits_for = self.subscriptions[name], settings.wait_for.get(name, ())
            if subscription.waits_for != waits_for:
                subscription.waits_for = waits_for
                self.change_status(subscription, living, (READY, WAITING), READY)
        self.indexes.clear()
        return bool(new_fields)
