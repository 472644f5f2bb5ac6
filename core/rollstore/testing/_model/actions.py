"""Each makes a random call on a real handle and on the model, and compares the outcomes."""

import contextlib
from random import Random
from typing import Any

from rollstore._base.errors import RecordError
from rollstore._batches.batch import Batch
from rollstore.testing._expecting import PATIENCE, expect, expect_equal
from rollstore.testing._model import choices, reads, updates, writes
from rollstore.testing._model.buffer import Holding, Waiting, Write
from rollstore.testing._model.changing import as_columns, show_progress
from rollstore.testing._model.comparing import Outcome, both_succeed, expect_batch, first_ids
from rollstore.testing._model.example import Example, Pair
from rollstore.testing._model.handles import advance, start_write
from rollstore.testing._model.narrowing import Narrowing
from rollstore.units import Slices

_MOST_HANDLES = 3


def _keywords(chosen: Write) -> dict[str, Any]:
    """With one value for all records, where they have the same."""
    given = {name: value for name, value in chosen._asdict().items() if name != "data"}
    return {name: v[0] if isinstance(v, list) and len(set(v)) == 1 else v for name, v in given.items()}


def _some_write(example: Example, pair: Pair, rng: Random) -> Write:
    """Without what has no defined meaning once a hook drops records."""
    chosen = choices.write(rng, example.focus, example.shape)
    if pair.hook and set(chosen.episode) != {None}:
        chosen = chosen._replace(key=None)  # a repeated key promises the same steps, and these are others
    if pair.hook and max(map(chosen.group.count, chosen.group)) > (chosen.group_size or 0):
        chosen = chosen._replace(group_size=None)  # the groups under one key would end up with several sizes
    return chosen


def write(example: Example, pair: Pair, rng: Random) -> None:
    chosen = _some_write(example, pair, rng)
    evicted, alone = len(example.model.evicted), not example.model.waiting
    expected = Outcome(lambda: writes.write(example.model, pair.client, chosen))
    # With a timeout a write is parked and withdrawn; without one it may take the quickest path.
    timeout = 0.001 if rng.random() < 0.1 else 0 if example.scratch.has_handles or expected.error else None
    data: Any = chosen.data[0] if len(chosen.data) == 1 else chosen.data
    data = Batch.from_records(chosen.data) if rng.random() < 0.2 else data
    example.note(f"{pair.label}.write", choices.Shown(chosen.data), **_keywords(chosen), timeout=timeout)
    real = Outcome(lambda: pair.buffer.write(data, **_keywords(chosen), timeout=timeout))
    if both_succeed(real, expected):
        expect_equal("the ids", real.value.tolist(), expected.value)
        if pair.hook and chosen.key is None:
            pair.expect_observed("after_write", expected.value)
            # It may also hear of what its earlier calls evicted.
            seen, due = set(pair.hook.seen["after_evict"]), set(example.model.evicted[evicted:] * alone)
            expect(
                due <= seen <= set(example.model.evicted), f"after_evict saw {seen}, but {due} were evicted"
            )
        pair.forget_observed()
        if rng.random() < 0.4:  # with no look in between, a buffer may join small writes
            write(example, pair, rng)


def write_patiently(example: Example, pair: Pair, rng: Random) -> None:
    """Start a write that waits for room, or look after one."""
    pair = rng.choice([*(each for each in example.pairs if each.writes), pair])
    if not pair.writes or rng.random() < 0.3:
        chosen = _some_write(example, pair, rng)
        if pair.hook:  # a later step could overtake these, and the hook would number them in another order
            chosen = chosen._replace(episode=[None] * len(chosen.data))
        example.note(f"a thread calls {pair.label}.write", choices.Shown(chosen.data), **_keywords(chosen))
        waiting = Waiting(pair.client, chosen)
        pair.writes[waiting] = start_write(pair.buffer, chosen.data, **_keywords(chosen))
    else:
        waiting = rng.choice(list(pair.writes))
        cancels = rng.random() < 0.3
        what = "is cancelled" if cancels else "wakes"
        example.calls.append(f"# {pair.label}'s write of {choices.Shown(waiting.write.data)} {what}")
        if cancels:
            pair.writes.pop(waiting).close()
            example.model.withdraw([waiting])
            return
    real = Outcome(lambda: advance(pair.writes[waiting]))
    example.agree(real, lambda: writes.wait_for_room(example.model, waiting))
    if real.error or real.value is not None:
        del pair.writes[waiting]


