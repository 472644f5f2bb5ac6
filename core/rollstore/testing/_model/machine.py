"""Makes the same random calls on real handles and on the model, which must agree after each."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from hypothesis import strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from rollstore._buffer import Buffer
from rollstore._lease import Lease
from rollstore._records.batch import Batch
from rollstore.testing._expecting import PATIENCE, expect_equal
from rollstore.testing._model import choices, reads, writes
from rollstore.testing._model.buffer import Client, Holding, Model, Record
from rollstore.testing._model.comparing import Outcome, both_succeed, expect_batch, first_ids
from rollstore.testing._model.handles import Handles
from rollstore.testing._scratch import Scratch
from rollstore.units import Slices

# A rule draws its arguments from a seed, as most depend on the state. Hypothesis orders and removes steps.
_RANDOM = strategies.randoms(use_true_random=True)
_MOST_HANDLES = 3


@dataclass(eq=False)
class _Pair:
    """A real handle and the model's."""

    label: str
    buffer: Buffer
    client: Client
    leases: dict[Holding, Lease] = field(default_factory=dict)


@dataclass
class Findings:
    """Of all examples together."""

    calls: int = 0
    records_read: int = 0
    failure: tuple[Exception, list[str]] | None = None  # the last, with the calls that led to it


class BufferMachine(RuleBasedStateMachine):
    def __init__(self, scratch: Scratch, focus: choices.Focus, folder: str, findings: Findings) -> None:
        super().__init__()
        self._scratch, self._focus, self._folder = scratch.__enter__(), focus, folder
        self._findings = findings
        self._calls: list[str] = []
        self._is_shared = scratch.in_ray or scratch.sharing != "private"
        self._pairs: list[_Pair] = []
        self._opened = 0

    def teardown(self) -> None:
        if isinstance(error := sys.exception(), Exception):
            self._findings.failure = error, self._calls
        self._scratch.__exit__(*sys.exc_info())

    @initialize(rng=_RANDOM)
    def create(self, rng: Random) -> None:
        settings = choices.settings(rng, self._focus)
        self._model, self._handles, self._flat = Model(settings), Handles(self._scratch), rng.random() < 0.5
        lease_seconds = 10 * PATIENCE if self._scratch.in_ray else choices.LEASE_SECONDS
        self._open(rng, self._model.open(), lease_seconds=lease_seconds, **settings)
        if self._is_shared:
            self._open(rng, self._model.open())

    @rule(rng=_RANDOM)
    def produce(self, rng: Random) -> None:
        self._step(rng, {self._write: 12, self._acquire: 1, self._release: 1, self._use_writer: 1})

    @rule(rng=_RANDOM)
    def consume(self, rng: Random) -> None:
        for _ in range(3):
            if len(self._model.visible) < 3:  # Hypothesis leaves whole rules out of some examples
                self._step(rng, {self._write: 1})
            self._step(rng, {self._lease: self._focus.leases, self._sample: 1 - self._focus.leases})
            if self._model.leases and rng.random() < 0.6:
                self._step(rng, {self._settle: 1})

    @rule(rng=_RANDOM)
    def manage(self, rng: Random) -> None:
        looks = {self._scan: 2, self._shuffle: 1, self._set_aside: 3, self._settle: 2}
        self._step(rng, looks | {self._update_priorities: 3, self._delete: 2, self._reconfigure: 2})

    @rule(rng=_RANDOM)
    def disturb(self, rng: Random) -> None:
        shared, local = self._is_shared, not self._scratch.in_ray
        upkeep = {self._compact: 2.0, self._restore: 1 if local else 0.2, self._pass_time: 5 * local}
        comings_and_goings = {self._reopen: 3 * shared, self._restart: local * shared * self._scratch.durable}
        self._step(rng, upkeep | comings_and_goings | {self._fall_silent: 3 * local * shared})

    def _step(self, rng: Random, weights: dict[Callable[[Random, _Pair], None], Any]) -> None:
        pair = rng.choice(self._pairs)
        if not self._scratch.in_ray and self._is_shared and rng.random() < 0.05:
            self._calls.append(f"# the reply to {pair.label}'s next append is lost")
            self._handles.lose_next_reply(pair.buffer)
        rng.choices(list(weights), list(weights.values()))[0](rng, pair)
        # Only through one handle, so that the others fall behind and must catch up.
        witness = pair if pair in self._pairs else self._pairs[-1]
        stats = witness.buffer.stats()
        for name, expected in self._model.stats().items():
            expect_equal(f"{witness.label}.stats()[{name!r}]", stats[name], expected)

    def _note(self, function: str, *args: Any, **keywords: Any) -> None:
        shown = [*map(repr, args), *(f"{name}={v!r}" for name, v in keywords.items() if v is not None)]
        self._calls.append(f"{function}({', '.join(shown)})")
        self._findings.calls += 1

    def _call(self, pair: _Pair, method: str, /, *args: Any, **keywords: Any) -> Outcome[Any]:
        self._note(f"{pair.label}.{method}", *args, **keywords)
        return Outcome(lambda: getattr(pair.buffer, method)(*args, **keywords))

    def _agree(self, real: Outcome[Any], modelled: Callable[[], Any]) -> None:
        if both_succeed(real, expected := Outcome(modelled)):
            expect_equal("the result", real.value, expected.value)

    def _expect_records(self, batch: Batch, records: list[Record], pair: _Pair) -> None:
        expect_batch(batch, [[reads.row_of(record, pair.client)] for record in records])

    def _some_ids(self, rng: Random) -> list[int]:
        """Mostly stored ones, with repeats and with ids that have left or are yet to come."""
        ids = [record.id for record in self._model.records] * 3
        return rng.choices([*ids, rng.randrange(self._model.totals["written"] + 2)], k=rng.randint(1, 3))

    def _write(self, rng: Random, pair: _Pair) -> None:
        for _ in range(rng.randint(1, 3)):  # with no look between them, single records are joined
            self._write_once(rng, pair)

    def _write_once(self, rng: Random, pair: _Pair) -> None:
        write = choices.write(rng, self._focus, self._flat)
        expected = Outcome(lambda: writes.write(self._model, pair.client, write))
        keywords = {name: _simplest(value) for name, value in write._asdict().items() if name != "data"}
        # With a timeout a write is parked and withdrawn; without one it may take the quickest path.
        keywords["timeout"] = (
            0.001 if rng.random() < 0.15 else 0 if self._is_shared or expected.error else None
        )
        data: Any = write.data[0] if len(write.data) == 1 else write.data
        data = Batch.from_records(write.data) if rng.random() < 0.2 else data
        self._note(f"{pair.label}.write", _Steps(write.data), **keywords)
        if both_succeed(real := Outcome(lambda: pair.buffer.write(data, **keywords)), expected):
            expect_equal("the ids", real.value.tolist(), expected.value)

    def _acquire(self, rng: Random, pair: _Pair) -> None:
        self._agree(self._call(pair, "acquire"), lambda: self._model.acquire(pair.client))

    def _release(self, rng: Random, pair: _Pair) -> None:
        self._agree(self._call(pair, "release"), lambda: self._model.release(pair.client))

    def _use_writer(self, rng: Random, pair: _Pair) -> None:
        model = self._model
        if any(model.settings[name] for name in (*writes.Load._fields, "samples_per_insert")):
            return  # its writes might wait
        nothing: list[Any] = [None] * len(data := choices.write(rng, self._focus, self._flat).data)
        self._note(f"with {pair.label}.writer() as writer: writer.write", _Steps(data))
        with pair.buffer.writer(max_age=PATIENCE) as writer:
            for record in data:
                writer.write(record)
        model.acquire(pair.client)
        writes.write(model, pair.client, writes.Write(data, None, nothing, nothing, None, nothing, None))
        model.release(pair.client)

    def _lease(self, rng: Random, pair: _Pair) -> None:
        read, method = choices.read(rng, self._focus, leasing=True), rng.choice(["lease", "lease", "take"])
        name = rng.choice([*self._model.settings["subscriptions"] * 10, "audit"])
        partial = rng.random() < 0.4
        real = self._call(pair, method, **read._asdict(), subscription=name, partial=partial, timeout=0)
        batch: Any = None if real.error else real.value if method == "take" else real.value.batch
        drawn = None if real.error else first_ids(batch)
        expected = Outcome(lambda: reads.lease(self._model, pair.client, read, name, partial, drawn))
        if both_succeed(real, expected):
            holding, units = expected.value
            expect_batch(batch, units)
            self._findings.records_read += len(batch)
            if holding and method == "take":
                self._model.ack([holding])
            elif holding:
                pair.leases[holding] = real.value
                self._calls[-1] += f"  # lease of {batch.ids.tolist()}"
        self._perhaps_start_again(rng, pair)

    def _sample(self, rng: Random, pair: _Pair) -> None:
        read = choices.read(rng, self._focus, leasing=False)
        real = self._call(pair, "sample", **read._asdict(), timeout=0)
        drawn = None if real.error else first_ids(real.value)
        expected = Outcome(lambda: reads.sample(self._model, pair.client, read, drawn))
        if both_succeed(real, expected):
            expect_batch(real.value, expected.value, all_fields=not isinstance(read.unit, Slices))
            self._findings.records_read += len(real.value)
        self._perhaps_start_again(rng, pair)

    def _perhaps_start_again(self, rng: Random, pair: _Pair) -> None:
        """Or an ended stream would refuse the writes of most of the example."""
        if self._model.stream == "ended" and rng.random() < 0.3:
            self._acquire(rng, pair)

    def _settle(self, rng: Random, pair: _Pair) -> None:
        pair = rng.choice([each for each in self._pairs if each.leases] or [pair])
        if not pair.leases:
            return
        model, holding = self._model, rng.choice(list(pair.leases))
        lease, how = pair.leases[holding], rng.choice(["ack", "ack all", "requeue", "fail", "fail"])
        label, settled = f"{pair.label}'s lease of {lease.batch.ids.tolist()}", [holding]
        if how == "ack all":
            settled = list(pair.leases)
            lost = [each for each in settled if each not in model.leases]
            self._agree(self._call(pair, "ack", *pair.leases.values()), lambda: model.ack(settled))
            settled = lost or settled
        elif how == "requeue":
            delay = rng.choice([0, 0, choices.FOR_EVER if rng.random() < 0.2 else choices.DELAY])
            self._note(f"({label}).requeue", delay)
            self._agree(Outcome(lambda: lease.requeue(delay)), lambda: model.give_back(holding, delay=delay))
        elif how == "fail" and holding in model.leases:
            self._note(f"with ({label}): fail")
            with contextlib.suppress(ZeroDivisionError), lease:
                raise ZeroDivisionError
            model.give_back(holding, failed=True)
        else:
            self._note(f"({label}).ack")
            self._agree(Outcome(lease.ack), lambda: model.ack([holding]))
        for each in settled:
            del pair.leases[each]

    def _update_priorities(self, rng: Random, pair: _Pair) -> None:
        ids = self._some_ids(rng)
        priorities = choices.priorities(rng, len(ids))
        real = self._call(pair, "update_priorities", ids, priorities)
        self._agree(real, lambda: self._model.update_priorities(ids, priorities))

    def _delete(self, rng: Random, pair: _Pair) -> None:
        ids = self._some_ids(rng)
        self._agree(self._call(pair, "delete", ids), lambda: self._model.delete(ids))

    def _set_aside(self, rng: Random, pair: _Pair) -> None:
        self._note(f"{pair.label}.set_aside")
        self._expect_records(pair.buffer.set_aside(), self._model.aside, pair)
        ids = [record.id for record in self._model.aside if rng.random() < 0.8] + self._some_ids(rng)
        self._agree(self._call(pair, "requeue", ids), lambda: self._model.requeue(ids))

    def _reconfigure(self, rng: Random, pair: _Pair) -> None:
        changes = choices.changes(rng, self._focus)
        self._note(f"{pair.label}.reconfigure", changes)
        real = Outcome(lambda: pair.buffer.reconfigure(**changes))
        self._agree(real, lambda: writes.reconfigure(self._model, changes))

    def _scan(self, rng: Random, pair: _Pair) -> None:
        plan: dict[str, Any] = {
            "batch_size": rng.choice([2, 3, 100]),
            "epochs": rng.choice([1, 1, 2]),
            "offset": rng.choice([0, 0, 1, 4]),
            "shard": rng.choice([(0, 1), (0, 1), (0, 2), (1, 2)]),
            "drop_last": rng.random() < 0.3,
        }
        batches, expected = list(self._call(pair, "scan", **plan).value), reads.scan(self._model, **plan)
        expect_equal("the sizes of the batches", list(map(len, batches)), list(map(len, expected)))
        for batch, records in zip(batches, expected, strict=True):
            self._expect_records(batch, records, pair)

    def _shuffle(self, rng: Random, pair: _Pair) -> None:
        def order(each: _Pair, offset: int) -> list[int]:
            batches = self._call(each, "scan", 8, shuffle=True, seed=1, offset=offset).value
            return [number for batch in batches for number in batch.ids.tolist()]

        whole = order(pair, 0)
        expect_equal("the shuffled ids", sorted(whole), [record.id for record in self._model.visible])
        expect_equal("the resumed shuffle", order(rng.choice(self._pairs), 2), whole[2:])

    def _compact(self, rng: Random, pair: _Pair) -> None:
        self._agree(self._call(pair, "compact"), lambda: None)

    def _open(self, rng: Random, client: Client, snapshot: str | None = None, **settings: Any) -> None:
        """A new handle must find all that is stored."""
        label, self._opened = f"b{self._opened}", self._opened + 1
        settings |= {"seed": rng.randrange(100), "cache_bytes": rng.choice([0, 200, 1 << 20])}
        self._note(f"{label} = {'restore' if snapshot else 'open'}", **settings)
        self._pairs.append(pair := _Pair(label, self._handles.open(snapshot, **settings), client))
        for batch in pair.buffer.scan(10_000):
            self._expect_records(batch, self._model.visible, pair)
        expect_equal(f"len({label})", len(pair.buffer), len(self._model.visible))

    def _close(self, pair: _Pair) -> None:
        self._pairs.remove(pair)
        self._agree(self._call(pair, "close"), lambda: self._model.close(pair.client))

    def _reopen(self, rng: Random, pair: _Pair) -> None:
        self._open(rng, self._model.open())
        if len(self._pairs) > _MOST_HANDLES or rng.random() < 0.6:
            self._close(pair)

    def _restart(self, rng: Random, pair: _Pair) -> None:
        for each in list(self._pairs):
            self._close(each)
        self._open(rng, self._model.open())

    def _restore(self, rng: Random, pair: _Pair) -> None:
        path = os.path.join(self._folder, "snapshot")
        self._note(f"{pair.label}.snapshot")
        pair.buffer.snapshot(path)
        while self._pairs:
            self._pairs.pop().buffer.close()
        self._open(rng, self._model.restore(pair.client), path)

    def _pass_time(self, rng: Random, pair: _Pair) -> None:
        seconds = rng.choice([choices.MOMENT, choices.DELAY, choices.GROUP_TIMEOUT, choices.LEASE_SECONDS])
        self._calls.append(f"# {seconds:g} s pass")
        self._handles.pass_time(seconds, [each.buffer for each in self._pairs])
        self._model.pass_time(seconds)

    def _fall_silent(self, rng: Random, pair: _Pair) -> None:
        pair = rng.choice([each for each in self._pairs if each.leases or each.client.acquired] or [pair])
        if len(self._pairs) == 1:
            self._open(rng, self._model.open())
        dies = rng.random() < 0.5
        self._calls.append(f"# {pair.label} {'dies' if dies else 'is paused'}, and lease_seconds pass")
        self._handles.pass_time(
            choices.LEASE_SECONDS, [each.buffer for each in self._pairs if each is not pair]
        )
        self._model.pass_time(choices.LEASE_SECONDS, silent=pair.client)
        if dies:
            self._handles.crash(pair.buffer)
            self._pairs.remove(pair)
            self._model.close(pair.client)
        witness = next(each for each in self._pairs if each is not pair)
        expect_equal(f"len({witness.label})", len(witness.buffer), len(self._model.visible))


def _simplest(value: Any) -> Any:
    """One value for all records, where they have the same."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


class _Steps(list[dict[str, Any]]):
    """Shows just what the rules depend on."""

    def __repr__(self) -> str:
        def show(step: dict[str, Any]) -> str:
            flags = [name for name in ("terminated", "truncated") if step[name]]
            return " ".join([f"{writes.size_of(step)} B", *flags, *["no label"] * ("label" not in step)])

        return f"<{', '.join(map(show, self))}>"
