"""What the workers report, and the checker of that report. It knows nothing of Rollstore."""

import dataclasses
from collections import Counter, defaultdict
from typing import Any

from tests.faults.records import digest, metadata_of, records_of

KILLED, INTERRUPTED = "killed", "interrupted"
IN_DOUBT = {"BackendError", KILLED, INTERRUPTED}
ALLOWED_ERRORS = {"WaitTimeoutError", "LeaseLostError", *IN_DOUBT}
LONGEST_CALL = 180
LEASE_SECONDS = 1.0


@dataclasses.dataclass
class Call:
    """By kind, `subject` and `result` are:

    write                   the write's name            the ids
    lease, take, sample                                 a `Seen` for each record
    scorer's lease, get                                 the same
    ack                     what its lease gave
    score                   a stamp, and the ids
    update                  a stamp
    mark, unmark, rewind    the mark's name
    marks                                               the names of the marks
    reserve                 the next write's name
    room                    the capacity                the records stored plus those reserved
    verify                                              the problems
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
        return self.error is None or self.error in IN_DOUBT

    def precedes(self, other):
        """Whether it certainly took effect before the other began."""
        return self.succeeded and self.ended < other.began


class History:
    def __init__(self, calls):
        self._by_kind = defaultdict(list)
        for call in calls:
            self._by_kind[call.kind].append(call)

    def tried(self, *kinds):
        return [call for kind in kinds for call in self._by_kind[kind]]

    def possible(self, *kinds):
        return [call for call in self.tried(*kinds) if call.may_have_happened]

    def done(self, *kinds):
        return [call for call in self.tried(*kinds) if call.succeeded]


def violations(calls, consumed=True):
    """Each broken promise, as a line that starts with its kind. If `consumed`, the buffer was emptied."""
    yield from _calls_end_well(calls)
    history = History(calls)
    if consumed:
        yield from _writes_are_delivered(history)
    for check in (_looks_are_right, _updates_are_whole, _scores_are_kept, _marks_are_kept, _room_is_held):
        yield from check(history)


def _calls_end_well(calls):
    for call in calls:
        if call.ended is None or call.ended - call.began > LONGEST_CALL:
            yield f"did not end: {call.kind} of {call.caller}"
        elif call.error is not None and call.error not in ALLOWED_ERRORS:
            yield f"unexpected error: {call.kind} of {call.caller}: {call.message}"
        elif call.kind == "verify" and call.result:
            yield f"damaged: {call.result}"


def _writes_are_delivered(history):
    attempts, delivered, settled = defaultdict(list), defaultdict(list), defaultdict(list)
    for call in history.tried("write"):
        attempts[call.subject].append(call)
    for call in history.done("lease", "take"):
        for seen in call.result:
            delivered[seen.name, seen.index].append((seen.id, seen.digest, call))
    for call in _standing_acknowledgements(history):
        for seen in call.subject:
            settled[seen.name, seen.index].append(call)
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


def _standing_acknowledgements(history):
    """Without those that a rewind undid. One that a rewind may have undone is in doubt."""
    marks = defaultdict(list)
    for call in history.possible("mark"):
        marks[call.subject].append(call)
    rewinds = [(marks[call.subject], call) for call in history.possible("rewind") if marks[call.subject]]
    for ack in history.possible("ack"):
        # One trainer at a time makes these calls, so they begin in the order in which they take effect.
        undoing = [(tries[-1], call) for tries, call in rewinds if tries[0].began < ack.began < call.began]
        if not any(mark.precedes(ack) and rewind.succeeded for mark, rewind in undoing):
            yield dataclasses.replace(ack, error=KILLED) if undoing else ack
    for take in history.done("take"):  # it gives its batch even if the acknowledgement is in doubt
        yield dataclasses.replace(take, subject=take.result, error=KILLED)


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


def _looks_are_right(history):
    looks = history.done("sample", "get", "scorer's lease")
    for name, index, found in {(s.name, s.index, s.digest) for call in looks for s in call.result}:
        if found != digest(records_of(name)[index], **metadata_of(name)):
            yield f"altered: record {index} of {name}"


def _updates_are_whole(history):
    """Each `update` stamps all the records, so together they must act as one variable."""
    updates = {call.subject: call for call in history.possible("update")}
    done, writes = history.done("update"), history.done("write")
    for get in history.done("get"):
        stamps = {seen.stamp for seen in get.result}
        if {each for call in writes if call.precedes(get) for each in call.result} - {
            s.id for s in get.result
        }:
            yield f"lost: records that {get.caller} asked for"
        elif len(stamps) > 1:
            yield f"partial update: {sorted(map(str, stamps))}"
        elif (stamp := stamps.pop()) is not None and stamp not in updates:
            yield f"update never made: {stamp}"
        else:
            newest = next((call for call in reversed(done) if call.precedes(get)), None)
            if newest and (stamp is None or updates[stamp].precedes(newest)):
                yield f"update lost: {newest.subject}"


def _scores_are_kept(history):
    """A score is an `ack(update=)`, and readers wait for it. So each record gets exactly one."""
    for call in history.done("scorer's lease"):
        yield from (f"updated but not acknowledged: {seen.stamp}" for seen in call.result if seen.stamp)
    if not (scores := history.tried("score")):
        return
    found = {(seen.id, seen.stamp) for call in history.done("lease", "take") for seen in call.result}
    made = set()
    for call in filter(lambda call: call.may_have_happened, scores):
        stamp, ids = call.subject
        own = {(record_id, stamp) for record_id in ids}
        made |= own
        if own - found and (call.succeeded or own & found):
            yield f"{'partial update' if own & found else 'update lost'}: {stamp}"
    for record_id, stamp in found - made:
        yield f"update never made: {stamp}" if stamp else f"delivered without its update: {record_id}"


def _marks_are_kept(history):
    """The trainer rewinds only to its newest mark, so only `unmark` removes one."""
    kept, removed = set(), set()
    for call in sorted(history.possible("mark", "unmark", "marks"), key=lambda call: call.began):
        if call.kind == "unmark":
            kept.discard(call.subject)
        if not call.succeeded:
            continue
        if call.kind == "marks":
            yield from (f"mark lost: {name}" for name in kept.difference(call.result))
            yield from (f"mark came back: {name}" for name in removed.intersection(call.result))
        else:
            (kept if call.kind == "mark" else removed).add(call.subject)


def _room_is_held(history):
    for call in history.done("room"):
        if call.result > call.subject:
            yield f"overbooked: {call.result} of {call.subject}"
    reserved = {call.subject: call for call in history.done("reserve")}
    for write in history.tried("write"):
        room = reserved.get(write.subject)
        # After longer, the reservation may rightly have expired.
        if room and write.error == "WaitTimeoutError" and write.ended - room.began < LEASE_SECONDS:
            yield f"no room in a reservation: {write.subject}"
