"""One reader over several buffers, such as expert and online data."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rollstore._api.protocols import Reader
from rollstore._api.reads import StrategySpec, UnitSpec
from rollstore._api.view import Conditions, FieldNames, View, given
from rollstore._base.arguments import real_number, seconds_to_wait, whole_number
from rollstore._base.errors import ConfigError
from rollstore._base.waiting import Deadline
from rollstore._batches import intake
from rollstore._batches.batch import Batch, batch_of, columns_of
from rollstore._records.column_set import ColumnSet, no_records
from rollstore._records.columns import OBJECT, Column
from rollstore._records.flags import END_FLAGS
from rollstore._records.numbering import renumbered


def mix(sources: Iterable[tuple[Reader, float]]) -> Reader:
    """A reader that fills each batch from these readers in exact shares.

    Where a share of a batch is not a whole number, the remainders carry over to later batches.
    `batch.sources` tells the readers apart, and `update_priorities` takes the ids of a mixed batch.
    """
    return _Mix(list(sources) if isinstance(sources, Iterable) else [sources])


class _Shares:
    def __init__(self, shares: np.ndarray) -> None:
        self._shares, self._owed = shares, np.zeros(len(shares))

    def counts(self, n: int) -> list[int]:
        exact = self._shares * n
        counts = np.floor(exact + 1e-9).astype(int)
        claims = np.where(exact - counts > 1e-9, exact - counts + self._owed, -np.inf)
        counts[np.argsort(-claims, kind="stable")[: n - counts.sum()]] += 1
        self._owed += exact - counts
        return counts.tolist()  # type: ignore[no-any-return]


class _Mix(Reader):
    def __init__(self, sources: list[tuple[Reader, float]]) -> None:
        if not all(isinstance(s, tuple | list) and len(s) == 2 and isinstance(s[0], Reader) for s in sources):
            raise ConfigError("mix takes a list of (reader, share)")
        shares = np.array([real_number("share", share) for _, share in sources])
        if not shares.sum():
            raise ConfigError("mix needs a reader with a share above 0")
        self._readers, self._shares = [reader for reader, _ in sources], shares / shares.sum()
        self._sample_shares, self._lock = _Shares(self._shares), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return mix, (list(zip(self._readers, self._shares.tolist(), strict=True)),)

    def sample(
        self,
        n: int,
        *,
        strategy: StrategySpec = "uniform",
        unit: UnitSpec = None,
        min_version: int | None = None,
        timeout: float | None = None,
        seed: int | None = None,
        fields: FieldNames = None,
        where: Conditions = None,
        distinct: bool = False,
    ) -> Batch:
        deadline = Deadline(seconds_to_wait(timeout))
        with self._lock:
            counts = self._sample_shares.counts(whole_number("n", n))
        parts = {}
        for source, (reader, count) in enumerate(zip(self._readers, counts, strict=True)):
            own_seed = (
                None if seed is None else (whole_number("seed", seed, 0) * len(counts) + source) % 2**62
            )
            if count:
                batch = reader.sample(
                    count,
                    strategy=strategy,
                    unit=unit,
                    min_version=min_version,
                    timeout=deadline.left,
                    seed=own_seed,
                    **given(fields, where) | ({"distinct": True} if distinct else {}),
                )
                parts[source] = columns_of(batch).with_columns(columns_of(batch).columns)
        return self._joined(parts)

    def scan(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        epochs: int | None = 1,
        offset: int = 0,
        shard: tuple[int, int] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        fields: FieldNames = None,
        where: Conditions = None,
        unit: UnitSpec = None,
    ) -> Iterator[Batch]:
        """Ends with the first reader that runs out, since the shares could not hold after that."""
        size, shares = whole_number("batch_size", batch_size), _Shares(self._shares)
        skipped, rest = divmod(whole_number("offset", offset, least=0), size)
        if rest:
            raise ConfigError(f"a mix resumes only at a multiple of the batch size, not at offset {offset}")
        offsets = sum(
            (np.array(shares.counts(size)) for _ in range(skipped)), np.zeros(len(self._readers), int)
        )
        # With drop_last, each reader must give all ranks equally many records.
        even = drop_last and shard is not None
        order: dict[str, Any] = {"shuffle": shuffle, "epochs": epochs, "shard": shard, "seed": seed}
        order |= given(fields, where) | ({} if unit is None else {"unit": unit})
        scans = [
            reader.scan(max(int(share * size), 1), offset=int(start), drop_last=even, **order)
            for reader, share, start in zip(self._readers, self._shares, offsets, strict=True)
        ]
        return self._interleave(scans, shares, size, drop_last)

    def _interleave(
        self, scans: list[Iterator[Batch]], shares: _Shares, size: int, drop_last: bool
    ) -> Iterator[Batch]:
        held = [no_records() for _ in scans]
        while True:
            parts = {}
            for source, count in enumerate(shares.counts(size)):
                while held[source].unit_count < count and (more := next(scans[source], None)) is not None:
                    held[source] = ColumnSet.join([held[source], columns_of(more)])
                parts[source] = held[source].take_units(slice(count))
                held[source] = held[source].take_units(slice(count, None))
            batch = self._joined(parts)
            is_full = columns_of(batch).unit_count == size
            if is_full or (len(batch) and not drop_last):
                yield batch
            if not is_full:
                return

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        whole_ids, checked = intake.ids_with_priorities(ids, priorities)
        own_ids, sources = np.divmod(whole_ids, len(self._readers))
        for source in np.unique(sources):
            self._readers[source].update_priorities(own_ids[sources == source], checked[sources == source])

    def view(self, *, fields: FieldNames = None, where: Conditions = None) -> View:
        return View(self, fields, where)

    def _joined(self, parts: dict[int, ColumnSet]) -> Batch:
        for source, part in parts.items():
            renumbered(part, source, len(self._readers)).meta.sources = source
            part.meta.probabilities = part.metadata("probabilities") * self._shares[source]
        # Expert data often has just one end flag. The other is then false, not missing.
        for path in [(name,) for name in END_FLAGS]:
            like = next((part.columns[path] for part in parts.values() if path in part.columns), None)
            for part in parts.values():
                if like and like.kind != OBJECT and path not in part.columns:
                    flags = np.zeros((len(part), *like.values.shape[1:]), like.values.dtype)
                    part.columns = part.columns | {path: Column(like.kind, flags)}
        return batch_of(ColumnSet.join(list(parts.values())))
