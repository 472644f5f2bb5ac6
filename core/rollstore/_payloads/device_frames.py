"""Shared frames on a device. The host sees only their digests, and counts their uses."""

import sys
from collections.abc import Iterator

import numpy as np

from rollstore._payloads.device_pools import DevicePools
from rollstore._payloads.framed_pools import REFERENCE, FramedPools
from rollstore._records import tensors
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import ARRAY, OBJECT, Column, Columns, DeviceColumn, moved_to
from rollstore._records.dtypes import named_dtype
from rollstore._records.frames import Form, Framing
from rollstore._records.tensors import Device, Tensor
from rollstore._tables.table import Rows, listed

_LEAST_BLOCK_BYTES = 16 << 20
_PART_BYTES = 32 << 20  # bounds the memory that hashing and comparing take


class FrameBlocks:
    """Frames of one size as rows of bytes. It grows by blocks, so that it never holds two large copies."""

    def __init__(self, frame_bytes: int, device: Device) -> None:
        self.frame_bytes, self._device = frame_bytes, device
        self._blocks: list[Tensor] = []
        self._starts = [0]

    def reserve(self, needed: int, expected: int) -> None:
        torch, size = sys.modules["torch"], self._starts[-1]
        if (missing := needed - size) <= 0:
            return
        ample = max(missing, size // 8, _LEAST_BLOCK_BYTES // self.frame_bytes)
        for count in sorted({max(expected - size, ample), ample, missing}, reverse=True):
            try:
                with torch.inference_mode(False):  # or it could not be written to outside that mode
                    block = torch.empty((count, self.frame_bytes), dtype=torch.uint8, device=self._device)
            except RuntimeError as error:
                if count == missing or not tensors.is_out_of_memory(error):
                    raise
            else:
                self._blocks.append(block)
                self._starts.append(size + count)
                return

    def _by_block(self, numbers: np.ndarray) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Each block with its rows, and the places of those among the numbers unless they are all."""
        numbers = numbers.astype(np.int64)
        owners = np.searchsorted(self._starts, numbers, "right") - 1 if len(self._blocks) > 1 else np.zeros(1)
        used = np.flatnonzero(np.bincount(owners.astype(np.intp))).tolist()
        for owner in used:
            places = np.flatnonzero(owners == owner) if len(used) > 1 else None
            rows = (numbers if places is None else numbers[places]) - self._starts[owner]
            yield (
                self._blocks[owner],
                tensors.upload(rows, self._device),
                None if places is None else tensors.upload(places, self._device),
            )

    def put(self, numbers: np.ndarray, frames: Tensor) -> None:
        for block, rows, places in self._by_block(numbers):
            block.index_copy_(0, rows, frames if places is None else frames.index_select(0, places))

    def take(self, numbers: np.ndarray) -> Tensor:
        frames = None
        for block, rows, places in self._by_block(numbers):
            found = _words(block).index_select(0, rows)
            if places is None:
                return found.view(block.dtype)
            frames = block.new_empty((len(numbers), self.frame_bytes)) if frames is None else frames
            _words(frames).index_copy_(0, places, found)
        return frames

    def fill(self, numbers: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.take(numbers).cpu().numpy()


def _words(frames: Tensor, most: int = 8) -> Tensor:
    """Rows of bytes as rows of the widest integers that fit them."""
    width = next(width for width in (8, 4, 2, 1) if width <= most and not frames.shape[1] % width)
    return frames.view(tensors.torch_dtype(np.dtype(f"i{width}")))


class DeviceFramePool:
    """Like `FramePool`, for many frames at a time."""

    def __init__(self, frame_bytes: int, device: Device) -> None:
        self.holder, self._device = FrameBlocks(frame_bytes, device), device
        self._factors: Tensor = None
        self._number_of: dict[int, int] = {}  # by digest
        self._digests, self._uses = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self._count = 0  # of the numbers that have been given out
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return (self._count - len(self._free)) * self.holder.frame_bytes

    def _digests_of(self, frames: Tensor) -> np.ndarray:
        words = _words(frames, most=4)  # a product would lose most of a difference in a word's highest bits
        if self._factors is None:
            factors = np.random.default_rng(0).integers(-(2**63), 2**63, words.shape[1]) | 1
            self._factors = tensors.upload(factors, self._device)
        return (words * self._factors).sum(1).cpu().numpy()  # type: ignore[no-any-return]

    def add(self, frames: Tensor, expected: int) -> np.ndarray:
        """The number of each row of bytes. A digest only says which frame to compare it with."""
        digests, firsts, kinds = np.unique(self._digests_of(frames), return_index=True, return_inverse=True)
        known = np.array([self._number_of.get(digest, -1) for digest in digests.tolist()])
        held: list[np.ndarray] = []
        try:
            if len(new := np.flatnonzero(known < 0)):
                known[new] = self._add_new(frames, firsts[new], digests[new], expected)
                held.append(known[new])
            numbers = known[kinds]
            differs = (_words(self.holder.take(numbers)) != _words(frames)).any(1).cpu().numpy()
            if len(others := np.flatnonzero(differs)):
                numbers[others] = self._add_new(frames, others, digests[kinds[others]], expected)
                held.append(numbers[others])
            np.add.at(self._uses, numbers, 1)
            return numbers
        finally:
            for each in held:
                self.release(each)

    def _add_new(self, frames: Tensor, rows: np.ndarray, digests: np.ndarray, expected: int) -> np.ndarray:
        """Each has one use."""
        kept = max(len(self._free) - len(rows), 0)
        count = self._count + len(rows) - (len(self._free) - kept)
        numbers = np.array([*self._free[kept:], *range(self._count, count)])
        self.holder.reserve(count, expected)
        self.holder.put(numbers, frames.index_select(0, tensors.upload(rows, self._device)))
        if count > len(self._uses):
            self._uses, self._digests = (np.pad(each, (0, count)) for each in (self._uses, self._digests))
        del self._free[kept:]
        self._count, self._uses[numbers], self._digests[numbers] = count, 1, digests
        self._number_of.update(zip(digests.tolist(), numbers.tolist(), strict=True))
        return numbers

    def release(self, numbers: np.ndarray) -> None:
        numbers = numbers.ravel()
        np.subtract.at(self._uses, numbers, 1)
        for number in np.unique(numbers[self._uses[numbers] == 0]).tolist():
            if self._number_of.get(digest := self._digests.item(number)) == number:
                del self._number_of[digest]
            self._free.append(number)


class DeviceFramedPools(FramedPools):
    """Columns of one shape share their frames on the device. Other values share them on the host."""

    pools: DevicePools

    def __init__(self, pools: DevicePools, device: Device) -> None:
        super().__init__(pools)
        self._device = device
        self._by_size: dict[int, DeviceFramePool] = {}

    @property
    def frame_bytes(self) -> int:
        return super().frame_bytes + sum(pool.nbytes for pool in self._by_size.values())

    def share_on_device(self, batch: ColumnSet, framing: Framing, capacity: int) -> ColumnSet:
        """Take in the frames, or else change nothing. Put the result in `pools`, or `discard` it."""
        shared: Columns = {}
        try:
            for path, column in batch.columns.items():
                kind, dtype, shape = column.layout()
                if not framing.shares(path):
                    shared[path] = column
                    continue
                is_numeric = kind != OBJECT and tensors.torch_dtype(dtype) is not None
                form = framing.form_of(path, np.empty(shape, dtype)) if is_numeric else None
                if is_numeric and form is None:
                    shared[path] = column
                elif form is not None and (index := self._index_on_device(form)) is not None:
                    tensor = moved_to({path: column}, self._device)[path].tensor
                    shared[path] = self._references(tensor, index, capacity)
                    self._fields.add(path[0])
                else:
                    shared |= self.share(ColumnSet({path: column}, batch.length), framing).columns
        except BaseException:
            self.discard(ColumnSet(shared, batch.length))
            raise
        return ColumnSet(shared, batch.length)

    def _index_on_device(self, form: Form) -> int | None:
        size = form.frame_bytes
        pool = self._by_size.get(size) or DeviceFramePool(size, self._device)
        if (index := self._register(form, pool)) is not None:
            self._by_size[size] = pool
        return index

    def _references(self, tensor: Tensor, index: int, capacity: int) -> Column:
        form, pool = self._forms[index]
        step, parts = max(_PART_BYTES // form.nbytes, 1), []
        # A step brings one new frame, and the first of an episode a few more.
        expected = capacity + capacity // 100
        try:
            for part in tensors.bits(tensor).split(step):
                part = part.movedim(form.axis + 1, 1) if form.axis else part
                frames = part.new_empty(part.shape).copy_(part).view(-1).view(sys.modules["torch"].uint8)
                parts.append(pool.add(frames.view(-1, form.frame_bytes), expected))
        except BaseException:
            for numbers in parts:
                pool.release(numbers)
            raise
        references = np.full((len(tensor), 1 + form.frame_count), index, np.int32)
        references[:, 1:] = np.concatenate(parts).reshape(len(tensor), -1)
        return Column(ARRAY, references.view(REFERENCE))

    def _assembled(self, column: Column) -> Column:
        if column.layout()[1] == REFERENCE:
            numbers = column.values.view(np.int32)
            if len(numbers) and not np.count_nonzero(numbers[:, 0] != numbers[0, 0]):
                form, pool = self._forms[numbers.item(0)]
                if isinstance(holder := pool.holder, FrameBlocks):
                    return DeviceColumn.of(_values(holder.take(numbers[:, 1:].ravel()), form), ARRAY)
        return column if column.tensor is not None else super()._assembled(column)

    def release(self, rows: Rows) -> None:
        for part in self.pools.host_parts(listed(rows), self._fields):
            self._unshare(part)
        self.pools.release(rows)

    def discard(self, shared: ColumnSet) -> None:
        on_host = {path: column for path, column in shared.columns.items() if column.tensor is None}
        self._unshare(ColumnSet(on_host, shared.length))


def _values(frames: Tensor, form: Form) -> Tensor:
    dtype, shape = tensors.torch_dtype(named_dtype(form.dtype)), list(form.shape)
    if not form.axis:
        return frames.view(dtype).view(-1, *shape)
    layers = shape.pop(form.axis)
    stacks = tensors.bits(frames.view(dtype)).view(-1, layers, *shape)
    return tensors.as_dtype(stacks.movedim(1, form.axis + 1).contiguous(), dtype)
