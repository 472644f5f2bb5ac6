"""Actions on a `mix` of the buffer with a small one of expert records, which has a model of its own."""

import math
from random import Random
from typing import Any, NamedTuple

from rollstore._api.mix import mix
from rollstore._api.opening import open
from rollstore._batches.batch import Batch
from rollstore.testing._expecting import expect_equal
from rollstore.testing._model import choices, reads, writes
from rollstore.testing._model.buffer import Client, Model
from rollstore.testing._model.comparing import Outcome, both_succeed, expect_batch, first_ids
from rollstore.testing._model.example import Example, Pair
from rollstore.units import Slices


class _Watched:
    """A reader that notes its random picks, which a mix hides when its next source fails."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        self.drawn: list[int] | None = None

    def sample(self, n: int, **keywords: Any) -> Batch:
        self.drawn = None
        batch: Batch = self._reader.sample(n, **keywords)
        self.drawn = first_ids(batch)
        return batch

    def scan(self, batch_size: int, **keywords: Any) -> Any:
        return iter(self._reader.scan(batch_size, **keywords))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        self._reader.update_priorities(ids, priorities)


class _Source(NamedTuple):
    reader: _Watched
    model: Model
    client: Client
    share: float


def _counts(sources: list[_Source], before: int, n: int) -> list[int]:
    """After each batch, the first source's total is as near to its share as can be."""
    given, due = (math.floor(sources[0].share * total + 0.5) for total in (before, before + n))
    return [due - given, n - due + given]


def _from_source(row: reads.Row, place: int, share: float) -> reads.Row:
    mixed = {name: row[name] * 2 + place for name in ("ids", "episodes") if row[name] >= 0}
    if "probabilities" in row:
        mixed["probabilities"] = row["probabilities"] * share
    return row | mixed | {"sources": place}


def _sample(example: Example, mixed: Any, sources: list[_Source], rng: Random) -> None:
    def modelled(read: reads.Read, before: int) -> list[list[reads.Row]]:
        units = []
        for place, (source, n) in enumerate(zip(sources, _counts(sources, before, read.n), strict=True)):
            own = (
                reads.sample(source.model, source.client, read._replace(n=n), source.reader.drawn)
                if n
                else []
            )
            units += [[_from_source(row, place, source.share) for row in unit] for unit in own]
        return units

    before = 0
    for _ in range(3):
        read = example.some_read(rng, leasing=False)
        real = example.read(mixed, "mixed", read.narrowing.view, "sample", **read.keywords, timeout=0)
        if not both_succeed(real, expected := Outcome(modelled, read, before)):
            return
        expect_batch(real.value, expected.value, all_fields=not isinstance(read.unit, Slices))
        before += read.n
    ids, priority = real.value.ids.tolist(), rng.choice([0.5, 4.0])
    example.note("mixed.update_priorities", ids, priority)
    mixed.update_priorities(ids, priority)
    for number in ids:
        source = sources[number % 2]
        source.model.update_priorities(source.client, [number // 2], [priority])


def _scan(example: Example, mixed: Any, sources: list[_Source], rng: Random) -> None:
    size, skipped = rng.choice([1, 3, 4]), rng.choice([0, 0, 1])
    narrowing = example.some_narrowing(rng)
    if Outcome(narrowing.check, example.model).error:
        return
    left = [
        [
            _from_source(reads.row_of(record, each.client, narrowing.shown), place, each.share)
            for record in filter(narrowing.matches, each.model.visible)
        ]
        for place, each in enumerate(sources)
    ]
    expected: list[list[reads.Row]] = []
    while len(expected) <= skipped or len(expected[-1]) == size:  # it ends with the first that runs out
        counts = _counts(sources, len(expected) * size, size)
        expected.append([row for rows, n in zip(left, counts, strict=True) for row in rows[:n]])
        left = [rows[n:] for rows, n in zip(left, counts, strict=True)]
    expected = list(filter(None, expected[skipped:]))
    plan = {"batch_size": size, "offset": skipped * size, **narrowing.keywords}
    batches = example.read(mixed, "mixed", narrowing.view, "scan", **plan).value
    expect_equal("the sizes of the batches", list(map(len, batches)), list(map(len, expected)))
    for batch, rows in zip(batches, expected, strict=True):
        expect_batch(batch, [[row] for row in rows])


def read_mixed(example: Example, pair: Pair, rng: Random) -> None:
    indexed = example.model.settings["indexed"]
    model, share = Model({"indexed": indexed}, writes.admit), rng.choice([0.25, 0.5, 0.75])
    client = model.open()
    with open("queue://", indexed=indexed, seed=rng.randrange(100)) as expert:
        for _ in range(4):
            chosen = choices.write(rng, example.focus, example.shape)._replace(group_size=None, priority=None)
            expert.write(**chosen._asdict())
            writes.write(model, client, chosen)
        sources = [
            _Source(_Watched(expert), model, client, share),
            _Source(_Watched(pair.buffer), example.model, pair.client, 1 - share),
        ]
        example.calls.append(f"mixed = mix([(expert, {share}), ({pair.label}, {1 - share})])")
        mixed = mix([(source.reader, source.share) for source in sources])
        if rng.random() < 0.7:
            _sample(example, mixed, sources, rng)
        _scan(example, mixed, sources, rng)
