"""What the workers write, what they report, and the checker of that report. It knows nothing of Rollstore."""

import dataclasses
import random
import zlib
from collections import Counter, defaultdict
from typing import Any

import numpy as np

KILLED = "killed"
_ALLOWED_ERRORS = {"BackendError", "WaitTimeoutError", "LeaseLostError", KILLED}
LONGEST_CALL = 180


@dataclasses.dataclass
class Call:
    """By kind, `subject` and `result` are:

    write    the write's name                       the ids
    lease                                           (id, name, index, digest) for each record
    ack      what its lease gave
    verify                                          the problems
    """

    caller: str
    kind: str
    subject: Any
    began: float
    ended: float | None = None
    result: Any = None
    error: str | None = None
    message: str = ""

    @property
    def succeeded(self):
        return self.ended is not None and self.error is None

    @property
    def may_have_happened(self):
        return self.error in (None, "BackendError", KILLED)


def records_of(name):
    """The records of the write with this name. A few are large enough for a chunk of their own."""
    rng = random.Random(name)
    sizes = [rng.choices([0, 30, 1500, 150_000], [5, 70, 24, 1])[0] for _ in range(rng.randint(1, 5))]
    return [
        {
            "name": name,
            "index": index,
            "reward": rng.random(),
            "obs": np.frombuffer(rng.randbytes(size), "u1"),
        }
        for index, size in enumerate(sizes)
    ]


def metadata_of(name):
    number = zlib.crc32(name.encode())
    return {"priority": number % 7 + 0.5, "version": number % 1000, "group": name}


def digest(record, priority, version, group):
    obs = record["obs"]
    described = (
        sorted(record),
        record["reward"],
        obs.dtype.str,
        obs.shape,
        float(priority),
        int(version),
        group,
    )
    return zlib.crc32(obs.tobytes(), zlib.crc32(repr(described).encode()))


def violations(calls):
    """Each broken promise, as a line that starts with its kind. The buffer must have been emptied."""
    yield from _calls_end_well(calls)
    attempts, delivered, settled = defaultdict(list), defaultdict(list), defaultdict(list)
    for call in calls:
        if call.kind == "write":
            attempts[call.subject].append(call)
        elif call.kind == "lease" and call.succeeded:
            for record_id, name, index, found in call.result:
                delivered[name, index].append((record_id, found, call))
        elif call.kind == "ack" and call.may_have_happened:
            for _, name, index, _ in call.subject:
                settled[name, index].append(call)
    owners = Counter(record_id for each in delivered.values() for record_id in {d[0] for d in each})
    yield from (f"id reused: {record_id}" for record_id, count in owners.items() if count > 1)
    for name, tries in attempts.items():
        records = records_of(name)
        seen = [delivered.pop((name, index), []) for index in range(len(records))]
        stored = [call.result for call in tries if call.succeeded]
        if any(seen) and not any(call.may_have_happened for call in tries):
            yield f"refused but delivered: {name}"
        if any(seen) and not all(seen):
            yield f"partial: {name}"
        for index, (record, deliveries) in enumerate(zip(records, seen, strict=True)):
            if stored or deliveries:
                ids = {ids[index] for ids in stored}
                expected = digest(record, **metadata_of(name))
                found = _record_fares_well(ids, expected, deliveries, settled[name, index])
                yield from (f"{kind}: record {index} of {name}" for kind in found)
    yield from (f"never written: record {index} of {name}" for name, index in delivered)


def _calls_end_well(calls):
    for call in calls:
        if call.ended is None or call.ended - call.began > LONGEST_CALL:
            yield f"did not end: {call.kind} of {call.caller}"
        elif call.error is not None and call.error not in _ALLOWED_ERRORS:
            yield f"unexpected error: {call.kind} of {call.caller}: {call.message}"
        elif call.kind == "verify" and call.result:
            yield f"damaged: {call.result}"


def _record_fares_well(ids, expected, deliveries, settlements):
    # Being delivered is not enough: if that reader died or gave it back, the record must have come again.
    if not settlements:
        yield "lost"
    if any(found != expected for _, found, _ in deliveries):
        yield "altered"
    if len(ids | {record_id for record_id, _, _ in deliveries}) > 1:
        yield "stored twice"
    acknowledged = [call.ended for call in settlements if call.succeeded]
    if len(acknowledged) > 1:
        yield "acknowledged twice"
    elif acknowledged and any(lease.began > acknowledged[0] for _, _, lease in deliveries):
        yield "delivered after its acknowledgement"
