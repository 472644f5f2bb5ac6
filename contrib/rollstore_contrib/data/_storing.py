"""Writes checked blocks to the buffer: all of them or, after a failure, none."""

import contextlib
import fcntl
import hashlib
import math
import os
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from rollstore import Batch, Buffer, FullError, RecordError, WaitTimeoutError
from rollstore_contrib.data._blocks import (
    BLOCK_ROWS,
    Block,
    is_dense,
    is_gap,
    items_of,
    rows_per_block,
    weight,
)
from rollstore_contrib.data._lanes import NO_LANE
from rollstore_contrib.data._names import METADATA

_SHARE_OF_ROOM = 4  # a write that needed the whole buffer would wait for readers to empty it


class Groups:
    """A group without a stated size is all the rows that have its key, wherever they are."""

    def __init__(self) -> None:
        self._sizes = Counter[Any]()

    def count(self, block: Block) -> None:
        keys = _plain(block.columns.get(METADATA["group"], []))
        for row, key in enumerate(keys):
            if key is not None and not isinstance(key, int | str):
                raise block.error(row, f"a group must be text or a whole number, got {key!r}")
        if METADATA["group_size"] not in block.columns:
            self._sizes.update(key for key in keys if key is not None)

    def mark(self, block: Block) -> None:
        if METADATA["group"] in block.columns and METADATA["group_size"] not in block.columns:
            keys = _plain(block.columns[METADATA["group"]])
            block.columns[METADATA["group_size"]] = [self._sizes.get(key) for key in keys]


