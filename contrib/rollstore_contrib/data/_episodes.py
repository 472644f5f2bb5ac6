"""Finds where episodes end, in a first pass over the blocks, and marks that in a second.

Steps are put in lanes by their episode id and their agent or environment. A buffer starts a new episode in
a lane after each end flag, so all that is needed is a flag on the steps that are last without one.
"""

import zlib
from array import array
from typing import Any, NamedTuple

import numpy as np

from rollstore_contrib.data._blocks import ABSENT, Block, is_gap, items_of, take
from rollstore_contrib.data._cells import flag
from rollstore_contrib.data._names import METADATA, actor_columns
from rollstore_contrib.data._report import ImportReport

EPISODE = METADATA["episode"]
NO_LANE = -1


class _Tail(NamedTuple):
    """The latest step of a lane, if it has no end flag."""

    lane: int
    row: int
    source: str
    next_obs: int | None


class Episodes:
    def __init__(self, report: ImportReport) -> None:
        self._report = report
        self._rows = self._lanes = self._links = 0
        self._tails: dict[Any, _Tail] = {}
        self._breaks = array("q")  # rows whose next_obs is not the obs of the next step in the lane
        self._seams = array("q")  # rows whose lane goes on in another file, with no next_obs to confirm it
        self._broken_seams = array("q")
        self._later_obs: dict[int, dict[int, Any]] = {}  # by the first row of a block, then by row
        self._block_of_tail: dict[int, int] = {}
        self._cuts = np.empty(0, np.int64)
        self._has_ids = self._derives_next_obs = False

    def follow(self, block: Block, transitions: bool) -> None:
        """The first pass. It leaves each row's lane in the episode column."""
        start, self._rows = self._rows, self._rows + block.length
        if not transitions and EPISODE not in block.columns:
            return
        self._has_ids |= EPISODE in block.columns
        keys, codes = _lane_keys(block, transitions)
        terminated, truncated = _end_flags(block)
        stepping = np.array([key is not None for key in keys])[codes]
        self._report.terminated += int((terminated & stepping).sum())
        self._report.truncated += int((truncated & stepping).sum())
        ends = terminated | truncated
        self._report.episodes += int((ends & stepping).sum())

        following = _following(codes)
        linked = np.flatnonzero((following >= 0) & ~ends & stepping)
        self._links += len(linked)
        obs = next_obs = None
        if {"obs", "next_obs"} <= block.columns.keys():
            obs, next_obs = (_fingerprints(block.columns[name]) for name in ("obs", "next_obs"))
            self._breaks.extend((start + linked[next_obs[linked] != obs[following[linked]]]).tolist())
        derives = transitions and obs is None
        self._derives_next_obs |= derives

        firsts = np.unique(codes, return_index=True)[1].tolist()
        lasts = (block.length - 1 - np.unique(codes[::-1], return_index=True)[1]).tolist()
        lanes = np.full(len(keys), NO_LANE)
        for code, (key, first, last) in enumerate(zip(keys, firsts, lasts, strict=True)):
            if key is None:
                continue
            tail = self._tails.pop(key, None)
            lanes[code] = self._lanes if tail is None else tail.lane
            self._lanes += tail is None
            if tail is not None:
                self._link(tail, block, first, None if obs is None else int(obs[first]))
            if not ends[last]:
                leads_to = None if next_obs is None else int(next_obs[last])
                self._tails[key] = _Tail(int(lanes[code]), start + last, block.source, leads_to)
                if derives:
                    self._block_of_tail[start + last] = start
        block.columns[EPISODE] = lanes[codes]

    def _link(self, tail: _Tail, block: Block, row: int, obs: int | None) -> None:
        self._links += 1
        same_file = tail.source == block.source
        if obs is not None and tail.next_obs is not None:
            if obs != tail.next_obs:
                (self._breaks if same_file else self._broken_seams).append(tail.row)
        elif not same_file:
            self._seams.append(tail.row)
        if (start := self._block_of_tail.pop(tail.row, None)) is not None:
            later = items_of(take(block.columns["obs"], np.array([row])))[0]
            self._later_obs.setdefault(start, {})[tail.row - start] = later

    def conclude(self, flagged: bool, exported: bool) -> None:
        """Choose the unflagged ends, now that all rows are known."""
        if not self._lanes:
            return
        notes, warnings = self._report.inferred, self._report.warnings
        cuts = array("q", (tail.row for tail in self._tails.values()))
        breaks = len(self._breaks) + len(self._broken_seams)
        # Where most steps follow on from each other, one that does not starts a new episode.
        telling = 2 * breaks <= self._links
        if exported:  # each file numbers its own episodes, and steps may have left the buffer
            cuts += self._seams + self._broken_seams + (self._breaks if telling else array("q"))
            unexplained = 0
        elif self._has_ids:
            notes.append("Episodes come from the id column.")
            cuts += self._broken_seams if telling else array("q")  # each file counts its episodes from 0
            unexplained = len(self._breaks) if telling else breaks
        else:
            basis = "the end flags" if flagged else "breaks in the observations"
            notes.append(
                f"Episodes come from {'the files' if self._derives_next_obs and not flagged else basis}."
            )
            unexplained = breaks if flagged and not telling else 0
            cuts += self._seams if unexplained else self._seams + self._breaks + self._broken_seams
        if unexplained:
            warnings.append(
                f"In {unexplained:,} steps next_obs is not the obs of the episode's next step. If the rows "
                "are shuffled or interleaved, n-step returns and slices will be wrong: sort them, or name "
                "the episode column with --map episode=COLUMN."
            )
        if cuts:
            notes.append(
                f"{len(cuts):,} episodes end without a flag, so their last step is marked truncated."
            )
        self._cuts = np.sort(np.array(cuts, np.int64))
        self._report.episodes += len(cuts)
        self._report.truncated += len(cuts)
        if self._derives_next_obs:
            warnings.append(
                "There is no next_obs, so it is the obs of the episode's next step. The last step of each "
                "episode repeats its own obs, which matters if you bootstrap from a truncated step."
            )

    def mark(self, block: Block, start: int, transitions: bool) -> None:
        """The second pass, for the block that begins at the row `start`."""
        columns = block.columns
        first, last = np.searchsorted(self._cuts, [start, start + block.length])
        if last > first:
            flags = columns.get("truncated", [ABSENT] * block.length).copy()
            for row in (self._cuts[first:last] - start).tolist():
                flags[row] = True
            columns["truncated"] = flags
        if transitions and "next_obs" not in columns:
            following, ends = _following(columns[EPISODE]), columns["terminated"] | columns["truncated"]
            rows = np.where(ends | (following < 0), np.arange(block.length), following)
            later = {row: obs for row, obs in self._later_obs.get(start, {}).items() if not ends[row]}
            columns["next_obs"] = _patched(take(columns["obs"], rows), later)


