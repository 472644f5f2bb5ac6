"""Actions that change records, read them by id, and go back to marks."""

from random import Random
from typing import Any

from rollstore._batches.batch import Batch
from rollstore.testing._expecting import expect_equal
from rollstore.testing._model import choices, marks, updates
from rollstore.testing._model.comparing import Outcome
from rollstore.testing._model.example import Example, Pair

_MARKS = ["early", "late"]


def as_columns(values: updates.Values, rng: Random) -> Any:
    columns = {name: [each[name] for each in values] for name in values[0]}
    return Batch.from_records(values) if rng.random() < 0.3 else columns


def get(example: Example, pair: Pair, rng: Random) -> None:
    ids, fields = example.some_ids(rng), choices.fields(rng) if rng.random() < 0.5 else None
    batch = example.call(pair, "get", ids, fields=fields).value
    example.expect_records(batch, updates.get(example.model, ids), pair, fields)


def update(example: Example, pair: Pair, rng: Random) -> None:
    model = example.model
    waiting = [record.id for record in model.records if model.waits_for(record)]
    ids = example.some_ids(rng) + rng.sample(waiting, rng.randint(0, len(waiting)))
    values = choices.update(rng, example.shape, len(ids))
    example.note(f"{pair.label}.update", ids, choices.Shown(values))
    real = Outcome(pair.buffer.update, ids, as_columns(values, rng))
    example.agree(real, lambda: updates.update(model, ids, values))
    model.admit()  # a record may have shrunk
    reader = rng.choice(example.pairs)  # it may have the old values in its cache
    example.expect_records(reader.buffer.get(ids), updates.get(model, ids), reader)


def show_progress(example: Example, pair: Pair) -> None:
    """After lease_seconds with no update, records may be given up at any moment, as each handle's clock has
    it. An update starts all those clocks again.
    """
    if example.model.records and example.model.settings["wait_for"]:
        record = example.model.records[0]
        example.call(pair, "update", [record.id], {"reward": [record.data["reward"]]})


def empty(example: Example, pair: Pair, rng: Random) -> None:
    """Once all records have gone, so must all values that they ever had."""
    model = example.model
    ids = [record.id for record in model.records + model.kept]
    example.agree(example.call(pair, "delete", ids), lambda: model.delete(ids))
    example.agree(example.call(pair, "compact"), lambda: None)
    expect_equal("the chunks of fields that are left", example.handles.field_chunks(pair.buffer), [])


def mark(example: Example, pair: Pair, rng: Random) -> None:
    name, subscription = rng.choice(_MARKS), example.some_subscription(rng)
    real = example.call(pair, "mark", name, subscription=subscription)
    example.agree(real, lambda: marks.mark(example.model, name, subscription))


def unmark(example: Example, pair: Pair, rng: Random) -> None:
    name = rng.choice(_MARKS)
    example.agree(example.call(pair, "unmark", name), lambda: marks.unmark(example.model, name))


def rewind(example: Example, pair: Pair, rng: Random) -> None:
    known = [(name, subscription) for subscription, own in example.model.marks.items() for name in own]
    any_other = rng.choice([None, None, *_MARKS]), example.some_subscription(rng)
    name, subscription = rng.choice([*known * 3, any_other])
    max_version = rng.choice([None, None, None, 1, 2, 3])
    real = example.call(pair, "rewind", name, subscription=subscription, max_version=max_version)
    example.agree(real, lambda: marks.rewind(example.model, name, subscription, max_version))
    example.expect_all_records(rng.choice(example.pairs))
