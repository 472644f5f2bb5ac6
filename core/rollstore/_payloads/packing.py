"""Cuts records into chunks that each hold their frames once.

No chunk refers to another, so damage costs only its own records, and it can be dropped on its own.
"""

import itertools

import numpy as np

from rollstore._format.packed import MOST_BYTES, REFERENCE, Forms, Packed
from rollstore._format.row_checksums import digest
from rollstore._format.state.chunks import CHUNK_BYTES
from rollstore._payloads.frame_pool import FrameList, FramePool
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, OBJECT, Column, objects
from rollstore._records.frames import Framed, Framing, framed_in, replaced
from rollstore._records.sizes import measure

CHUNK_RECORDS = 4096
# Each cut stores a stack of frames again for every environment, so interleaved ones need larger chunks.
_CHUNK_SIZES = [CHUNK_BYTES * factor for factor in (1, 4, 16, 64)]
_TOLERATED_COPIES = 1.15


class Packing:
    """Numbers the frames of some records."""

    def __init__(self, batch: ColumnSet, framing: Framing) -> None:
        pool = FramePool(FrameList(framing.compress))
        self._source, self._stored = ColumnSet(batch.columns, batch.length), pool.holder.stored
        self._records, self._forms = ColumnSet(dict(batch.columns), batch.length), Forms()
        for path, column in batch.columns.items():
            if column.kind == OBJECT:
                items = (framing.framed(path, item, pool.add) for item in column.values)
                self._records.columns[path] = objects(items, batch.length)
            elif form := framing.form_of(path, column.values[0]):
                numbers = pool.add(form.cut(column.values)).reshape(batch.length, -1)
                self._records.columns[path], self._forms[path] = Column(ARRAY, numbers), form
        self._numbers_of = self._numbers_by_record() if self._stored else []

    @classmethod
    def of(cls, batch: ColumnSet, sizes: np.ndarray, framing: Framing | None) -> "Packing | None":
        """None if the records are to be stored as they are."""
        if framing is None or sizes.max() > MOST_BYTES:
            return None
        packing = cls(batch, framing)
        return packing if packing.has_frames else None

    @property
    def has_frames(self) -> bool:
        return bool(self._stored)

    def _numbers_by_record(self) -> list[set[int]]:
        found: list[set[int]] = [set() for _ in range(self._records.length)]
        for path, column in self._records.columns.items():
            if path in self._forms:
                for own, numbers in zip(found, column.values.tolist(), strict=True):
                    own.update(numbers)
            elif column.kind == OBJECT:
                for own, item in zip(found, column.values, strict=True):
                    own.update(*(framed.numbers.tolist() for framed in framed_in(item)))
        return found

    def chunk_lengths(self, sizes: np.ndarray) -> list[int]:
        """Of the smallest chunks that store few frames twice. `sizes` are those of the plain records."""
        count, least = self._records.length, sum(map(len, self._stored))
        plain, light = (np.broadcast_to(each, count).tolist() for each in (sizes, measure(self._records)))
        for chunk_size in _CHUNK_SIZES:
            lengths, total = self._cut(plain, light, chunk_size)
            if total <= _TOLERATED_COPIES * least:
                break
        return lengths

    def _cut(self, plain: list[int], light: list[int], chunk_size: int) -> tuple[list[int], int]:
        """The lengths, and the bytes of the frames in all the chunks."""
        lengths, held = [0], set[int]()
        total = frame_bytes = light_bytes = plain_bytes = 0
        for numbers, own_plain, own_light in zip(self._numbers_of, plain, light, strict=True):
            added = self._bytes_of(numbers - held)
            is_full = (added and frame_bytes + added > chunk_size) or light_bytes + own_light > chunk_size
            if lengths[-1] and (
                is_full or plain_bytes + own_plain > MOST_BYTES or lengths[-1] == CHUNK_RECORDS
            ):
                lengths.append(0)
                held, added = set(), self._bytes_of(numbers)
                frame_bytes = light_bytes = plain_bytes = 0
            lengths[-1] += 1
            held |= numbers
            total, frame_bytes = total + added, frame_bytes + added
            light_bytes, plain_bytes = light_bytes + own_light, plain_bytes + own_plain
        return lengths, total

    def _bytes_of(self, numbers: set[int]) -> int:
        return sum([len(self._stored[number]) for number in numbers])

    def chunk(self, rows: slice, start: int | None = None) -> Packed:
        """These records with the frames that they need."""
        numbers = sorted(set[int]().union(*self._numbers_of[rows]))
        frames = [self._stored[number] for number in numbers]
        sizes = list(map(len, frames))
        offsets = list(itertools.accumulate(sizes[:-1], initial=0)) if sizes else []
        references = np.array([offsets, sizes, list(map(digest, frames))], REFERENCE).T
        known = np.array(numbers)

        def refer(value: object) -> object:
            if type(value) is not Framed:
                return value
            return Framed(value.form, references[known.searchsorted(value.numbers)])

        records = self._records.take(rows)
        for path, column in records.columns.items():
            if path in self._forms:
                column.values = references[known.searchsorted(column.values)]
            elif column.kind == OBJECT:
                column.values = objects(
                    (replaced(item, refer) for item in column.values), len(records)
                ).values
        return Packed(records, self._forms, b"".join(frames), start, self._source.take(rows))
