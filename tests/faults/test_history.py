"""The checker passes a sound history, and fails on each fault that is planted in it."""

import dataclasses

import pytest

import rollstore
from tests.faults.history import INTERRUPTED, KILLED, Call, violations
from tests.faults.records import FRAMED, Seen, digest, metadata_of, records_of, seen_in, update_of
from tests.faults.steady import Sample, growth

NAME = next(name for name in map(str, range(100)) if len(records_of(name)) == 3)
SEEN = [
    Seen(10 + i, NAME, i, digest(record, **metadata_of(NAME))) for i, record in enumerate(records_of(NAME))
]


def write(error=None, name=NAME):
    return Call("writer", "write", name, 0, 1, None if error else [10, 11, 12], error)


def delivery(seen=SEEN, at=2, error=None):
    return [
        Call("reader", "lease", None, at, at + 1, seen),
        Call("reader", "ack", seen, at + 1, at + 2, None, error),
    ]


def call(kind, at, subject=None, result=None, error=None):
    return Call("worker", kind, subject, at, at + 0.1, result, error)


def stamped(*stamps):
    return [seen._replace(stamp=stamp) for seen, stamp in zip(SEEN, stamps, strict=True)]


def score(stamp, error=None):
    return call("score", 1.5, (stamp, [10, 11, 12]), error=error)


def kinds(calls):
    consumed = not any(each.kind == "get" for each in calls)
    return {violation.partition(":")[0] for violation in violations(calls, consumed)}


MARK, REWIND = call("mark", 1, "m"), call("rewind", 4.5, "m")
UPDATES = [write(), call("update", 2, "a"), call("update", 3, "b")]