def acquire(example: Example, pair: Pair, rng: Random) -> None:
    example.agree(example.call(pair, "acquire"), lambda: example.model.acquire(pair.client))


def release(example: Example, pair: Pair, rng: Random) -> None:
    pair = rng.choice([*(each for each in example.pairs * 3 if each.client.acquired), pair])
    example.agree(example.call(pair, "release"), lambda: example.model.release(pair.client))


def use_writer(example: Example, pair: Pair, rng: Random) -> None:
    model = example.model
    if any(model.settings[name] for name in (*writes.Load._fields, "samples_per_insert")):
        return  # its writes might wait
    data = choices.write(rng, example.focus, example.shape).data
    example.note(f"with {pair.label}.writer() as writer: writer.write", choices.Shown(data))
    model.acquire(pair.client)
    with pair.buffer.writer(max_age=PATIENCE) as writer:
        for record in data:
            plain = Write([record], None, [None], [None], None, [None], None)
            both_succeed(Outcome(writer.write, record), Outcome(writes.write, model, pair.client, plain))
    model.release(pair.client)


def lease(example: Example, pair: Pair, rng: Random) -> None:
    read, method = example.some_read(rng, leasing=True), rng.choice(["lease", "lease", "take"])
    name, partial = example.some_subscription(rng), rng.random() < 0.4
    real = example.call(pair, method, **read.keywords, subscription=name, partial=partial, timeout=0)
    batch: Any = None if real.error else real.value if method == "take" else real.value.batch
    drawn = None if real.error else first_ids(batch)
    expected = Outcome(lambda: reads.lease(example.model, pair.client, read, name, partial, drawn))
    if both_succeed(real, expected):
        holding, units = expected.value
        expect_batch(batch, units)
        pair.expect_observed("after_read", batch.ids.tolist())
        example.records_read += len(batch)
        example.calls[-1] += f"  # {batch.ids.tolist()}"
        if holding and method == "take":
            example.model.ack([holding])
        elif holding:
            pair.leases[holding] = real.value


def sample(example: Example, pair: Pair, rng: Random) -> None:
    read = example.some_read(rng, leasing=False)
    real = example.read(pair.buffer, pair.label, read.narrowing.view, "sample", **read.keywords, timeout=0)
    drawn = None if real.error else first_ids(real.value)
    expected = Outcome(lambda: reads.sample(example.model, pair.client, read, drawn))
    if both_succeed(real, expected):
        expect_batch(real.value, expected.value, all_fields=not isinstance(read.unit, Slices))
        pair.expect_observed("after_read", real.value.ids.tolist())
        example.records_read += len(real.value)


def _settle_with_update(example: Example, pair: Pair, holding: Holding, rng: Random) -> None:
    model, held = example.model, pair.leases[holding]
    values = choices.update(rng, example.shape, len(holding.records))
    method, args = rng.choice([("ack", ()), ("ack", ()), ("requeue", (0,)), ("requeue", (choices.DELAY,))])
    example.note(
        f"({pair.label}'s lease of {held.batch.ids.tolist()}).{method}", *args, update=choices.Shown(values)
    )
    real = Outcome(getattr(held, method), *args, update=as_columns(values, rng))
    if holding not in model.leases and isinstance(real.error, RecordError):
        return  # a bad update on a lost lease may raise either error
    if both_succeed(real, Outcome(updates.update_leased, model, holding, values)):
        model.give_back(holding, delay=args[0]) if args else model.ack([holding])
    if holding not in model.leases:
        del pair.leases[holding]


