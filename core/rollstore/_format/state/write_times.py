"""When records were written, to within a small part of their age. No rule depends on it."""

import bisect

import msgspec

from rollstore._format.entries import UnixTime
from rollstore._tables.table import Table

_FINEST_SECONDS = 0.25
_CLOCKS_DIFFER_BY = 60.0  # beyond that, an earlier time counts too, so that one wrong clock stops nothing
_MOST_POINTS = 512


class WriteTimes(msgspec.Struct, array_like=True):
    """The records from each of `ids` up to the next were written at about that one's time, or 0: unknown."""

    ids: list[int] = []
    times: list[UnixTime] = []

    def add(self, first_id: int, time: float, table: Table) -> None:
        """A write was stored in the table."""
        if self.times and -_CLOCKS_DIFFER_BY < time - self.times[-1] < _FINEST_SECONDS:
            return
        self.ids.append(first_id)
        self.times.append(time)
        if len(self.ids) > _MOST_POINTS:
            self._thin_out(int(table.ids[table.first]))

    def of(self, record_id: int) -> float:
        """When the record was written, or a little earlier."""
        index = bisect.bisect_right(self.ids, record_id)
        return self.times[index - 1] if index else 0.0

    def _thin_out(self, oldest_id: int) -> None:
        start = max(bisect.bisect_right(self.ids, oldest_id) - 1, 0)
        ids, times, step = self.ids[start:], self.times[start:], _FINEST_SECONDS
        while len(ids) > _MOST_POINTS // 2:
            step *= 2
            kept = [n for n in range(len(ids)) if not n or times[n] // step != times[n - 1] // step]
            ids, times = [ids[n] for n in kept], [times[n] for n in kept]
        self.ids, self.times = ids, times
