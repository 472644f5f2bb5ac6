"""Finds where episodes end, in a first pass over the blocks, and marks that in a second.

A buffer starts a new episode in a lane after each end flag, so all that is needed is a flag on exactly the
steps that are last.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np

from rollstore_contrib.data._blocks import ABSENT, Block, items_of, take
from rollstore_contrib.data._format import Options
from rollstore_contrib.data._lanes import EPISODE, NO_LANE, end_flags, fingerprints, following_rows, lane_keys
from rollstore_contrib.data._names import FINAL, START
from rollstore_contrib.data._spool import Spool
from rollstore_contrib.data._suspicion import refuse_unused_columns

_UNKNOWN = -1  # in place of a fingerprint


class _Tail(NamedTuple):
    """The latest row of a lane."""

    lane: int
    row: int
    origin: int
    next_obs: int
    flagged: bool
    final: bool


class _Links(NamedTuple):
    """Each row that has a successor in this block. `before` counts from the first block, `after` in this."""

    before: np.ndarray
    after: np.ndarray
    same_file: np.ndarray
    next_obs: np.ndarray
    flagged: np.ndarray
    final: np.ndarray


class _Rows:
    """Row numbers that are collected in the first pass and looked up in the second."""

    def __init__(self) -> None:
        self._rows = array("q")
        self._sorted = True

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, rows: "np.ndarray | list[int] | _Rows") -> None:
        self._rows.frombytes(np.asarray(rows.all() if isinstance(rows, _Rows) else rows, np.int64).tobytes())
        self._sorted = False

    def all(self) -> np.ndarray:
        rows = np.frombuffer(self._rows, np.int64)
        if not self._sorted:
            rows.sort()
            self._sorted = True
        return rows

    def within(self, start: int, length: int) -> np.ndarray:
        rows = self.all()
        first, last = np.searchsorted(rows, [start, start + length])
        return np.asarray(rows[first:last] - start)


class Episodes:
    def __init__(self, options: Options, observations: Spool) -> None:
        self._options, self._report = options, options.report
        self._rows = self._lanes = self._links = self.final_rows = 0
        self._tails: dict[Any, _Tail] = {}
        self._ended: list[Any] = []  # the keys of the last block's tails that need not be kept any longer
        self._breaks = _Rows()  # rows whose next_obs is not the obs of the next step in the lane
        self._seams = _Rows()  # rows whose lane goes on in another file, with no next_obs to confirm it
        self._broken_seams = _Rows()
        self._cuts = _Rows()  # rows that are last without a flag
        self._inner_flags = _Rows()
        self._before_final = {"terminated": _Rows(), "truncated": _Rows()}
        # The obs that follows a row in a later block waits on disk, since it may be an image.
        self._observations = observations
        self._later_rows, self._later_places = array("q"), array("q")
        self._cuts_are = "truncated"
        self._has_ids = self._has_starts = self._derives_next_obs = self._repeats_obs = False

    def follow(self, block: Block) -> None:
        """The first pass. It leaves each row's lane in the episode column."""
        start, self._rows = self._rows, self._rows + block.length
        if not block.transitions and EPISODE not in block.columns:
            return
        keys, codes = lane_keys(block)
        has_ids, has_starts = EPISODE in block.columns, START in block.columns
        derives = block.transitions and "next_obs" not in block.columns
        self._has_ids |= has_ids
        self._has_starts |= has_starts
        self._derives_next_obs |= derives
        never = np.zeros(block.length, bool)
        starts, final = block.columns.pop(START, never), block.columns.get(FINAL, never)
        self.final_rows += int(final.sum())
        terminated, truncated = end_flags(block)
        ends = terminated | truncated | final
        obs = next_obs = np.full(block.length, _UNKNOWN)
        if {"obs", "next_obs"} <= block.columns.keys():
            obs, next_obs = (fingerprints(block.columns[name]) for name in ("obs", "next_obs"))

        by_id = self._ids_decide(block)
        links = self._link(
            block, start, keys, codes, _Links(never, never, never, next_obs, ends, final), by_id
        )
        after, same_file = links.after, links.same_file
        comparable = (links.next_obs != _UNKNOWN) & (obs[after] != _UNKNOWN)
        continues = comparable & (links.next_obs == obs[after])
        restarts = starts[after] | (~same_file & (by_id and block.fields is not None and not has_starts))
        inner = links.flagged & ~links.final & ~restarts & (same_file | has_starts)
        if by_id:
            self._inner_flags.add(links.before[inner])
        elif has_ids and block.transitions and self._options.episodes_from is None:
            # An id that comes up again further on is only used twice.
            adjacent = links.before + 1 == start + after
            self._refuse_inner_flags(block, after[inner & (adjacent | continues | ends[after])])
        unflagged = ~links.flagged | (inner & by_id)
        self._cuts.add(links.before[unflagged & restarts])
        linked = unflagged & ~restarts
        self._links += int(linked.sum())
        self._before_final["terminated"].add(links.before[linked & (final & terminated)[after]])
        self._before_final["truncated"].add(links.before[linked & (final & ~terminated)[after]])
        if not has_starts:
            self._breaks.add(links.before[linked & comparable & ~continues & same_file])
            self._broken_seams.add(links.before[linked & comparable & ~continues & ~same_file])
            self._seams.add(links.before[linked & ~comparable & ~same_file])
        if derives:
            inside = linked & same_file
            refuse_unused_columns(block, links.before[inside] - start, after[inside], self._options)
            earlier = linked & (links.before < start)
            for row, item in zip(links.before[earlier], _items(block, after[earlier]), strict=True):
                self._later_rows.append(row)
                self._later_places.append(self._observations.add(item))

    def _ids_decide(self, block: Block) -> bool:
        """Whether a flag counts only on the last row of its id, or the last before a start."""
        if self._options.episodes_from is not None:
            return self._options.episodes_from == "id" and EPISODE in block.columns
        known = block.layout is not None and (block.episode is not None or "episode" in (block.fields or ()))
        return (known and EPISODE in block.columns) or FINAL in block.columns

    def _link(
        self, block: Block, start: int, keys: list[Any], codes: np.ndarray, rows: _Links, by_id: bool
    ) -> _Links:
        """`rows` describes every row of the block, as if each had a successor."""
        following = following_rows(codes)
        stepping = np.array([key is not None for key in keys])[codes]
        here = np.flatnonzero((following >= 0) & stepping)
        firsts = np.unique(codes, return_index=True)[1].tolist()
        lasts = (block.length - 1 - np.unique(codes[::-1], return_index=True)[1]).tolist()
        lanes, earlier, ended = np.full(len(keys), NO_LANE), [], []
        for code, (key, first, last) in enumerate(zip(keys, firsts, lasts, strict=True)):
            if key is None:
                continue
            tail = self._tails.get(key)
            lanes[code] = lane = self._lanes if tail is None else tail.lane
            self._lanes += tail is None
            if tail is not None:
                earlier.append((tail.row, first, tail.origin == block.origin, *tail[3:]))
            flagged, final = bool(rows.flagged[last]), bool(rows.final[last])
            self._tails[key] = _Tail(
                lane, start + last, block.origin, int(rows.next_obs[last]), flagged, final
            )
            if final or (flagged and not by_id):
                ended.append(key)
        for key in self._ended:
            if self._tails[key].row < start:
                del self._tails[key]
        self._ended = ended
        block.columns[EPISODE] = lanes[codes]
        within = [start + here, following[here], np.ones(len(here), bool), *(part[here] for part in rows[3:])]
        across = np.array(earlier, np.int64).reshape(-1, len(within)).T
        return _Links(*(np.concatenate([b.astype(a.dtype), a]) for a, b in zip(within, across, strict=True)))

    def _refuse_inner_flags(self, block: Block, rows: np.ndarray) -> None:
        if len(rows):
            raise block.error(
                int(rows.min()),
                "the episode goes on after an end flag. Give --episodes-from id if only its last flag "
                "counts, or --episodes-from flags if each flag ends an episode",
            )

    def conclude(self, flagged: bool, exported: bool) -> None:
        """Choose the unflagged ends, now that all rows are known."""
        if not self._lanes:
            return
        notes, warnings, cuts = self._report.inferred, self._report.warnings, self._cuts
        cuts.add([tail.row for tail in self._tails.values() if not tail.flagged])
        breaks = len(self._breaks) + len(self._broken_seams)
        # Where most steps follow on from each other, one that does not starts a new episode.
        telling = 2 * breaks <= self._links
        if exported:  # each file numbers its own episodes, and steps may have left the buffer
            chosen, unexplained = [self._seams, self._broken_seams, *[self._breaks] * telling], 0
        elif self._has_ids:
            notes.append("Episodes come from the id column.")
            chosen = [self._broken_seams] * telling  # each file counts its episodes from 0
            unexplained = len(self._breaks) if telling else breaks
        else:
            basis = "the end flags" if flagged else "breaks in the observations"
            basis = "the files" if self._derives_next_obs and not flagged else basis
            notes.append(f"Episodes come from {'the marks of their starts' if self._has_starts else basis}.")
            unexplained = breaks if flagged and not telling else 0
            chosen = [self._seams] if unexplained else [self._seams, self._breaks, self._broken_seams]
        for rows in chosen:
            cuts.add(rows)
        if unexplained:
            warnings.append(
                f"In {unexplained:,} steps next_obs is not the obs of the episode's next step. If the rows "
                "are shuffled or interleaved, n-step returns and slices will be wrong: sort them, or name "
                "the episode column with --map episode=COLUMN."
            )
        if self._has_starts and not flagged:  # nothing says how they ended, unless the user does
            self._cuts_are = self._options.done_means or "truncated"
        if len(cuts):
            notes.append(
                f"{len(cuts):,} episodes end without a flag, so their last step is marked {self._cuts_are}."
            )
        if len(self._inner_flags):
            notes.append(f"{len(self._inner_flags):,} end flags lie inside their episode, and were cleared.")
        if self.final_rows:
            notes.append(
                f"{self.final_rows:,} rows hold only an episode's last observation, and are no steps."
            )
        if self._derives_next_obs and (len(cuts) or not self.final_rows):
            warnings.append(
                "There is no next_obs, so it is the obs of the episode's next step. The last step of each "
                "episode repeats its own obs, which matters if you bootstrap from a truncated step."
            )
        order = np.argsort(self._later_rows)
        self._later = np.array([self._later_rows, self._later_places], np.int64)[:, order]

    def mark(self, block: Block, start: int) -> Block:
        """The second pass, for the block that begins at the row `start`. It counts the episodes."""
        columns, length, report = block.columns, block.length, self._report
        if not start:
            report.episodes = report.terminated = report.truncated = 0
        if EPISODE not in columns:
            return block
        before_final = np.zeros(length, bool)
        for name, rows in self._before_final.items():
            _set(block, name, self._inner_flags.within(start, length), False)
            _set(block, name, last := rows.within(start, length), True)
            before_final[last] = True
        _set(block, self._cuts_are, self._cuts.within(start, length), True)
        terminated, truncated = end_flags(block)
        if block.transitions and "next_obs" not in columns:
            following, stops = following_rows(columns[EPISODE]), (terminated | truncated) & ~before_final
            sources = np.where(stops | (following < 0), np.arange(length), following)
            found = self._later[
                :, slice(*np.searchsorted(self._later[0], [start, start + length]))
            ].T.tolist()
            later = {
                row - start: self._observations.at(place) for row, place in found if not stops[row - start]
            }
            columns["next_obs"] = _patched(take(columns["obs"], sources), later)
        steps = ~columns.pop(FINAL, np.zeros(length, bool))
        counted = steps & (columns[EPISODE] != NO_LANE)
        report.terminated += int((terminated & counted).sum())
        report.truncated += int((truncated & counted).sum())
        report.episodes += int(((terminated | truncated) & counted).sum())
        return block if steps.all() else block.selection(np.flatnonzero(steps))


def _set(block: Block, name: str, rows: np.ndarray, value: bool) -> None:
    if len(rows):
        flags = block.columns.get(name, [ABSENT] * block.length).copy()
        for row in rows.tolist():
            flags[row] = value
        block.columns[name] = flags


def _items(block: Block, rows: np.ndarray) -> list[Any]:
    return items_of(take(block.columns["obs"], rows))


def _patched(column: Any, items: dict[int, Any]) -> Any:
    if isinstance(column, dict) and all(
        isinstance(i, dict) and i.keys() == column.keys() for i in items.values()
    ):
        return {
            key: _patched(part, {row: i[key] for row, i in items.items()}) for key, part in column.items()
        }
    if isinstance(column, np.ndarray) and all(
        isinstance(item, np.ndarray | np.generic) and item.shape == column.shape[1:]
        for item in items.values()
    ):
        column = column.astype(np.result_type(column, *{item.dtype for item in items.values()}), copy=False)
    elif items:
        column = items_of(column)
    for row, item in items.items():
        column[row] = item
    return column