def settle(example: Example, pair: Pair, rng: Random) -> None:
    pair = rng.choice([each for each in example.pairs if each.leases] or [pair])
    if not pair.leases:
        return
    model, holding = example.model, rng.choice(list(pair.leases))
    if rng.random() < 0.5 * example.focus.changes:
        _settle_with_update(example, pair, holding, rng)
        return
    held, how = pair.leases[holding], rng.choice(["ack", "ack all", "requeue", "fail", "fail"])
    label, settled = f"({pair.label}'s lease of {held.batch.ids.tolist()})", [holding]
    if how == "ack all":
        example.calls.append(f"{pair.label}.ack(*all its leases)")
        settled = [each for each in pair.leases if each not in model.leases] or list(pair.leases)
        real = Outcome(lambda: pair.buffer.ack(*pair.leases.values()))
        example.agree(real, lambda: model.ack(list(pair.leases)))
    elif how == "requeue":
        delay = rng.choice([0, choices.FOR_EVER if rng.random() < 0.1 else choices.DELAY])
        example.note(f"{label}.requeue", delay)
        example.agree(Outcome(lambda: held.requeue(delay)), lambda: model.give_back(holding, delay=delay))
    elif how == "fail" and holding in model.leases:
        example.calls.append(f"with {label}: 1 / 0")
        with contextlib.suppress(ZeroDivisionError), held:
            raise ZeroDivisionError
        model.give_back(holding, failed=True)
    else:
        example.note(f"{label}.ack")
        example.agree(Outcome(held.ack), lambda: model.ack([holding]))
    for each in settled:
        del pair.leases[each]


def update_priorities(example: Example, pair: Pair, rng: Random) -> None:
    ids = example.some_ids(rng)
    priorities = choices.priorities(rng, len(ids))
    real = example.call(pair, "update_priorities", ids, priorities)
    example.agree(real, lambda: example.model.update_priorities(pair.client, ids, priorities))


def delete(example: Example, pair: Pair, rng: Random) -> None:
    ids = example.some_ids(rng)
    example.agree(example.call(pair, "delete", ids), lambda: example.model.delete(ids))


def requeue_set_aside(example: Example, pair: Pair, rng: Random) -> None:
    example.expect_records(example.call(pair, "set_aside").value, example.model.aside, pair)
    ids = [record.id for record in example.model.aside if rng.random() < 0.8] + example.some_ids(rng)
    example.agree(example.call(pair, "requeue", ids), lambda: example.model.requeue(ids))


def reconfigure(example: Example, pair: Pair, rng: Random) -> None:
    changes = choices.changes(rng, example.focus, example.shape)
    example.calls.append(f"{pair.label}.reconfigure(**{changes})")
    real = Outcome(lambda: pair.buffer.reconfigure(**changes))
    example.agree(real, lambda: writes.reconfigure(example.model, changes))
    # A call is checked against the settings that its handle last saw.
    if changes.keys() & {"fields", "required_fields", "indexed", "wait_for"}:
        for each in example.pairs:
            example.expect_stats(each)
    for name in changes.get("indexed") or []:  # the records that were there before are indexed too
        _scan(example, rng.choice(example.pairs), Narrowing(where={name: choices.condition(rng, name)}), rng)


def scan(example: Example, pair: Pair, rng: Random) -> None:
    _scan(example, pair, example.some_narrowing(rng), rng)


