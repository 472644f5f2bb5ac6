"""Examples through `Buffer` of what the model cannot show: odd values, real waits and real time."""

import time
from typing import Any

import numpy as np

from rollstore._api.buffer import Buffer
from rollstore.testing._examples import awkward_records
from rollstore.testing._expecting import PATIENCE, NotApplicable, expect, expect_equal, expect_identical
from rollstore.testing._scratch import Scratch
from rollstore.testing._workers import in_thread
from rollstore.units import Groups


def _two_handles(scratch: Scratch, **settings: Any) -> tuple[Buffer, Buffer]:
    """The same one twice, where there can be no other."""
    name = scratch.name()
    first = scratch.buffer(name, **settings)
    return first, scratch.buffer(name) if scratch.has_handles else first


def round_trip(scratch: Scratch) -> None:
    """What one handle writes, another samples, scans and takes unchanged."""
    writer, reader = _two_handles(scratch)
    records = awkward_records()
    ids = np.concatenate([writer.write(records), *map(writer.write, records)])
    written = dict(zip(ids.tolist(), records * 2, strict=True))
    expect_equal("len(buffer)", len(reader), len(written))
    batches = [reader.sample(len(ids), strategy="lifo", timeout=PATIENCE), *reader.scan(5)]
    batches.append(reader.take(len(ids), timeout=PATIENCE))
    read = [each for batch in batches for each in zip(batch.ids.tolist(), batch.records(), strict=True)]
    expect_equal("the ids read", sorted(number for number, _ in read), sorted(list(written) * 3))
    for number, record in read:
        expect_identical(f"record {number}", record, written[number])


def waiting(scratch: Scratch) -> None:
    """A write wakes a waiting reader, and room admits waiting writes in order."""
    if scratch.shards > 1:
        raise NotApplicable("order holds only within a shard")
    writer, reader = _two_handles(scratch, capacity=1)
    taken = in_thread("a waiting take", lambda: reader.take(1, timeout=PATIENCE))
    time.sleep(0.05)
    writer.write({"number": 0})
    expect_equal("the record that a reader waited for", taken().records(), [{"number": 0}])
    writer.write({"number": 1})
    writes, deadline = [], time.monotonic() + PATIENCE
    for number in (2, 3):
        writes.append(in_thread("a waiting write", writer.write, {"number": number}))
        while reader.stats()["waiting_writes"] < len(writes):
            expect(time.monotonic() < deadline, "a write to a full buffer does not show as waiting")
            time.sleep(0.005)
    numbers = [reader.take(1, timeout=PATIENCE).records()[0]["number"] for _ in range(3)]
    expect_equal("the order of the writes that waited", numbers, [1, 2, 3])
    expect_equal("their ids", [write().tolist() for write in writes], [[2], [3]])


def real_time(scratch: Scratch) -> None:
    """A delay and a group's timeout run out on the real clock."""
    writer, reader = _two_handles(scratch, group_timeout=0.1)
    writer.write({"number": 0}, group="incomplete", group_size=2)
    writer.write({"number": 1}, group="whole")
    lease, started = reader.lease(1, unit=Groups(), timeout=PATIENCE), time.monotonic()
    lease.requeue(delay=0.1)
    expect_equal(
        "the delayed group", writer.take(1, unit=Groups(), timeout=PATIENCE).records(), [{"number": 1}]
    )
    expect(time.monotonic() - started >= 0.1, "a record came back before its delay was over")
    while not len(aside := reader.set_aside()) and time.monotonic() - started < PATIENCE:
        time.sleep(0.01)
    expect_equal("the records set aside", aside.records(), [{"number": 0}])


GUARANTEES = [round_trip, waiting, real_time]
