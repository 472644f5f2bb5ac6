"""Follows a column in which each row names another by its id. A negative value names none."""

import numpy as np

from rollstore._tables.table import GONE, Table, TableColumn

# A guess saves calls but does more work for each row, so it pays for long walks from few rows.
_LEAST_GUESSED, _MOST_GUESSED = 6, 1 << 17


def walk(table: Table, links: TableColumn, end: int, rows: np.ndarray, length: int) -> np.ndarray:
    """`length` rows from each on, as [length, n]. One whose link is `end` repeats, and a lost one is GONE."""
    if length < _LEAST_GUESSED or length * len(rows) > _MOST_GUESSED or links.values is None:
        return _one_by_one(table, links, end, rows, length)
    # With one environment or a fixed number of them, the ids are evenly spaced.
    ids, offsets = table.ids[rows], np.arange(length)[:, None]
    guesses = ids + offsets * (links[rows] - ids)
    found = table.find(guesses.reshape(-1)).reshape(guesses.shape)
    found[0] = rows
    is_right = (links.values.take(found[:-1]) == guesses[1:]) & (found[1:] != GONE)
    reached = np.logical_and.accumulate(is_right).sum(axis=0)
    last = found[reached, np.arange(len(rows))]
    steps = np.where(offsets <= reached, found, np.where(links[last] == end, last, GONE))
    if np.count_nonzero(uneven := (reached < length - 1) & (table.find(links[last]) != GONE)):
        steps[:, uneven] = _one_by_one(table, links, end, rows[uneven], length)
    return steps


def _one_by_one(table: Table, links: TableColumn, end: int, rows: np.ndarray, length: int) -> np.ndarray:
    steps = np.empty((length, len(rows)), np.int64)
    steps[0] = rows
    for offset in range(1, length):
        linked = links[rows]
        rows = steps[offset] = np.where(linked == end, rows, table.find(linked))
    return steps


def within(table: Table, links: TableColumn, end: int, rows: np.ndarray, distance: int) -> np.ndarray:
    """These rows and the living ones up to `distance` links on, each once."""
    starts = rows
    if distance >= _LEAST_GUESSED:  # a row that leads to another of them reaches no more than that one
        rows = distinct(rows)
        linked = table.find(links[rows])
        starts = rows[rows.take(rows.searchsorted(linked), mode="clip") != linked]
    reached = walk(table, links, end, starts, distance + 1)[1:]
    return distinct(np.concatenate([rows, reached[reached != GONE]]))


def distinct(rows: np.ndarray) -> np.ndarray:
    """Sorted, and several times as fast as `np.unique`, which hashes."""
    rows = np.sort(rows)
    return rows[np.append(rows[1:] != rows[:-1], True)[: len(rows)]]  # type: ignore[no-any-return]