class Storer:
    def __init__(self, buffer: Buffer, timeout: float | None) -> None:
        self._buffer, self._timeout = buffer, timeout
        self._settings = buffer.stats()["settings"]

    def store(self, blocks: Callable[[], Iterator[Block]], digest: str, done: Callable[[int], None]) -> int:
        """Returns how many records were stored."""

        def writes() -> Iterator[Block]:
            return (part for block in blocks() for part in block.parts(self._rows_per_write(block)))

        with _Journal(f"{self._buffer!r} {digest}") as journal:
            if (killed := journal.unfinished()) and (first := next(blocks(), None)):
                # Any write with a key of that run gives the ids that it stored, and never those of others.
                attempt, count = killed
                for number in range(count):
                    with contextlib.suppress(FullError, WaitTimeoutError):
                        self._buffer.delete(self._write(next(first.parts(1)), attempt, number, 0))
            attempt, written, total = secrets.randbits(62), [], 0
            try:
                for number, block in enumerate(_with_groups_whole(writes())):
                    journal.begin(attempt, number + 1)
                    written.append(_compact(self._write(block, attempt, number, self._timeout)))
                    total += block.length
                    done(total)
            except BaseException as error:
                for ids in written:
                    self._buffer.delete(np.asarray(ids, np.int64))
                if isinstance(error, ValueError | FullError | WaitTimeoutError):  # no write is in doubt
                    journal.clear()
                if isinstance(error, FullError | WaitTimeoutError):
                    text = str(error).removesuffix(" Nothing was written.")
                    raise type(error)(
                        f"{text} The import was undone. Raise the capacity, set on_full='evict', or start "
                        "a reader and give a longer --timeout."
                    ) from None
                raise
            journal.clear()
        return sum(map(len, written))

    def _rows_per_write(self, block: Block) -> int:
        row_bytes = weight(block.columns) / block.length
        bounds = [self._settings["capacity"], self._settings["max_groups"]]
        bounds.append(self._settings["max_bytes"] and self._settings["max_bytes"] // max(row_bytes, 1))
        fitting = (max(1, int(bound) // _SHARE_OF_ROOM) for bound in bounds if bound is not None)
        return min([rows_per_block(row_bytes), *fitting])

    def _write(self, block: Block, attempt: int, number: int, timeout: float | None) -> np.ndarray:
        columns = block.columns
        metadata = {
            argument: _plain(columns.pop(name)) for argument, name in METADATA.items() if name in columns
        }
        if "episode" in metadata:  # offset, so as not to continue an episode that this handle has open
            lanes = metadata["episode"]
            metadata["episode"] = [None if lane == NO_LANE else attempt + lane for lane in lanes]
        try:
            whole = is_dense(columns) or (block.from_text and all(map(_holds_numbers, columns.values())))
            data = Batch(columns) if columns and whole else block.records()
            return self._buffer.write(data, **metadata, key=f"import {attempt} {number}", timeout=timeout)
        except RecordError as error:
            match = re.fullmatch(r"(?:record (\d+)[,:] )?(.*?)(?:\. Nothing was \w+\.)?", str(error), re.S)
            assert match is not None
            raise block.error(min(int(match[1] or 0), block.length - 1), match[2]) from None


def _holds_numbers(column: Any) -> bool:
    return isinstance(column, list) and set(map(type, column)) <= {int, float, bool}


def _with_groups_whole(blocks: Iterator[Block]) -> Iterator[Block]:
    """Rejoins a group that was cut between two blocks, since hooks judge a group by its one write."""
    held, held_group = None, (None, 0)
    for block in blocks:
        groups = _groups_of(block)
        if held is not None:
            count = min(_leading(groups, held_group), held_group[1] - held.length)
            if count:
                held = held.followed_by(block.part(0, count))
                block, groups = block.part(count, block.length), groups[count:]
            if not block.length:
                continue
            yield held
        held, held_group = None, groups[-1] if groups else (None, 0)
        if 0 < held_group[1] <= BLOCK_ROWS and (count := _leading(groups[::-1], held_group) % held_group[1]):
            start = block.length - count
            block, held = block.part(0, start), block.part(start, block.length)
        if block.length:
            yield block
    if held is not None:
        yield held


def _groups_of(block: Block) -> list[tuple[Any, int]]:
    """The key and size of each row's group. A size that the buffer will refuse counts as none."""
    keys, sizes = (_plain(block.columns.get(METADATA[name], [])) for name in ("group", "group_size"))
    return [(key, size if type(size) is int else 0) for key, size in zip(keys, sizes, strict=False)]


def _leading(items: list[Any], value: Any) -> int:
    return next((place for place, item in enumerate(items) if item != value), len(items))


def _plain(column: Any) -> list[Any]:
    """Metadata as Python values. Data frames turn whole numbers with gaps into floats with NaN."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        return column.tolist()  # type: ignore[no-any-return]
    items = (item.item() if isinstance(item, np.generic) else item for item in items_of(column))
    return [None if is_gap(item) else _whole(item) if isinstance(item, float) else item for item in items]


def _whole(number: float) -> float | None:
    if number.is_integer() and abs(number) < 2**53:
        return int(number)
    return None if math.isnan(number) else number


def _compact(ids: np.ndarray) -> np.ndarray | range:
    return range(ids[0], ids[-1] + 1) if len(ids) and (np.diff(ids) == 1).all() else ids


class _Journal:
    """A file in the user's cache that outlives an import which is killed, and says how far it came."""

    def __init__(self, identity: str) -> None:
        self._name = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32]
        self._file: IO[bytes] | None = None

    def __enter__(self) -> "_Journal":
        with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as opened:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollstore", "imports")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / self._name).touch()
            file = opened.enter_context(open(folder / self._name, "r+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # if it is held, that import is alive
            self._file = file
            opened.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    def unfinished(self) -> tuple[int, int] | None:
        match = self._file and re.fullmatch(rb"(\d{20}) (\d{20})", self._file.read())
        return (int(match[1]), int(match[2])) if match else None

    def begin(self, attempt: int, writes: int) -> None:
        if self._file is not None:
            os.pwrite(self._file.fileno(), b"%020d %020d" % (attempt, writes), 0)

    def clear(self) -> None:
        if self._file is not None:
            Path(self._file.name).unlink(missing_ok=True)
