"""The model's rules for writes, room and settings."""

import math
from collections import Counter
from typing import Any, NamedTuple

from rollstore._base.errors import (
    ConfigError,
    EndedError,
    FullError,
    RecordError,
    RollstoreError,
    WaitTimeoutError,
)
from rollstore.testing._model.buffer import (
    DEFAULTS,
    Client,
    Episode,
    Group,
    Key,
    Model,
    Offer,
    Record,
    Room,
    Waiting,
    Write,
    by_group,
    size_of,
)
from rollstore.testing._model.intake import offers_of


class Load(NamedTuple):
    capacity: float
    max_bytes: int
    max_groups: int


def _fits(model: Model, kept: list[Record], load: Load) -> bool:
    held = Load(len(kept), sum(record.size for record in kept), len(by_group(kept)))
    bounds = [model.settings[name] or math.inf for name in Load._fields]
    return all(old + new <= bound for old, new, bound in zip(held, load, bounds, strict=True))


def _victims(model: Model) -> list[list[Record]]:
    """Groups in the order in which they make room: the consumed first, and never one that is leased, or
    that a rewind has promised to deliver again.
    """
    groups = [[each for each in members if each.visible] for members in model.groups()]
    promised = [
        r
        for name, again in model.replays.items()
        for r in model.stored(again)
        if r.status[name] != "set_aside"
    ]
    consumed = [members for members in groups if all(each.consumed for each in members)]
    unread = [
        members
        for members in groups
        if members not in consumed
        and not any(each.anywhere("leased") or each in promised for each in members)
    ]
    if model.settings["evict"] == "lowest_priority":
        unread.sort(key=lambda members: max(each.priority for each in members if each.unread))
    return consumed + unread if model.settings["on_full"] == "evict" else consumed


def _make_room(model: Model, load: Load) -> bool:
    load = load._replace(capacity=load.capacity + model.reserved)
    victims, leaving = _victims(model), list[list[Record]]()
    kept = model.visible
    while not _fits(model, kept, load):
        if not victims:
            return False
        leaving.append(victims.pop(0))
        kept = [record for record in kept if record not in leaving[-1]]
    for members in leaving:
        if unread := [record for record in members if record.unread]:
            model.evict(unread)
            if unread[0].group:
                unread[0].group.evicted = True
        model.remove(members)
    return True


def make_room_to_reserve(model: Model, count: int) -> None:
    settings = model.settings
    if not settings["capacity"] and (settings["max_bytes"] or settings["max_groups"]):
        raise ConfigError
    if model.stream == "ended":
        raise EndedError
    if not _fits(model, [], Load(count, 0, 0)):
        raise FullError
    if model.waiting or not _make_room(model, Load(count, 0, 0)):
        raise FullError if settings["on_full"] == "error" else WaitTimeoutError


def _replace_lower_attempts(model: Model, offers: list[Offer]) -> None:
    for offer in offers:
        if offer.group is not None and offer.attempt > model.attempts.get(offer.group, 0):
            model.attempts[offer.group] = offer.attempt
            model.open_groups.pop(offer.group, None)
            under_key = [r for r in model.records + model.kept if r.group and r.group.key == offer.group]
            model.erase(
                [record for record in under_key if record.group and not record.group.complete], "replaced"
            )


def _is_late(model: Model, offer: Offer) -> bool:
    return offer.attempt < model.attempts.get(offer.group, 0)


def _new_groups(model: Model, offers: list[Offer]) -> int:
    touched: list[object] = []  # each group that gets a member
    filling = {key: (group, group.arrived) for key, group in model.open_groups.items()}
    for offer in offers:
        if offer.group is None or offer.group_size is None:
            touched.append(offer if offer.group is None else offer.group)
            continue
        group, arrived = filling.pop(offer.group, (Group(offer.group, offer.group_size), 0))
        if group.size != offer.group_size:
            raise RecordError
        if arrived + 1 < group.size:
            filling[offer.group] = group, arrived + 1
        touched.append(group)
    return len(set(touched) - {record.group for record in model.visible})


def readers_are_behind(model: Model) -> bool:
    if not model.settings["samples_per_insert"] or len(model.visible) < (model.settings["min_size"] or 1):
        return False
    owed, tolerance = model.samples_owed()
    return owed > tolerance


