"""The checker passes a sound history, and fails on each fault that is planted in it."""

import dataclasses

import pytest

from tests.faults.history import KILLED, Call, digest, metadata_of, records_of, violations
from tests.faults.steady import Sample, growth

NAME = next(name for name in map(str, range(100)) if len(records_of(name)) == 3)
SEEN = [(10 + i, NAME, i, digest(record, **metadata_of(NAME))) for i, record in enumerate(records_of(NAME))]


def write(error=None, name=NAME):
    return Call("writer", "write", name, 0, 1, None if error else [10, 11, 12], error)


def delivery(seen=SEEN, at=2, error=None):
    return [
        Call("reader", "lease", None, at, at + 1, seen),
        Call("reader", "ack", seen, at + 1, at + 2, None, error),
    ]


def kinds(calls):
    return {violation.partition(":")[0] for violation in violations(calls)}


SOUND = {
    "plain": [write(), *delivery()],
    "a write in doubt that landed": [write("BackendError"), *delivery()],
    "a write in doubt that did not": [write(KILLED)],
    "a lost lease": [write(), *delivery(error="LeaseLostError"), *delivery(at=5)],
    "an ack in doubt that landed": [write(), *delivery(error=KILLED)],
    "an ack in doubt that did not": [write(), *delivery(error=KILLED), *delivery(at=5)],
}
PLANTED = [
    ([write()], {"lost"}),
    ([write(), delivery()[0]], {"lost"}),
    ([write(), *delivery(error="LeaseLostError")], {"lost"}),
    ([write(KILLED), *delivery(SEEN[:2])], {"partial"}),
    ([write(), *delivery([*SEEN[:2], (*SEEN[2][:3], 0)])], {"altered"}),
    ([write(), *delivery(), *delivery(at=2.5)], {"acknowledged twice"}),
    ([write(), *delivery(), delivery(at=5)[0]], {"delivered after its acknowledgement"}),
    ([write(), *delivery(error=KILLED), *delivery([(20, *SEEN[0][1:])], at=5)], {"stored twice"}),
    ([write(KILLED), *delivery([(10, *seen[1:]) for seen in SEEN])], {"id reused"}),
    ([write("WaitTimeoutError"), *delivery()], {"refused but delivered"}),
    (delivery(), {"never written"}),
    ([Call("reader", "lease", None, 0)], {"did not end"}),
    ([dataclasses.replace(write(), ended=1000), *delivery()], {"did not end"}),
    ([write("CorruptionError")], {"unexpected error"}),
    ([Call("drainer", "verify", None, 0, 1, ["chunk 1 is missing"])], {"damaged"}),
]


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_history_passes(case):
    assert kinds(SOUND[case]) == set()


@pytest.mark.parametrize(("calls", "expected"), PLANTED)
def test_a_planted_fault_is_found(calls, expected):
    assert kinds(calls) == expected


def test_a_sawtooth_is_flat_and_a_slope_is_not():
    flat = [Sample(10**8, 20, 10**6 * (look % 10)) for look in range(90)]
    assert growth(flat)[2] == []
    for name, step in {"memory": 200_000, "descriptors": 0.2, "stored": 100_000}.items():
        leaking = [s._replace(**{name: getattr(s, name) + step * look}) for look, s in enumerate(flat)]
        assert growth(leaking)[2] == [name]