SOUND = {
    "plain": [write(), *delivery()],
    "a write in doubt that landed": [write("BackendError"), *delivery()],
    "a write in doubt that did not": [write(KILLED)],
    "a lost lease": [write(), *delivery(error="LeaseLostError"), *delivery(at=5)],
    "an ack in doubt that landed": [write(), *delivery(error=KILLED)],
    "an ack in doubt that did not": [write(), *delivery(error=KILLED), *delivery(at=5)],
    "an interrupted write that landed": [write(INTERRUPTED), *delivery()],
    "a take": [write(), call("take", 2, result=SEEN)],
    "a rewind": [write(), MARK, *delivery(), REWIND, *delivery(at=5)],
    "a rewind in doubt that landed": [
        write(),
        MARK,
        *delivery(),
        call("rewind", 4.5, "m", error=KILLED),
        *delivery(at=5),
    ],
    "a rewind in doubt that did not": [write(), MARK, *delivery(), call("rewind", 4.5, "m", error=KILLED)],
    "a mark that is removed": [MARK, call("unmark", 2, "m", error=KILLED), call("marks", 3, result=[])],
    "the newest update": [*UPDATES, call("get", 4, result=stamped(*"bbb"))],
    "a late update in doubt": [
        *UPDATES,
        call("update", 1, "c", error=KILLED),
        call("get", 4, result=stamped(*"ccc")),
    ],
    "a score after one in doubt": [write(), score("a", KILLED), score("b"), *delivery(stamped(*"bbb"))],
    "a reservation that expired": [call("reserve", -5, NAME), write("WaitTimeoutError")],
    "a full buffer": [call("room", 0, 40, 40)],
}
PLANTED = [
    ([write()], {"lost"}),
    ([write(), delivery()[0]], {"lost"}),
    ([write(), *delivery(error="LeaseLostError")], {"lost"}),
    ([write(KILLED), *delivery(SEEN[:2])], {"partial"}),
    ([write(), *delivery([*SEEN[:2], SEEN[2]._replace(digest=0)])], {"altered"}),
    ([write(), *delivery(), *delivery(at=2.5)], {"acknowledged twice"}),
    ([write(), *delivery(), delivery(at=5)[0]], {"delivered after its acknowledgement"}),
    ([write(), *delivery(error=KILLED), *delivery([SEEN[0]._replace(id=20)], at=5)], {"stored twice"}),
    ([write(KILLED), *delivery([seen._replace(id=10) for seen in SEEN])], {"id reused"}),
    ([write("WaitTimeoutError"), *delivery()], {"refused but delivered"}),
    (delivery(), {"never written"}),
    ([Call("reader", "lease", None, 0)], {"did not end"}),
    ([dataclasses.replace(write(), ended=1000), *delivery()], {"did not end"}),
    ([write("CorruptionError")], {"unexpected error"}),
    ([Call("drainer", "verify", None, 0, 1, ["chunk 1 is missing"])], {"damaged"}),
    ([write(), call("take", 2, error=INTERRUPTED)], {"lost"}),
    ([call("sample", 2, result=[SEEN[0]._replace(digest=0)])], {"altered"}),
    ([write(), MARK, *delivery(), REWIND], {"lost"}),
    ([write(), *delivery(), call("mark", 4.2, "m"), REWIND, *delivery(at=5)], {"acknowledged twice"}),
    ([MARK, call("marks", 2, result=[])], {"mark lost"}),
    ([MARK, call("unmark", 2, "m"), call("marks", 3, result=["m"])], {"mark came back"}),
    ([*UPDATES, call("get", 4, result=stamped(*"abb"))], {"partial update"}),
    ([*UPDATES, call("get", 4, result=stamped(*"aaa"))], {"update lost"}),
    ([*UPDATES, call("get", 4, result=SEEN)], {"update lost"}),
    ([*UPDATES, call("get", 4, result=stamped(*"ccc"))], {"update never made"}),
    ([*UPDATES, call("get", 4, result=stamped(*"bbb")[:2])], {"lost"}),
    ([write(), score("a", KILLED), score("b", KILLED), *delivery(stamped(*"abb"))], {"partial update"}),
    ([write(), score("a", KILLED), score("b"), *delivery(stamped(*"aaa"))], {"update lost"}),
    ([write(), score("a", "LeaseLostError"), *delivery(stamped(*"aaa"))], {"update never made"}),
    ([write(), score("a", KILLED), *delivery()], {"delivered without its update"}),
    ([call("scorer's lease", 2, result=stamped(*"aaa"))], {"updated but not acknowledged"}),
    ([call("room", 0, 40, 41)], {"overbooked"}),
    ([call("reserve", 0.5, NAME), write("WaitTimeoutError")], {"no room in a reservation"}),
]


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_history_passes(case):
    assert kinds(SOUND[case]) == set()


@pytest.mark.parametrize(("calls", "expected"), PLANTED)
def test_a_planted_fault_is_found(calls, expected):
    assert kinds(calls) == expected


def test_a_wrong_frame_or_half_an_update_counts_as_altered():
    name = NAME + FRAMED
    record = records_of(name)[0]
    with rollstore.open(frames={"obs": 0}) as buffer:
        ids = buffer.write([record] * 3, **metadata_of(name)).tolist()
        buffer.update(ids, update_of("a", ids))
        buffer.update(ids[1:2], {"next_obs": [record["next_obs"][[0, 1, 2, 2]]]})
        buffer.update(ids[2:], {"stamp": ["b"]})
        found = [kinds([call("sample", 0, result=[seen])]) for seen in seen_in(buffer.get(ids))]
    assert found == [set(), {"altered"}, {"altered"}]


def test_a_sawtooth_is_flat_and_a_slope_is_not():
    flat = [Sample(10**8, 20, 10**6 * (look % 10)) for look in range(90)]
    assert growth(flat)[2] == []
    for name, step in {"memory": 200_000, "descriptors": 0.2, "stored": 100_000}.items():
        leaking = [s._replace(**{name: getattr(s, name) + step * look}) for look, s in enumerate(flat)]
        assert growth(leaking)[2] == [name]