def _find_room(
    model: Model, offers: list[Offer], largest_group: int, room: Room | None, first_in_line: bool
) -> bool:
    load = Load(len(offers), sum(size_of(offer.data) for offer in offers), _new_groups(model, offers))
    if not _fits(model, [], load._replace(capacity=max(len(offers), largest_group))):
        raise FullError
    room = room if room and room.held >= len(offers) else None
    if (not first_in_line and load.max_groups and not room) or readers_are_behind(model):
        return False
    if not _make_room(model, load._replace(capacity=-math.inf) if room else load):
        if model.settings["on_full"] == "error":
            raise FullError
        return False
    if room:
        room.held -= len(offers)
    return True


def _try(model: Model, waiting: Waiting, first_in_line: bool) -> list[int] | None:
    """None if it has to wait."""
    offers = waiting.to_store
    key = None if any(offer.discarded for offer in offers) else waiting.write.key
    if key in model.keys:
        return model.keys[key]
    if model.stream == "ended":
        raise EndedError
    if not model.noted <= (waiting.noted or set()):
        waiting.noted = None  # it leaves the line, and starts again when its caller wakes
        return None
    largest_group = max(offer.group_size or 0 for offer in offers)
    if any(offer.attempt for offer in offers):
        if not _fits(
            model, [], Load(max(len(offers), largest_group), sum(size_of(o.data) for o in offers), 0)
        ):
            raise FullError
        _replace_lower_attempts(model, offers)
    largest = max((record.priority for record in model.visible), default=1.0)
    offers = [offer for offer in offers if not _is_late(model, offer)]
    if offers and not _find_room(model, offers, largest_group, waiting.room, first_in_line):
        return None
    records = _store(model, waiting, largest)
    _share_fate(model, records)
    ids = [record.id for record in records]
    if key is not None:
        model.keys[key] = ids
    return ids


def admit(model: Model) -> None:
    """Give the waiting writes their turns, in order. Those for groups that have started may pass."""
    for waiting in list(model.waiting):
        is_first = waiting is model.waiting[0]
        if is_first or waiting.write.group_size:
            try:
                waiting.outcome = _try(model, waiting, is_first)
            except RollstoreError as error:
                waiting.outcome = error
            if waiting.outcome is not None or waiting.noted is None:
                model.waiting.remove(waiting)


def _arrive(model: Model, waiting: Waiting) -> list[int] | None:
    """A higher attempt may free room, which the writes that already wait get first."""
    if not any(offer.attempt for offer in waiting.to_store):
        return _try(model, waiting, first_in_line=not model.waiting)
    try:
        ids = _try(model, waiting, first_in_line=not model.waiting)
        if ids is None and model.waiting:
            admit(model)
            ids = _try(model, waiting, first_in_line=not model.waiting)
        return ids
    finally:
        admit(model)


def wait_for_room(model: Model, waiting: Waiting) -> list[int] | None:
    """Start a write or look at it again; None while it waits. After an expiry it goes to the back."""
    if waiting.outcome is None and waiting not in model.waiting:
        waiting.offers = waiting.offers or offers_of(model, waiting.client, waiting.write)
        if not waiting.to_store:
            _store(model, waiting, 0)
            return []
        if waiting.room and len(waiting.to_store) > waiting.room.left:
            raise FullError
        if waiting.noted is None or not model.noted <= waiting.noted:
            waiting.noted = model.noted
            for offer in waiting.offers:
                offer.lacking = any(name not in offer.data for name in model.settings["required_fields"])
        for offer in waiting.offers:
            offer.discarded = False
        model.hear_from(waiting.client)
        waiting.outcome = _arrive(model, waiting)
        if waiting.outcome is None:
            model.waiting.append(waiting)
    if isinstance(waiting.outcome, RollstoreError):
        raise waiting.outcome
    return waiting.outcome


def write(model: Model, client: Client, write: Write, room: Room | None = None) -> list[int]:
    """With no time to wait."""
    ids = wait_for_room(model, waiting := Waiting(client, write, room))
    if ids is None:
        model.withdraw([waiting])
        raise WaitTimeoutError
    if room:
        room.left -= len(ids)
        admit(model)  # unlike the room, its records can be evicted
    return ids


