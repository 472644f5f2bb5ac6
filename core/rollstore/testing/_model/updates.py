"""The model's rules for `get` and `update`."""

from typing import Any

from rollstore._base.errors import LeaseLostError, RecordError
from rollstore.testing._model.buffer import Holding, Model, Record, size_of
from rollstore.testing._model.intake import cast

RECORD_BYTES = 30_000
"""The limit of every handle. A record has room for one heavy field, but not for two."""

Values = list[dict[str, Any]]


def get(model: Model, ids: list[int]) -> list[Record]:
    return [record for number in ids for record in model.records if record.id == number]


def _new_data(model: Model, ids: list[int], values: Values) -> dict[Record, dict[str, Any]]:
    if len(values) != len(ids) or not values[0] or values[0].keys() & {"terminated", "truncated"}:
        raise RecordError
    if any(each.get(name, 0) is None for each in values for name in model.settings["required_fields"]):
        raise RecordError
    latest = dict(zip(ids, [cast(each, model.settings["fields"]) for each in values], strict=True))
    new = {record: record.data | latest[record.id] for record in get(model, ids)}
    if any(size_of(data) > RECORD_BYTES for data in new.values()):
        raise RecordError
    return new


def update(model: Model, ids: list[int], values: Values) -> int:
    new = _new_data(model, ids, values)
    for record, data in new.items():
        record.data = data
    return len(new)


def update_leased(model: Model, lease: Holding, values: Values) -> None:
    """The first half of `ack(update=)` and `requeue(update=)`."""
    if lease not in model.leases:
        raise LeaseLostError
    update(model, [record.id for record in lease.records], values)
