"""Keeps the moments of a field for each block of ids, so that a summary loads only changed blocks."""

import numpy as np

from rollstore._engine.reading import Reading
from rollstore._engine.session import Session
from rollstore._format.state.records import Records
from rollstore._records.moments import Moments, merged, moments_of
from rollstore._selection.where import Where, matcher
from rollstore._tables.table import Rows

_BLOCK = 4096
_BYTES_AT_ONCE = 4 << 20
_MOST_SUMMARIES = 32

Signature = tuple[int, ...]
"""Changes whenever a block gains or loses a record, or has one updated."""


class Summaries:
    """It takes the lock for one piece at a time, so that other calls can go on."""

    def __init__(self, session: Session, reading: Reading) -> None:
        self._session, self._reading = session, reading
        self._known: dict[tuple[str, Where], dict[Signature, Moments | None]] = {}

    def moments(self, field: str, where: Where) -> Moments | None:
        with self._session:
            self._session.replica.sync()
            if where:
                self._reading.prepare_notes(where)
            known, records = self._known.pop((field, where), {}), self._session.replica.state.records
            blocks = _blocks(records, where)
            changed = {signature: ids.copy() for signature, ids in blocks.items() if signature not in known}
            at_once = max(_BYTES_AT_ONCE * records.count // max(records.bytes, 1), 1)
        for signature, ids in changed.items():
            pieces = (ids[start : start + at_once] for start in range(0, len(ids), at_once))
            known[signature] = merged((self._load(field, piece) for piece in pieces), field)
        with self._session:
            self._known[field, where] = known = {signature: known[signature] for signature in blocks}
            if len(self._known) > _MOST_SUMMARIES:
                del self._known[next(iter(self._known))]
            parts = list(known.values())
        return merged(parts, field)

    def _load(self, field: str, ids: np.ndarray) -> Moments | None:
        with self._session:
            batch = self._reading.look(lambda records: records.find_present(ids), False, (field,))
        return moments_of(batch, field)


def _blocks(records: Records, where: Where) -> dict[Signature, np.ndarray]:
    """The ids that a scan would give, in blocks."""
    table, all_count = records.table, records.count == records.table.count and not where
    rows: Rows = slice(table.first, table.end) if table.gapless else table.living()
    if not all_count:
        rows = table.living()
        rows = rows[records.visible(rows)]
        rows = rows[matcher(records, where)(rows)] if where else rows
    if not len(ids := table.ids[rows]):
        return {}
    starts = np.unique(ids.searchsorted(np.arange(ids[0] // _BLOCK, ids[-1] // _BLOCK + 1) * _BLOCK))
    stops = np.append(starts[1:], len(ids))
    # Stored ids only ever leave or come at the end, so the last one and their number tell the set.
    # Where some are left out, one may take another's place, and a hash has to tell.
    hashes = [0] * len(starts) if all_count else [hash(each.tobytes()) for each in np.split(ids, starts[1:])]
    updated = table.columns.get("updated")  # asking `track_updates` would add it to a buffer of format 1
    updates = (
        starts * 0
        if updated is None or updated.values is None
        else np.maximum.reduceat(updated[rows], starts)
    )
    signatures = zip(
        ids[stops - 1].tolist(), (stops - starts).tolist(), updates.tolist(), hashes, strict=True
    )
    bounds = zip(starts.tolist(), stops.tolist(), strict=True)
    return {signature: ids[start:stop] for signature, (start, stop) in zip(signatures, bounds, strict=True)}
