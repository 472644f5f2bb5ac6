"""The stored records' metadata, and how far each subscription has come with each."""

from collections.abc import Callable, Iterable

import numpy as np

from rollstore._format.state.episodes import EpisodeLinks
from rollstore._format.state.groups import GroupTable
from rollstore._tables.indexes import PRESENCE, PRIORITY, STATUS, USES, Indexes, Scoring
from rollstore._tables.table import NO_ROWS, Rows, Table, count_of, listed
from rollstore._tables.trees import MaxTree

# A record's status for one subscription.
READY, LEASED, DELAYED, DONE, ASIDE = range(5)
# Its retention, which follows from its statuses: ACTIVE while some subscription has yet to finish with it,
# CONSUMED once all are DONE, and SHELVED if it is set aside for some and done for the rest.
ACTIVE, CONSUMED, SHELVED = range(3)

NO_VERSION = 2**53  # passes every min_version, and is exact as a float


def shown_versions(versions: np.ndarray) -> np.ndarray:
    """As users see them, with -1 for none."""
    return np.where(versions == NO_VERSION, -1, versions)


class Subscription:
    """The status of each record for one group of readers."""

    def __init__(self, table: Table, name: str) -> None:
        self.name = name
        self._table = table
        self.status = table.column(f"status:{name}", np.uint8, READY)
        self.failures = table.column(f"failures:{name}", np.int32)
        self.counts = [0] * 5  # of living records, by status; DONE is not kept up
        self._cursor = (-1, 0)  # table generation, and a row before which nothing is ready

    def set_status(self, rows: Rows, old: int, new: int) -> None:
        """Change the status of rows that all have the status `old`."""
        count = count_of(rows)
        self.status[rows] = new
        self.counts[old] -= count
        self.counts[new] += count
        if new == READY and count:
            self._cursor = (self._cursor[0], min(self._cursor[1], int(listed(rows).min())))

    def having(self, rows: np.ndarray, status: int) -> np.ndarray:
        """Those of the rows that have this status."""
        return rows[self.status[rows] == status]  # type: ignore[no-any-return]

    def forget(self, rows: Rows, all_leased: bool) -> None:
        """Take rows that are being removed out of the counts."""
        left = count_of(rows)
        if all_leased:
            self.counts[LEASED] -= left
            return
        for status in (READY, LEASED, DELAYED, ASIDE):
            if left and self.counts[status]:
                count = self.status.count(rows, status)
                self.counts[status] -= count
                left -= count

    def oldest_ready(self, most: int) -> np.ndarray:
        """The first rows that are ready, up to `most`."""
        table = self._table
        most = min(most, self.counts[READY])
        generation, start = self._cursor
        start = max(start, table.first) if generation == table.generation else table.first
        span = 2 * most
        while most:
            window = slice(start, min(start + span, table.end))
            ready = table.alive[window] & (self.status[window] == READY)
            rows: np.ndarray = ready.nonzero()[0][:most] + start
            if len(rows) == most:
                self._cursor = (table.generation, int(rows[0]))
                return rows
            span *= 8
        return NO_ROWS