def _lane_keys(block: Block, transitions: bool) -> tuple[list[Any], np.ndarray]:
    """The distinct keys, and each row's place among them. Rows with the key None are in no episode."""
    names = [EPISODE] * (EPISODE in block.columns) + (actor_columns(block.columns) if transitions else [])
    if not names:
        return [()], np.zeros(block.length, np.int64)
    columns = [block.columns[name] for name in names]
    parts = [each.tolist() if isinstance(each, np.ndarray) else items_of(each) for each in columns]
    places: dict[Any, int] = {}
    codes = []
    for row, values in enumerate(zip(*parts, strict=True)):
        key = None
        if names[0] != EPISODE or not (is_gap(values[0]) or values[0] != values[0]):
            key = tuple(v if type(v) in (int, str) else _hashable(v) for v in values)
        elif transitions:
            raise block.error(row, "the episode id has no value")
        codes.append(places.setdefault(key, len(places)))
    return list(places), np.array(codes)


def _hashable(value: Any) -> Any:
    if is_gap(value) or (isinstance(value, float) and value != value):
        return None
    return value if isinstance(value, float | bytes | np.generic) else repr(value)


def _end_flags(block: Block) -> list[np.ndarray]:
    flags = []
    for name in ("terminated", "truncated"):
        column = block.columns.get(name, np.zeros(block.length, bool))
        if not isinstance(column, np.ndarray) or column.size != block.length:
            column = [_is_set(item) for item in items_of(column)]
        flags.append(np.asarray(column, bool).reshape(-1))
    return flags


def _is_set(item: Any) -> bool:
    try:
        return not is_gap(item) and flag(item)
    except ValueError:
        return False  # the buffer refuses it, if the row is a step


def _following(lanes: np.ndarray) -> np.ndarray:
    """For each row the next one in its lane, or -1."""
    order = np.argsort(lanes, kind="stable")
    same = lanes[order[:-1]] == lanes[order[1:]]
    following = np.full(len(lanes), -1)
    following[order[:-1][same]] = order[1:][same]
    return following


def _fingerprints(column: Any) -> np.ndarray:
    """A number for each row that is equal where the rows are, to the precision of float32."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        with np.errstate(over="ignore", invalid="ignore"):
            bits = (column.reshape(len(column), -1).astype(np.float32) + np.float32(0)).view(np.uint32)
        return np.fromiter(map(zlib.crc32, np.ascontiguousarray(bits)), np.int64, len(column))
    if isinstance(column, dict):
        return sum(
            _fingerprints(column[key]) * (zlib.crc32(str(key).encode(errors="replace")) >> 16 | 1)
            for key in column
        )  # type: ignore[return-value]
    return np.array([_fingerprint(item) for item in column], np.int64)


def _fingerprint(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        return int(_fingerprints(item[None])[0])
    return zlib.crc32(item.tobytes() if isinstance(item, np.ndarray) else ascii(item).encode())


def _patched(column: Any, items: dict[int, Any]) -> Any:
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
