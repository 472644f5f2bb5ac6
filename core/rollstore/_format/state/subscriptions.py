"""How far one subscription has come with each record, and where it was at each of its marks."""

import numpy as np

from rollstore._tables.table import NO_ROWS, Rows, Table, count_of, listed

# A record's status for one subscription. WAITING is READY but for a field that the subscription waits for.
READY, LEASED, DELAYED, DONE, ASIDE, WAITING = range(6)
UNREAD = (READY, LEASED, DELAYED, WAITING)
SKIP_REASONS = ("stale", "filtered")  # why a record can be DONE without an acknowledgement


class Marks:
    """A subscription's marks, and what it has done since the oldest. Marks are numbered from 1 as they
    come.
    """

    def __init__(self, table: Table, subscription: str) -> None:
        self._table, self._names = (
            table,
            [f"{what}:{subscription}" for what in ("done after", "turn", "skipped as", "filled")],
        )
        self.serials: dict[str, int] = {}
        self.last_serial = self.last_turn = 0
        self.done_after = table.column(self._names[0], np.int64)  # the last mark when a record became DONE
        # The order of first leases, from 1. A record that was only skipped has minus the last turn before
        # that.
        self.turn = table.column(self._names[1], np.int64)
        self.skipped_as = table.column(self._names[2], np.uint8)  # from 1, the place in SKIP_REASONS
        self.filled_budget = table.column(
            self._names[3], np.uint8
        )  # whether it ended its first lease that way

    def since(self, serial: int, rows: np.ndarray) -> np.ndarray:
        """A mask of the rows that became DONE after the mark with this serial."""
        return self.done_after[rows] >= serial

    def finish(self, rows: Rows) -> None:
        """These rows become DONE."""
        self.done_after[rows], self.skipped_as[rows] = self.last_serial, 0
        self.turn[rows] = np.where(self.turn[rows] > 0, self.turn[rows], -self.last_turn)

    def give_turns(self, rows: np.ndarray) -> None:
        """These rows have been leased, in this order."""
        new = rows[self.turn[rows] <= 0]
        self.turn.array()[new] = np.arange(1, len(new) + 1) + self.last_turn
        self.last_turn += len(new)

    def drop_columns(self) -> None:
        """When the last mark has gone."""
        for name in self._names:
            del self._table.columns[name]


class Subscription:
    """The status of each record for one group of readers."""

    def __init__(self, table: Table, name: str) -> None:
        self.name = name
        self._table = table
        self.status = table.column(f"status:{name}", np.uint8, READY)
        self.failures = table.column(f"failures:{name}", np.int32)
        self.counts = [0] * 6  # of living records, by status; DONE is not kept up
        self.dropped: dict[str, int] = {}  # by reason; no rule depends on it
        self.waits_for: tuple[str, ...] = ()
        self.marks: Marks | None = None
        self.rewound = NO_ROWS  # the ids that the last rewind brought back, in the order to deliver them in
        self._cursor = (-1, 0)  # table generation, and a row before which nothing is ready

    def set_status(self, rows: Rows, old: int, new: int) -> None:
        """Change the status of rows that all have the status `old`."""
        count = count_of(rows)
        self.status[rows] = new
        self.counts[old] -= count
        self.counts[new] += count
        if new == READY and count:
            self._cursor = (self._cursor[0], min(self._cursor[1], int(listed(rows).min())))

    def unread_or_dropped(self) -> int:
        """How many records it has yet to finish with, and how many it was ever denied."""
        counts = self.counts
        return counts[READY] + counts[LEASED] + counts[DELAYED] + counts[WAITING] + sum(self.dropped.values())

    def having(self, rows: np.ndarray, *statuses: int) -> np.ndarray:
        """Those of the rows that have one of these statuses."""
        return rows[self.has(rows, *statuses)]  # type: ignore[no-any-return]

    def has(self, rows: np.ndarray, *statuses: int) -> np.ndarray:
        """A mask of the rows that have one of these statuses."""
        own = self.status[rows]
        mask: np.ndarray = own == statuses[0]
        for status in statuses[1:]:
            mask |= own == status
        return mask

    def rewound_rows(self) -> np.ndarray:
        """The rows that the last rewind brought back and that are not yet done, in their order."""
        return self.having(self._table.find_living(self.rewound), *UNREAD, ASIDE)

    def drop_columns(self) -> None:
        """When the subscription is dropped."""
        del self._table.columns[f"status:{self.name}"], self._table.columns[f"failures:{self.name}"]
        if self.marks is not None:
            self.marks.drop_columns()

    def forget(self, rows: Rows, all_leased: bool) -> None:
        """Take rows that are being removed out of the counts."""
        left = count_of(rows)
        if all_leased:
            self.counts[LEASED] -= left
            return
        for status in (*UNREAD, ASIDE):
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