def _scan(example: Example, pair: Pair, narrowing: Narrowing, rng: Random) -> None:
    plan: dict[str, Any] = {
        "batch_size": rng.choice([2, 3, 100]),
        "epochs": rng.choice([1, 1, 2]),
        "offset": rng.choice([0, 0, 1, 4]),
        "shard": rng.choice([(0, 1), (0, 1), (0, 2), (1, 2)]),
        "drop_last": rng.random() < 0.3,
    }
    pair.forget_observed()
    real = example.read(pair.buffer, pair.label, narrowing.view, "scan", **plan, **narrowing.keywords)
    if not both_succeed(real, modelled := Outcome(reads.scan, example.model, narrowing, **plan)):
        return
    batches, expected = real.value, modelled.value
    expect_equal("the sizes of the batches", list(map(len, batches)), list(map(len, expected)))
    for batch, records in zip(batches, expected, strict=True):
        example.expect_records(batch, records, pair, narrowing.shown)
    pair.expect_observed("after_read", [record.id for records in expected for record in records])


def shuffle(example: Example, pair: Pair, rng: Random) -> None:
    def order(each: Pair, offset: int) -> list[int]:
        batches = example.call(each, "scan", 8, shuffle=True, seed=1, offset=offset).value
        return [number for batch in batches for number in batch.ids.tolist()]

    whole = order(pair, 0)
    expect_equal("the shuffled ids", sorted(whole), [record.id for record in example.model.visible])
    expect_equal("the resumed shuffle", order(rng.choice(example.pairs), 2), whole[2:])


def compact(example: Example, pair: Pair, rng: Random) -> None:
    example.agree(example.call(pair, "compact"), lambda: None)


def lose_reply(example: Example, pair: Pair, rng: Random) -> None:
    example.calls.append(f"# the reply to {pair.label}'s next append will be lost")
    example.handles.lose_next_reply(pair.buffer)


def _close(example: Example, pair: Pair) -> None:
    example.pairs.remove(pair)
    example.agree(example.call(pair, "close"), lambda: example.model.close(pair.client))


def reopen(example: Example, pair: Pair, rng: Random) -> None:
    example.open(rng, example.model.open())
    if len(example.pairs) > _MOST_HANDLES or rng.random() < 0.6:
        _close(example, pair)


def restart(example: Example, pair: Pair, rng: Random) -> None:
    for each in list(example.pairs):
        _close(example, each)
    example.open(rng, example.model.open())


def restore(example: Example, pair: Pair, rng: Random) -> None:
    if example.scratch.is_remote and example.scratch.sharing == "process":
        return  # the new buffer's actor could not open the storage beside the old one's
    example.note(f"{pair.label}.snapshot")
    pair.buffer.snapshot(example.snapshot_path)
    while example.pairs:
        example.pairs.pop().buffer.close()
    example.open(rng, example.model.restore(pair.client), example.snapshot_path)


def pass_time(example: Example, pair: Pair, rng: Random) -> None:
    seconds = rng.choice([choices.MOMENT, choices.DELAY, choices.GROUP_TIMEOUT, choices.LEASE_SECONDS])
    example.calls.append(f"# {seconds:g} s pass")
    example.handles.pass_time(seconds, [each.buffer for each in example.pairs])
    example.model.pass_time(seconds, choices.LEASE_SECONDS)
    if seconds >= choices.LEASE_SECONDS:
        show_progress(example, pair)


def fall_silent(example: Example, pair: Pair, rng: Random) -> None:
    pair = rng.choice(
        [each for each in example.pairs if each.leases or each.writes or each.client.acquired] or [pair]
    )
    if len(example.pairs) == 1:
        example.open(rng, example.model.open())
    dies = rng.random() < 0.5
    example.calls.append(f"# {pair.label} {'dies' if dies else 'is paused'}, and lease_seconds pass")
    awake = [each.buffer for each in example.pairs if each is not pair]
    example.handles.pass_time(choices.LEASE_SECONDS, awake)
    example.model.pass_time(choices.LEASE_SECONDS, choices.LEASE_SECONDS, silent=pair.client)
    show_progress(example, next(each for each in example.pairs if each is not pair))
    if dies:
        example.handles.crash(pair.buffer)
        example.pairs.remove(pair)
        example.model.close(pair.client)
