"""Actions of rollout workers: attempts, reserved room, rollouts made in parts, and a pass over the tasks."""

from random import Random
from typing import Any

import numpy as np

from rollstore._base.errors import RecordError
from rollstore.testing._expecting import expect_equal
from rollstore.testing._model import actions, choices, updates, writes
from rollstore.testing._model.buffer import Room, Waiting, Write
from rollstore.testing._model.changing import as_columns
from rollstore.testing._model.comparing import Outcome, both_succeed
from rollstore.testing._model.example import Example, Pair
from rollstore.testing._model.handles import advance, start_write

_SIZES = {"p": 2, "q": 3}


def _members(example: Example, pair: Pair, rng: Random) -> tuple[Write, dict[str, Any]]:
    """Some members of a prompt's group, mostly of its current attempt, and the keywords that write them."""
    key = rng.choice(list(_SIZES))
    data = choices.write(rng, example.focus, example.shape).data[: _SIZES[key] - bool(pair.hook)]
    for record in data:
        record["score"] = np.float32(rng.choice([0.1, 0.1, 0.1, 2]))
        if rng.random() < 0.3:
            record.pop("label", None)
    latest = example.model.attempts.get(key, 0)
    attempts = [max(latest + rng.choice([-1, 0, 0, 0, 0, 1]), 0) for _ in data]
    attempts = attempts if rng.random() < 0.2 else attempts[:1] * len(data)
    version, each = rng.choice([None, 1, 3]), len(data)
    chosen = Write(data, None, [version] * each, [key] * each, _SIZES[key], [None] * each, None, attempts)
    return chosen, {"version": version, "group": key, "group_size": _SIZES[key], "attempt": attempts}


def roll_out(example: Example, pair: Pair, rng: Random) -> None:
    """Directly, through a reservation, or with a write that may wait."""
    model, (chosen, keywords) = example.model, _members(example, pair, rng)
    room = rng.choice([None, *pair.client.rooms * 3])
    if room is None and not example.scratch.is_remote and rng.random() < 0.2:
        example.note(f"a thread calls {pair.label}.write", choices.Shown(chosen.data), **keywords)
        waiting = Waiting(pair.client, chosen)
        pair.writes[waiting] = start_write(pair.buffer, chosen.data, None, **keywords)
        outcome = Outcome(lambda: advance(pair.writes[waiting]))
        example.agree(outcome, lambda: writes.wait_for_room(model, waiting))
        if outcome.error or outcome.value is not None:
            del pair.writes[waiting]
        return
    label = f"({pair.label}'s room with {room.left} left)" if room else pair.label
    example.note(f"{label}.write", choices.Shown(chosen.data), **keywords, timeout=0)
    real = Outcome((room.real if room else pair.buffer).write, chosen.data, **keywords, timeout=0)
    if both_succeed(real, expected := Outcome(writes.write, model, pair.client, chosen, room)):
        expect_equal("the ids", real.value.tolist(), expected.value)


def reserve(example: Example, pair: Pair, rng: Random) -> None:
    model, rooms = example.model, pair.client.rooms
    if rooms and rng.random() < 0.6:
        room = rooms.pop(rng.randrange(len(rooms)))
        example.note(f"({pair.label}'s room with {room.left} left).release")
        room.real.release()
        room.held = 0
        model.admit()
        return
    count = rng.choice([1, 2, 3, 3, 5])
    real = example.call(pair, "reserve", count, timeout=0)
    if both_succeed(real, Outcome(writes.make_room_to_reserve, model, count)):
        rooms.append(Room(real.value, left=count, held=count))


def continue_later(example: Example, pair: Pair, rng: Random) -> None:
    """Give a lease back with what some weights have added to it."""
    model, pair = example.model, rng.choice([each for each in example.pairs if each.leases])
    holding, version = rng.choice(list(pair.leases)), rng.randrange(5)
    values, held = choices.update(rng, example.shape, len(holding.records)), pair.leases[holding]
    label = f"({pair.label}'s lease of {held.batch.ids.tolist()}).requeue"
    example.note(label, update=choices.Shown(values), version=version)
    real = Outcome(held.requeue, update=as_columns(values, rng), version=version)
    if holding not in model.leases and isinstance(real.error, RecordError):
        return  # a bad update on a lost lease may raise either error
    if both_succeed(real, Outcome(updates.update_leased, model, holding, values)):
        for record in model.stored(holding.records):
            record.version = version if record.version is None else min(record.version, version)
        model.give_back(holding)
    if holding not in model.leases:
        del pair.leases[holding]


def resume_scan(example: Example, pair: Pair, rng: Random) -> None:
    """After deletes, and through any handle, it goes on in the order of the first scan."""

    def scan(each: Pair, after: str | None) -> Any:
        real = example.read(each.buffer, each.label, None, "scan", **plan, after=after)
        both_succeed(real, Outcome(lambda: None))
        return real.value

    plan: dict[str, Any] = {"batch_size": 2, "shuffle": rng.random() < 0.5, "seed": rng.randrange(100)}
    if not (batches := scan(pair, None)):
        return
    last_seen = rng.randrange(len(batches))
    actions.delete(example, pair, rng)
    stored = {record.id for record in example.model.records}  # also those that were set aside meanwhile
    unseen = [number for batch in batches[last_seen + 1 :] for number in batch.ids.tolist()]
    resumed = scan(rng.choice(example.pairs), batches[last_seen].cursor)
    found = [number for batch in resumed for number in batch.ids.tolist()]
    expect_equal("the resumed scan", found, [number for number in unseen if number in stored])