def _add_step(client: Client, key: Key, record: Record) -> None:
    if key is not None:
        record.episode = client.episodes.setdefault(key, Episode())
        record.episode.steps.append(record)
        if record.data["terminated"] or record.data["truncated"]:
            client.episodes.pop(key).finished = True


def _store(model: Model, waiting: Waiting, default_priority: float) -> list[Record]:
    counts = Counter(offer.group for offer in waiting.to_store if not _is_late(model, offer))
    whole = {key: Group(key, count, count) for key, count in counts.items() if key is not None}
    records = []
    for offer in waiting.offers:
        priority = default_priority if offer.priority is None else offer.priority
        status = dict.fromkeys(model.settings["subscriptions"], "ready")
        record = Record(-1, offer.data, priority, offer.version, status)
        _add_step(waiting.client, offer.episode, record)
        if offer.dropped:  # to its episode, it is like a step that has left
            continue
        record.id = model.totals["written"]
        model.totals["written"] += 1
        model.ratio_inserts += 1
        records.append(record)
        if _is_late(model, offer):
            model.dropped.update((name, "late") for name in status)
            continue
        model.records.append(record)
        if offer.group is not None and offer.group_size:
            model.join_group(record, offer.group, offer.group_size)
        elif offer.group is not None:
            record.group = whole[offer.group]
        if offer.lacking or offer.discarded:
            model.set_aside(record, "lacking_fields" if offer.lacking else "discarded")
    return records


def _share_fate(model: Model, records: list[Record]) -> None:
    """Members that come after their group was evicted, set aside or found stale go the same way."""
    for group in {record.group for record in records if record.group}:
        if group.evicted:
            model.evict(model.members(group))
        if model.settings["required_fields"] and any(r.anywhere("set_aside") for r in model.members(group)):
            for record in model.members(group):
                model.set_aside(record, "lacking_fields")
        for name in model.settings["wait_for"]:
            if any(record.status[name] == "set_aside" for record in model.members(group)):
                for record in model.members(group):
                    if record.status[name] == "ready":
                        model.set_aside(record, "lacking_fields", [name])
                        model.settle([record])
        for record in model.members(group):
            for name in group.stale_for:
                if record.status.get(name) == "ready":
                    mates = (each for each in model.records + model.kept if each.group is group)
                    since = max(each.done_since(name) for each in mates)
                    model.skip(record, name, "stale")
                    record.stale_since[name] = since
                    model.settle([record])


def are_refused(settings: dict[str, Any]) -> bool:
    """They name a subscription that is not there, or would deadlock."""
    settings = DEFAULTS | settings
    if settings["wait_for"].keys() - settings["subscriptions"]:
        return True
    ratio, uses = settings["samples_per_insert"], settings["max_uses"]
    if (settings["min_size"] or 0) > (settings["capacity"] or math.inf):
        return True
    never_evicts = any(settings[bound] for bound in Load._fields) and settings["on_full"] != "evict"
    return bool(ratio and (ratio > (uses or math.inf) or (never_evicts and ratio != uses)))


def reconfigure(model: Model, changes: dict[str, Any]) -> None:
    old = model.settings
    new = old | {name: DEFAULTS[name] if value is None else value for name, value in changes.items()}
    if are_refused(new):
        raise ConfigError
    model.settings, names = new, new["subscriptions"]
    model.leases = [lease for lease in model.leases if lease.subscription in names]
    model.delays = [delay for delay in model.delays if delay.subscription in names]
    model.dropped = Counter({key: count for key, count in model.dropped.items() if key[0] in names})
    model.replays = {name: again for name, again in model.replays.items() if name in names}
    for record in model.records + model.kept:
        first = "done" if record in model.kept else "ready" if record.visible else "set_aside"
        record.done_at = {name: moment for name, moment in record.done_at.items() if name in names}
        record.status = {name: record.status.get(name, first) for name in names}
        record.failures = Counter({name: record.failures[name] for name in names})
    model.forget_unmarked()
    model.settle(model.records)
    if new["samples_per_insert"] != old["samples_per_insert"]:
        model.ratio_inserts, model.ratio_samples = min(len(model.visible), new["min_size"] or 0), 0
    _make_room(model, Load(0, 0, 0))
    admit(model)
