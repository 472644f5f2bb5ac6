"""Which rows of a block follow each other. A lane is the steps of one episode id and agent or environment."""

import zlib
from typing import Any

import numpy as np

from rollstore_contrib.data._blocks import Block, is_gap, items_of
from rollstore_contrib.data._cells import flag
from rollstore_contrib.data._names import METADATA, actor_columns

EPISODE = METADATA["episode"]
NO_LANE = -1


def lane_keys(block: Block) -> tuple[list[Any], np.ndarray]:
    """The distinct keys, and each row's place among them. Rows with the key None are in no episode."""
    names = [EPISODE] * (EPISODE in block.columns)
    if block.transitions and (block.fields is None or not names):
        names += actor_columns(block.columns)
    columns = [block.columns[name] for name in names]
    if not names or (block.episode is not None and len(names) == 1 and type(columns[0][0]) is tuple):
        return [tuple(column[0] for column in columns)], np.zeros(block.length, np.int64)
    if (
        len(names) == 1
        and isinstance(ids := columns[0], np.ndarray)
        and ids.ndim == 1
        and ids.dtype.kind in "iu"
    ):
        distinct, places = np.unique(ids, return_inverse=True)
        return [(each,) for each in distinct.tolist()], places
    parts = [each.tolist() if isinstance(each, np.ndarray) else items_of(each) for each in columns]
    known: dict[Any, int] = {}
    codes = []
    for row, values in enumerate(zip(*parts, strict=True)):
        key = None
        if names[0] != EPISODE or not (is_gap(values[0]) or values[0] != values[0]):
            key = tuple(v if type(v) in (int, str) else _hashable(v) for v in values)
        elif block.transitions:
            raise block.error(row, "the episode id has no value")
        codes.append(known.setdefault(key, len(known)))
    return list(known), np.array(codes)


def _hashable(value: Any) -> Any:
    if is_gap(value) or (isinstance(value, float) and value != value):
        return None
    return value if isinstance(value, float | bytes | np.generic) else repr(value)


def end_flags(block: Block) -> list[np.ndarray]:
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


def following_rows(lanes: np.ndarray) -> np.ndarray:
    """For each row the next one in its lane, or -1."""
    order = np.argsort(lanes, kind="stable")
    same = lanes[order[:-1]] == lanes[order[1:]]
    following = np.full(len(lanes), -1)
    following[order[:-1][same]] = order[1:][same]
    return following


def fingerprints(column: Any) -> np.ndarray:
    """A number for each row that is equal where the rows are, to the precision of float32."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        with np.errstate(over="ignore", invalid="ignore"):
            bits = (column.reshape(len(column), -1).astype(np.float32) + np.float32(0)).view(np.uint32)
        return np.fromiter(map(zlib.crc32, np.ascontiguousarray(bits)), np.int64, len(column))
    if isinstance(column, dict) and column:
        return sum(
            fingerprints(column[key]) * (zlib.crc32(str(key).encode(errors="replace")) >> 16 | 1) % (1 << 32)
            for key in column
        )  # type: ignore[return-value]
    return np.array([_fingerprint(item) for item in column], np.int64)


def _fingerprint(item: Any) -> int:
    if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biuf":
        return int(fingerprints(np.asarray(item)[None])[0])
    if isinstance(item, list):
        return zlib.crc32(np.array([_fingerprint(part) for part in item], np.int64).tobytes())
    return zlib.crc32(item.tobytes() if isinstance(item, np.ndarray) else ascii(item).encode())