class Records:
    """Every change goes through here, so that the counts and the indexes stay true."""

    def __init__(self, on_removal: Callable[[Rows], None]) -> None:
        self._on_removal = on_removal
        self.table = table = Table()
        self.indexes = Indexes(table)
        self.groups = GroupTable(table, self.indexes)
        self.episodes = EpisodeLinks(table, self.indexes)
        self.subscriptions: dict[str, Subscription] = {}
        self.size = table.column("size", np.int64)
        self.priority = table.column("priority", np.float64, 1.0)
        self.version = table.column("version", np.int64, NO_VERSION)
        self.uses = table.column("uses", np.int32)
        self.retention = table.column("place", np.uint8, ACTIVE)
        # Shelved records take no room, or a few bad ones would block the buffer for good.
        self.count = 0
        self.bytes = 0
        self.consumed = 0

    @property
    def group_count(self) -> int:
        """As `max_groups` counts: a record without a group is a group of one."""
        return self.count - self.groups.followers

    @property
    def in_a_run(self) -> bool:
        """Whether every row from the first to the last is stored and not shelved."""
        return self.count == self.table.end - self.table.first

    @property
    def any_leased(self) -> bool:
        """Whether any subscription has a record leased."""
        return any(subscription.counts[LEASED] for subscription in self.subscriptions.values())

    def visible(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows that samples and scans see."""
        alive: np.ndarray = self.table.alive.take(rows)
        return alive if self.count == self.table.count else alive & (self.retention[rows] != SHELVED)

    def with_status(self, rows: np.ndarray, *statuses: int) -> np.ndarray:
        """A mask of the rows that have one of the statuses for some subscription."""
        mask = np.zeros(len(rows), bool)
        for subscription in self.subscriptions.values():
            for status in statuses:
                mask |= subscription.status[rows] == status
        return mask

    def default_priority(self) -> float:
        """A record without a priority gets the largest one among the visible records, or 1."""
        if self.priority.values is None or not self.count:
            return 1.0

        def score(rows: np.ndarray) -> np.ndarray:
            return np.where(self.visible(rows), self.priority[rows], -np.inf)

        return self.indexes.tree(MaxTree, Scoring("largest priority", PRESENCE | PRIORITY, score)).largest

    def add(self, ids: np.ndarray, sizes: np.ndarray, nbytes: int) -> slice:
        """Add records that are ready for every subscription. `sizes` has one value, or one for each."""
        rows = self.table.append(ids)
        if self.size.values is None and self.table.count == len(ids):
            self.size.default = int(sizes[0])  # records of one size then need no column
        self.size[rows] = sizes
        self.count += len(ids)
        self.bytes += nbytes
        for subscription in self.subscriptions.values():
            subscription.counts[READY] += len(ids)
        self.indexes.touch(rows, PRESENCE)
        return rows

    def remove(self, rows: Rows, all_leased: bool = False) -> None:
        """Remove distinct living rows."""
        if not count_of(rows):
            return
        self._on_removal(rows)
        shelved = self.count != self.table.count
        self._count(listed(rows)[self.retention[rows] != SHELVED] if shelved else rows, -1)
        if self.consumed:
            self.consumed -= self.retention.count(rows, CONSUMED)
        for subscription in self.subscriptions.values():
            subscription.forget(rows, all_leased)
        if self.groups.in_use:
            self.groups.leave(rows)
        if self.episodes.intact:
            self.episodes.leave(rows)
        self.table.remove(rows)
        self.indexes.touch(rows, PRESENCE)

    def _count(self, rows: Rows, sign: int) -> None:
        self.count += sign * count_of(rows)
        self.bytes += sign * self.size.total(rows)
        if self.groups.in_use:
            self.groups.count(rows, sign)

    def set_status(self, subscription: Subscription, rows: Rows, old: int, new: int) -> None:
        """Change the status of rows that all have the status `old` for the subscription."""
        subscription.set_status(rows, old, new)
        self.indexes.touch(rows, STATUS)

    def set_aside(self, rows: np.ndarray) -> None:
        """Set the rows aside for each subscription that has neither leased nor finished them."""
        for subscription in self.subscriptions.values():
            for status in (READY, DELAYED):
                self.set_status(subscription, subscription.having(rows, status), status, ASIDE)

    def settle(self, rows: np.ndarray, keep_consumed: bool) -> None:
        """Give the rows the retention that their statuses call for, and remove those that need not stay."""
        new = np.where(self.with_status(rows, ASIDE), SHELVED, CONSUMED)
        new[self.with_status(rows, READY, LEASED, DELAYED)] = ACTIVE
        old = self.retention[rows]
        if (new != old).any():
            self._count(rows[(old == SHELVED) & (new != SHELVED)], +1)
            self._count(rows[(old != SHELVED) & (new == SHELVED)], -1)
            self.consumed += int(np.count_nonzero(new == CONSUMED) - np.count_nonzero(old == CONSUMED))
            self.retention[rows] = new
            self.indexes.touch(rows, PRESENCE)
        if not keep_consumed:
            self.remove(rows[new == CONSUMED])

    def prioritize(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of these rows."""
        self.priority.array()[rows] = priorities  # of repeated rows, NumPy assigns the last
        self.indexes.touch(rows, PRIORITY)

    def use(self, rows: Rows, change: int = 1) -> None:
        """Count a use of each of some distinct rows."""
        self.uses.array()[rows] += change
        self.indexes.touch(rows, USES)

    def subscribe(self, names: Iterable[str]) -> None:
        """Keep just these subscriptions. A new one starts with every stored record."""
        for name in self.subscriptions.keys() - set(names):
            del self.subscriptions[name], self.table.columns[f"status:{name}"]
            del self.table.columns[f"failures:{name}"]
        for name in names:
            if name not in self.subscriptions:
                subscription = self.subscriptions[name] = Subscription(self.table, name)
                subscription.counts[READY] = self.table.count
                living = self.table.living()
                subscription.set_status(living[self.retention[living] == SHELVED], READY, ASIDE)
        self.indexes.clear()
