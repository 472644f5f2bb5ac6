"""The model's rules for marks and rewinding."""

from rollstore._base.errors import ConfigError
from rollstore.testing._model.buffer import Holding, Model, Record


def _live_ids(model: Model, leases: list[Holding]) -> list[int]:
    return [record.id for lease in leases for record in model.stored(lease.records)]


def mark(model: Model, name: str, subscription: str) -> None:
    if subscription not in model.settings["subscriptions"]:
        raise ConfigError
    model.marks.setdefault(subscription, {})[name] = next(model.moments)
    leases = [lease for lease in model.leases if lease.subscription == subscription]
    by_client = [[lease for lease in leases if lease.client is client] for client in model.clients]
    for own in sorted(by_client, key=lambda own: min(_live_ids(model, own), default=0)):
        for lease in own:
            model.give_turns(lease)
    model.forget_unmarked()


def unmark(model: Model, name: str) -> bool:
    found = [marks.pop(name) for marks in model.marks.values() if name in marks]
    model.forget_unmarked()
    return bool(found)


def _undo_since(model: Model, name: str, subscription: str) -> list[Record]:
    """End the delays, and make unread what has become done."""
    marks = model.marks[subscription]
    model.marks[subscription] = {each: moment for each, moment in marks.items() if moment <= marks[name]}
    model.delays = [delay for delay in model.delays if delay.subscription != subscription]
    done = [each for each in model.records + model.kept if each.done_after(subscription, marks[name])]
    for record in done:
        if record.group:
            record.group.stale_for.discard(subscription)
        record.uses = max(record.uses - (subscription in record.turns), 0)
        del record.done_at[subscription]
        if subscription in record.skipped_as:
            model.dropped[subscription, record.skipped_as.pop(subscription)] -= 1
    model.records = sorted({*model.records, *done}, key=lambda record: record.id)
    model.kept = [record for record in model.kept if record not in done]
    return done + [record for record in model.records if record.status[subscription] == "delayed"]


def _set_aside_newer(model: Model, subscription: str, max_version: int) -> None:
    unread = [record for record in model.records if record.status[subscription] in ("ready", "delayed")]
    newer = [record for record in unread if (record.version or 0) > max_version]
    model.keys = {key: ids for key, ids in model.keys.items() if not any(each.id in ids for each in newer)}
    groups = [record.group for record in newer if record.group]
    doomed = [record for record in unread if record in newer or record.group in groups]
    for record in doomed:
        model.set_aside(record, "discarded", [subscription])
    model.settle(doomed)
    model.give_up_on(groups)
    for key in {group.key for group in groups} - model.open_groups.keys():
        model.attempts.pop(key, None)
    for waiting in model.waiting:
        for offer in waiting.offers:
            offer.discarded |= (offer.version or 0) > max_version


def _in_first_order(records: list[Record], subscription: str, done_at: dict[Record, int]) -> list[Record]:
    """Those that were leased come in their turns. One that was only skipped comes before the first of them
    that is younger, but after all that were leased before it was skipped.
    """
    turns = {record: record.turns[subscription] for record in records if subscription in record.turns}
    leased = sorted(turns, key=turns.__getitem__)

    def place(record: Record) -> tuple[int, bool]:
        if record in leased:
            return leased.index(record), True
        younger = next((index for index, each in enumerate(leased) if each.id > record.id), len(leased))
        return max(younger, sum(turn < done_at[record] for turn in turns.values())), False

    return sorted(records, key=place)


def rewind(model: Model, name: str | None, subscription: str, max_version: int | None) -> int:
    if subscription not in model.settings["subscriptions"]:
        raise ConfigError
    if name is not None and name not in model.marks.get(subscription, {}):
        raise ConfigError
    model.leases = [lease for lease in model.leases if lease.subscription != subscription]
    back = [record for record in model.records if record.status[subscription] == "leased"]
    for record in back:
        record.uses = max(record.uses - 1, 0)
    done_at = {record: record.done_at.get(subscription, -1) for record in model.records + model.kept}
    if name is not None:
        back += _undo_since(model, name, subscription)
    for record in back:
        record.status[subscription] = "ready"
    model.settle(back)
    if max_version is not None:
        _set_aside_newer(model, subscription, max_version)
    ready = [record for record in model.records if record.status[subscription] == "ready"]
    if name is not None:
        again = [record for record in ready if record in back or subscription in record.turns]
        model.replays[subscription] = _in_first_order(again, subscription, done_at)
        for record in model.replays[subscription]:
            record.turns[subscription] = next(model.moments)
    model.admit()
    return sum(record in back for record in ready)
