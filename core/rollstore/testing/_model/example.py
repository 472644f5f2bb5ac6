"""One real buffer beside one model, with the calls that both have had."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

from rollstore._api.buffer import Buffer
from rollstore._api.lease import Lease
from rollstore._base.waiting import Steps
from rollstore._batches.batch import Batch
from rollstore.strategies import Lifo
from rollstore.testing._expecting import PATIENCE, expect_equal
from rollstore.testing._model import choices
from rollstore.testing._model.buffer import Client, Holding, Model, Record, Waiting
from rollstore.testing._model.comparing import Outcome, both_succeed, expect_batch
from rollstore.testing._model.handles import Handles
from rollstore.testing._model.hooks import Curator
from rollstore.testing._model.narrowing import Narrowing
from rollstore.testing._model.reads import Freshest, Read, row_of
from rollstore.testing._model.updates import RECORD_BYTES
from rollstore.testing._model.writes import admit
from rollstore.testing._scratch import Scratch


@dataclass(eq=False)
class Pair:
    """A real handle and the model's, and likewise their leases and waiting writes."""

    label: str
    buffer: Buffer
    client: Client
    hook: Curator | None
    leases: dict[Holding, Lease] = field(default_factory=dict)
    writes: dict[Waiting, Steps[np.ndarray]] = field(default_factory=dict)

    def expect_observed(self, hook: str, ids: list[int]) -> None:
        """Since the action began, or since the last look."""
        if self.hook:
            expect_equal(f"the ids that {hook} saw", self.hook.seen.pop(hook, []), ids)

    def forget_observed(self) -> None:
        if self.hook:
            self.hook.seen.clear()

    def cancel_writes(self) -> None:
        while self.writes:
            self.writes.popitem()[1].close()


class Example:
    def __init__(self, scratch: Scratch, focus: choices.Focus, folder: str) -> None:
        self.scratch, self.focus = scratch, focus
        self.snapshot_path = os.path.join(folder, "snapshot")
        self.handles = Handles(scratch)
        self.pairs: list[Pair] = []
        self.calls: list[str] = []
        self.records_read = 0
        self._opened = 0

    def create(self, rng: Random) -> None:
        self.shape = choices.Shape(
            flat=rng.random() < 0.5, heavy=rng.random() < 0.1 + 0.4 * self.focus.changes
        )
        settings = choices.settings(rng, self.focus, self.shape)
        self.model = Model(settings, admit)
        lease_seconds = 10 * PATIENCE if self.scratch.is_remote else choices.LEASE_SECONDS
        self.open(rng, self.model.open(), lease_seconds=lease_seconds, **settings)
        if self.scratch.has_handles:
            self.open(rng, self.model.open())

    def open(self, rng: Random, client: Client, snapshot: str | None = None, **settings: Any) -> None:
        """A new handle must find all that is stored."""
        label, self._opened = f"b{self._opened}", self._opened + 1
        settings |= {"seed": rng.randrange(100), "cache_bytes": rng.choice([0, 200, 1 << 20])}
        client.curates, is_async = rng.random() < 0.25, rng.random() < 0.25
        hook = Curator() if client.curates else None
        settings |= {"hooks": [hook]} if hook else {}
        self.note(f"{label} = {'restore' if snapshot else 'open'}{'_async' * is_async}", **settings)
        buffer = self.handles.open(snapshot, limits={"record_bytes": RECORD_BYTES}, **settings)
        pair = Pair(label, self.handles.as_async(buffer) if is_async else buffer, client, hook)
        self.pairs.append(pair)
        self.scratch.at_end(pair.cancel_writes)
        self.expect_all_records(pair)

    def note(self, function: str, *args: Any, **keywords: Any) -> None:
        shown = [*map(repr, args), *(f"{name}={v!r}" for name, v in keywords.items() if v is not None)]
        self.calls.append(f"{function}({', '.join(shown)})")

    def call(self, pair: Pair, method: str, /, *args: Any, **keywords: Any) -> Outcome[Any]:
        self.note(f"{pair.label}.{method}", *args, **keywords)
        return Outcome(lambda: getattr(pair.buffer, method)(*args, **keywords))

    def read(
        self, reader: Any, label: str, view: Narrowing | None, method: str, /, **keywords: Any
    ) -> Outcome[Any]:
        """`sample` or `scan`, on a view of the reader if there is one. A scan is run to its end."""

        def call() -> Any:
            result = getattr(reader.view(**view.keywords) if view else reader, method)(**keywords)
            return list(result) if method == "scan" else result

        self.note(f"{label}.view(**{view.keywords}).{method}" if view else f"{label}.{method}", **keywords)
        return Outcome(call)

    def agree(self, real: Outcome[Any], modelled: Callable[[], Any]) -> None:
        if both_succeed(real, expected := Outcome(modelled)):
            expect_equal("the result", real.value, expected.value)

    def expect_records(
        self, batch: Batch, records: list[Record], pair: Pair, fields: list[str] | None = None
    ) -> None:
        expect_batch(batch, [[row_of(record, pair.client, fields)] for record in records])

    def expect_all_records(self, pair: Pair) -> None:
        expect_equal(f"len({pair.label})", len(pair.buffer), len(self.model.visible))
        for batch in pair.buffer.scan(1 << 30):
            self.expect_records(batch, self.model.visible, pair)

    def expect_stats(self, pair: Pair) -> None:
        stats = pair.buffer.stats()
        for name, expected in self.model.stats().items():
            expect_equal(f"{pair.label}.stats()[{name!r}]", stats[name], expected)

    def some_subscription(self, rng: Random) -> str:
        return str(rng.choice([*self.model.settings["subscriptions"] * 20, "audit"]))

    def some_narrowing(self, rng: Random, may_view: bool = True) -> Narrowing:
        return choices.narrowing(rng, self.focus, self.model.settings["indexed"], may_view)

    def some_read(self, rng: Random, leasing: bool) -> Read:
        read = choices.read(rng, self.focus, leasing)._replace(
            narrowing=self.some_narrowing(rng, not leasing)
        )
        if self.scratch.is_served and isinstance(read.strategy, Freshest):  # a server runs no client's code
            read = read._replace(strategy=Lifo())
        if leasing and read.narrowing.where and not self.model.settings["indexed"]:
            return read._replace(min_version=None)  # what is skipped would depend on the stored format
        return read

    def some_ids(self, rng: Random) -> list[int]:
        """Mostly stored ones, with repeats and with ids that have left or are yet to come."""
        ids = [record.id for record in self.model.records * 3 + self.model.kept]
        return rng.choices([*ids, rng.randrange(self.model.totals["written"] + 2)], k=rng.randint(1, 3))
