"""What the model holds, and the life of records, leases and the stream."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollstore._base.errors import LeaseLostError, RecordError, RollstoreError
from rollstore._format.state.dropping import DROP_REASONS

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["capacity", "max_bytes", "max_groups", "max_deliveries", "group_timeout"]),
    **dict.fromkeys(["min_size", "samples_per_insert", "sample_tolerance", "max_uses", "min_group_size"]),
    "on_full": "block",
    "evict": "oldest",
    "subscriptions": ["default"],
    "keep_consumed": False,
    "fields": {},
    "required_fields": [],
    "min_writers": 1,
    "wait_for": {},
    "indexed": [],
    "frames": {},
    "compress": None,
}

UNREAD = ("ready", "leased", "delayed")

Key = int | str | None


def size_of(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    return len(value or "") if isinstance(value, str | None) else int(value.nbytes)


def value_of(data: Any, dotted_name: str) -> Any:
    """None if there is none."""
    for name in dotted_name.split("."):
        data = data.get(name) if isinstance(data, dict) else None
    return data


class Write(NamedTuple):
    """The arguments of one `write`, with metadata for each record."""

    data: list[dict[str, Any]]
    priority: list[float] | None
    version: list[int | None]
    group: list[Key]
    group_size: int | None
    episode: list[Key]
    key: Key
    attempt: list[int] | None = None


@dataclass(eq=False)
class Offer:
    """One record of a write, after the hook and the casts."""

    data: dict[str, Any]
    priority: float | None
    version: int | None
    group: Key
    group_size: int | None
    episode: Key
    attempt: int = 0
    dropped: bool = False
    lacking: bool = False  # a field that was required when the write started
    discarded: bool = False  # by a rewind, while it waited


@dataclass(eq=False)
class Group:
    key: int | str
    size: int
    arrived: int = 0
    evicted: bool = False
    stale_for: set[str] = field(default_factory=set)

    @property
    def complete(self) -> bool:
        return self.arrived == self.size


@dataclass(eq=False)
class Episode:
    steps: list["Record"] = field(default_factory=list)  # with those that have left or were dropped
    finished: bool = False

    @property
    def id(self) -> int:
        return next(step.id for step in self.steps if step.id >= 0)


@dataclass(eq=False)
class Room:
    """A reservation. Its handle goes on counting what is `left` after an expiry has taken what it `held`."""

    real: Any
    left: int
    held: int


@dataclass(eq=False)
class Client:
    """One handle."""

    acquired: int = 0
    counted: int = 0  # fewer than acquired, from its expiry until it is heard from again
    episodes: dict[int | str, Episode] = field(default_factory=dict)
    samples: Counter[int] = field(default_factory=Counter)
    rooms: list[Room] = field(default_factory=list)
    prioritized: bool = False  # whether it has read by that strategy
    curates: bool = False  # whether it has the kit's hooks

    def check_priorities(self, priorities: list[float] | None) -> None:
        if self.prioritized and min(priorities or [0]) < 0:
            raise RecordError


@dataclass(eq=False)
class Record:
    id: int
    data: dict[str, Any]
    priority: float
    version: int | None
    status: dict[str, str]  # for each subscription: ready, leased, delayed, done or set_aside
    group: Group | None = None
    episode: Episode | None = None
    uses: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    done_at: dict[str, int] = field(default_factory=dict)  # when each subscription acknowledged or skipped it
    stale_since: dict[str, int] = field(default_factory=dict)  # for a late member, when its group was skipped
    turns: dict[str, int] = field(default_factory=dict)  # when each first leased it while it had a mark
    filled: set[str] = field(default_factory=set)  # those for which that lease used up its budget with it
    skipped_as: dict[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return size_of(self.data)

    def done_after(self, subscription: str, moment: int) -> bool:
        return self.done_since(subscription) > moment

    def done_since(self, subscription: str) -> int:
        return min(self.done_at.get(subscription, -1), self.stale_since.get(subscription, sys.maxsize))

    def anywhere(self, *statuses: str) -> bool:
        return any(status in statuses for status in self.status.values())

    @property
    def unread(self) -> bool:
        return self.anywhere(*UNREAD)

    @property
    def consumed(self) -> bool:
        return not self.unread and not self.anywhere("set_aside")

    @property
    def visible(self) -> bool:
        return self.unread or self.consumed


@dataclass(eq=False)
class Holding:
    """A lease, or records that wait out a delay."""

    subscription: str
    records: list[Record]
    client: Client | None = None
    delay: float = 0


@dataclass(eq=False)
class Waiting:
    """A write that may have to wait for room."""

    client: Client
    write: Write
    room: Room | None = None
    offers: list[Offer] = field(default_factory=list)
    noted: set[str] | None = None  # the fields that were indexed or waited for when it started
    outcome: list[int] | RollstoreError | None = None

    @property
    def to_store(self) -> list[Offer]:
        return [offer for offer in self.offers if not offer.dropped]


def by_group(records: Iterable[Record]) -> list[list[Record]]:
    """In the order of their first members. A record without a group is a group of one."""
    groups: dict[object, list[Record]] = {}
    for record in records:
        groups.setdefault(record.group or record, []).append(record)
    return list(groups.values())


class Model:
    """`admit` lets waiting writes in, and is called after each change that could make room.

    A record that waits for a field has the status "ready" here, and `waits_for` tells the two apart.
    """

    def __init__(self, settings: dict[str, Any], admit: Callable[["Model"], None]) -> None:
        self.admit: Callable[[], None] = lambda: admit(self)
        self.settings = DEFAULTS | settings
        self.records: list[Record] = []
        self.kept: list[Record] = []  # those that would have left, but for a mark
        self.marks: dict[str, dict[str, int]] = {}  # by subscription and name, the moment
        self.replays: dict[str, list[Record]] = {}  # what each subscription reads first after a rewind
        self.moments = itertools.count()
        self.open_groups: dict[int | str, Group] = {}
        self.keys: dict[int | str, list[int]] = {}
        self.attempts: dict[Key, int] = {}
        self.dropped: Counter[tuple[str, str]] = Counter()  # by subscription and reason
        self.clients: list[Client] = []
        self.leases: list[Holding] = []
        self.delays: list[Holding] = []
        self.waiting: list[Waiting] = []
        self.stream = "open"
        self.acquisitions = 0
        self.totals = dict.fromkeys(
            ["written", "leased", "acknowledged", "failed", "stale", "evicted", "sampled", "filtered"], 0
        )
        self.evicted: list[int] = []
        self.ratio_inserts = 0  # since samples_per_insert was set
        self.ratio_samples = 0

    @property
    def visible(self) -> list[Record]:
        return [record for record in self.records if record.visible]

    @property
    def aside(self) -> list[Record]:
        return [record for record in self.records if record.anywhere("set_aside")]

    @property
    def writers(self) -> int:
        return sum(client.counted for client in self.clients)

    @property
    def reserved(self) -> int:
        return sum(room.held for client in self.clients for room in client.rooms)

    @property
    def noted(self) -> set[str]:
        return set(self.settings["indexed"]).union(*self.settings["wait_for"].values())

    @property
    def is_stuck(self) -> bool:
        """Whether records wait for a field after the end of the stream."""
        return self.stream != "open" and any(map(self.waits_for, self.records))

    def members(self, group: Group) -> list[Record]:
        return [record for record in self.records if record.group is group]

    def stored(self, records: Iterable[Record]) -> list[Record]:
        return [record for record in records if record in self.records]

    def count_dropped(self, records: list[Record], reason: str) -> None:
        """For each subscription that has yet to finish with them."""
        for record in self.stored(records):
            self.dropped.update((name, reason) for name, status in record.status.items() if status in UNREAD)

    def erase(self, records: list[Record], reason: str) -> None:
        """For good, whatever marks there are."""
        self.count_dropped(records, reason)
        self.records = [record for record in self.records if record not in records]
        self.kept = [record for record in self.kept if record not in records]

    def remove(self, records: list[Record]) -> None:
        for record in filter(self._is_pinned, self.stored(records)):
            record.status = dict.fromkeys(record.status, "done")
            self.kept.append(record)
        self.records = [record for record in self.records if record not in records]
        for delay in self.delays:
            delay.records = self.stored(delay.records)

    def groups(self) -> list[list[Record]]:
        """A member that is kept still holds its group's place."""
        with_kept = by_group(sorted(self.records + self.kept, key=lambda record: record.id))
        return list(filter(None, map(self.stored, with_kept)))

    def waits_for(self, record: Record) -> list[str]:
        """The subscriptions for which it would be ready if it had their fields."""
        return [
            name
            for name, fields in self.settings["wait_for"].items()
            if record.status[name] == "ready" and any(value_of(record.data, each) is None for each in fields)
        ]

    def status(self, record: Record, subscription: str) -> str:
        return "waiting" if subscription in self.waits_for(record) else record.status[subscription]

    def _is_abandoned(self, record: Record) -> bool:
        """Whether it waits, and no reader is left that might supply its fields."""
        statuses = {self.status(record, name) for name in record.status}
        return "waiting" in statuses and not statuses & {"ready", "leased", "delayed"}

    def _stop_waiting(self, records: list[Record]) -> None:
        doomed = [
            (mate, name)
            for record in records
            for name in self.waits_for(record)
            for mate in (self.members(record.group) if record.group else [record])
            if mate.status[name] == "ready"
        ]
        for record, name in doomed:
            self.set_aside(record, "lacking_fields", [name])
        if doomed:
            self.settle([record for record, _ in doomed])

    def settle(self, records: list[Record]) -> None:
        """After their statuses have changed."""
        self._stop_waiting(
            [r for r in self.stored(records) if r.anywhere("set_aside") and self._is_abandoned(r)]
        )
        self.clear_consumed()

    def finish(self, record: Record, subscription: str) -> None:
        record.status[subscription], record.done_at[subscription] = "done", next(self.moments)
        record.stale_since.pop(subscription, None)
        record.skipped_as.pop(subscription, None)
        self.replays[subscription] = [
            each for each in self.replays.get(subscription, []) if each is not record
        ]

    def skip(self, record: Record, subscription: str, reason: str) -> None:
        self.finish(record, subscription)
        record.skipped_as[subscription] = reason
        self.totals[reason] += 1
        self.dropped[subscription, reason] += 1

    def _is_pinned(self, record: Record) -> bool:
        return any(
            record.done_after(name, moment) for name, own in self.marks.items() for moment in own.values()
        )

    def give_turns(self, lease: Holding) -> None:
        for record in lease.records if lease.subscription in self.marks else []:
            record.turns.setdefault(lease.subscription, next(self.moments))

    def forget_unmarked(self) -> None:
        self.marks = {
            name: own for name, own in self.marks.items() if own and name in self.settings["subscriptions"]
        }
        self.kept = list(filter(self._is_pinned, self.kept))
        for record in self.records + self.kept:
            record.turns = {name: turn for name, turn in record.turns.items() if name in self.marks}
            record.filled &= self.marks.keys()

    def _mark_stats(self, name: str) -> dict[str, Any]:
        moments = {subscription: own[name] for subscription, own in self.marks.items() if name in own}
        kept = [record for record in self.kept if any(record.done_after(*each) for each in moments.items())]
        return {"subscriptions": sorted(moments), "records": len(kept), "bytes": sum(r.size for r in kept)}

    def evict(self, records: list[Record]) -> None:
        self.totals["evicted"] += len(records)
        self.count_dropped(records, "evicted")
        self.evicted += [record.id for record in records]
        self.remove(records)

    def clear_consumed(self) -> None:
        if not self.settings["keep_consumed"]:
            self.remove([record for record in self.records if record.consumed])

    def remove_spent(self, records: list[Record]) -> None:
        if most := self.settings["max_uses"]:
            spent = [each for each in dict.fromkeys(records) if each.uses >= most]
            spent = [each for each in spent if not each.anywhere("leased")]
            self.count_dropped(spent, "used_up")
            self.remove(spent)

    def samples_owed(self) -> tuple[float, float]:
        """How far readers are behind `samples_per_insert`, and how far they may be off either way."""
        ratio, least, tolerance = map(
            self.settings.__getitem__, ("samples_per_insert", "min_size", "sample_tolerance")
        )
        owed = ratio * (self.ratio_inserts - (least or 0)) - self.ratio_samples
        return owed, ratio * max(1, (least or 0) / 10) if tolerance is None else tolerance

    def stats(self) -> dict[str, Any]:
        versions = [record.version for record in self.records if record.version is not None]
        return {
            "size": len(self.visible),
            "bytes": sum(record.size for record in self.visible),
            "groups": len(by_group(self.visible)),
            "incomplete_groups": len(self.open_groups),
            "waiting_writes": len(self.waiting),
            "reserved": self.reserved,
            "writers": self.writers,
            "stream": self.stream,
            "min_version": min(versions, default=None),
            "max_version": max(versions, default=None),
            "subscriptions": {
                name: {
                    status: sum(self.status(record, name) == status for record in self.records)
                    for status in ("ready", "waiting", "leased", "delayed", "set_aside")
                    if status != "waiting" or name in self.settings["wait_for"]
                }
                for name in self.settings["subscriptions"]
            },
            "marks": {name: self._mark_stats(name) for own in self.marks.values() for name in own},
            "totals": self.totals,
            "dropped": {
                name: {reason: self.dropped[name, reason] for reason in DROP_REASONS}
                for name in self.settings["subscriptions"]
            },
        }

    def ack(self, leases: list[Holding]) -> None:
        if any(lease not in self.leases for lease in leases):
            raise LeaseLostError
        for lease in leases:
            self.leases.remove(lease)
            records = self.stored(lease.records)
            self.totals["acknowledged"] += len(records)
            for record in records:
                self.finish(record, lease.subscription)
            self.remove_spent([record for record in records if record.consumed])
            self.settle(records)
        self.admit()

    def give_back(self, lease: Holding, failed: bool = False, delay: float = 0) -> None:
        if lease not in self.leases:
            raise LeaseLostError
        self._end_lease(lease, failed, delay)
        self.admit()

    def _end_lease(self, lease: Holding, failed: bool, delay: float = 0) -> None:
        self.leases.remove(lease)
        name, most = lease.subscription, self.settings["max_deliveries"]
        for record in self.stored(lease.records):
            record.status[name] = "delayed" if delay else "ready"
            if failed:
                record.failures[name] += 1
                self.totals["failed"] += 1
                if most and record.failures[name] >= most:
                    record.status[name] = "set_aside"
                    self.dropped[name, "failed"] += 1
        if delay:
            self.delays.append(Holding(name, self.stored(lease.records), delay=delay))
        self.settle([record for record in lease.records if record.status.get(name) == "set_aside"])

    def withdraw(self, writes: list[Waiting]) -> None:
        self.waiting = [each for each in self.waiting if each not in writes]
        self.admit()

    def update_priorities(self, client: Client, ids: list[int], priorities: list[float]) -> None:
        client.check_priorities(priorities)
        latest = dict(zip(ids, priorities, strict=True))
        for record in self.records + self.kept:
            record.priority = latest.get(record.id, record.priority)

    def delete(self, ids: list[int]) -> int:
        doomed = [record for record in self.records if record.id in ids]
        self.erase([record for record in self.records + self.kept if record.id in ids], "deleted")
        self.admit()
        return len(doomed)

    def join_group(self, record: Record, key: int | str, size: int) -> None:
        record.group = group = self.open_groups.setdefault(key, Group(key, size))
        group.arrived += 1
        if group.complete:
            del self.open_groups[key]

    def set_aside(self, record: Record, reason: str, subscriptions: list[str] | None = None) -> None:
        for name in subscriptions or list(record.status):
            if record.status[name] in ("ready", "delayed"):
                record.status[name] = "set_aside"
                self.dropped[name, reason] += 1
        for delay in self.delays:
            delay.records = [each for each in delay.records if each.status[delay.subscription] == "delayed"]

    def requeue(self, ids: list[int]) -> int:
        records = [record for record in self.aside if record.id in ids]
        for record in records:
            for name, status in record.status.items():
                if status == "set_aside":
                    record.status[name], record.failures[name] = "ready", 0
        self.settle(records)
        for members in by_group(records):
            group = members[0].group
            if group and not group.complete and group not in self.open_groups.values():
                for record in members:  # they timed out, and now wait for the rest again
                    self.join_group(record, group.key, group.size)
        self.admit()
        return len(records)

    def time_out(self, groups: list[Group]) -> None:
        for group in (each for each in groups if self.open_groups.get(each.key) is each):
            members, least = self.members(group), self.settings["min_group_size"]
            if least and len(members) >= least and not any(each.anywhere("set_aside") for each in members):
                group.size = self.open_groups.pop(group.key).arrived
            self.give_up_on([group])

    def give_up_on(self, groups: list[Group]) -> None:
        for group in groups:
            if self.open_groups.get(group.key) is group:
                del self.open_groups[group.key]
                for record in self.members(group):
                    self.set_aside(record, "incomplete")
                self.settle(self.members(group))

    def _count_as(self, client: Client, places: int, ending: str = "ended") -> None:
        before, client.counted = client.counted, places
        if places > before:
            self.stream = "open"
        elif places < before and not self.writers and self.acquisitions >= self.settings["min_writers"]:
            self.stream = ending
            if ending == "ended":
                self.time_out(list(self.open_groups.values()))
        self.admit()

    def hear_from(self, client: Client) -> None:
        self._count_as(client, client.acquired)

    def acquire(self, client: Client) -> int:
        client.acquired += 1
        self.acquisitions = 1 if self.stream == "ended" else self.acquisitions + 1
        self.hear_from(client)
        return self.writers

    def release(self, client: Client) -> int:
        if not client.acquired:
            raise RollstoreError
        self.hear_from(client)
        client.acquired -= 1
        self.hear_from(client)
        return self.writers

    def open(self) -> Client:
        self.clients.append(Client())
        return self.clients[-1]

    def _take_back(self, client: Client, failed: bool) -> None:
        for lease in [lease for lease in self.leases if lease.client is client]:
            self._end_lease(lease, failed)
        self.waiting = [each for each in self.waiting if each.client is not client]
        for room in client.rooms:
            room.held = 0

    def close(self, client: Client) -> None:
        self._take_back(client, failed=False)
        self._count_as(client, 0)
        self.clients.remove(client)

    def pass_time(self, seconds: float, lease_seconds: float, silent: Client | None = None) -> None:
        """Spans are a thousand times apart, so one ends just the timers that are no longer than itself."""
        old_groups, was_stuck = list(self.open_groups.values()), self.is_stuck
        for client in self.clients:
            if client is not silent:
                self.hear_from(client)
        if silent:
            self._take_back(silent, failed=True)
            self._count_as(silent, 0, "lost")
        for delay in [delay for delay in self.delays if delay.delay <= seconds]:
            self.delays.remove(delay)
            for record in delay.records:
                record.status[delay.subscription] = "ready"
        if seconds >= (self.settings["group_timeout"] or float("inf")):
            self.time_out(old_groups)
            self.admit()
        too_long = was_stuck and seconds >= lease_seconds
        while too_long and self.is_stuck and (abandoned := list(filter(self._is_abandoned, self.records))):
            self._stop_waiting(abandoned)
            self.admit()

    def restore(self, saved_by: Client) -> Client:
        self.acquisitions = 0
        for client in self.clients:
            self._take_back(client, failed=False)
        self.clients = [Client(samples=saved_by.samples)]
        return self.clients[0]
