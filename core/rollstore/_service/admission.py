"""Checks what a client that may be broken asks for, beyond the types that `wire` has checked.

The entries that follow from a call are checked again before they are applied.
"""

from typing import Any

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError, RecordError
from rollstore._config.settings import checked
from rollstore._engine.commands import Reconfigure
from rollstore._engine.interface import Change
from rollstore._engine.local import LocalEngine
from rollstore._records.column_set import ColumnSet
from rollstore._records.columns import OBJECT, bad_field
from rollstore._records.sizes import measure
from rollstore._records.values import MISSING, Limits, Unsupported, all_stored_as_they_are, normalise
from rollstore._selection.read import Read
from rollstore._service.messages import ReadCall, WriteCall

_LEAST_RECORD_BYTES = 64  # what a read needs for the metadata of each


def check_values(batch: ColumnSet, limits: Limits) -> None:
    for path, column in batch.columns.items():
        if column.kind == OBJECT and not all_stored_as_they_are(items := column.values.tolist()):
            try:
                normalise([item for item in items if item is not MISSING], limits.depth)
            except Unsupported as error:
                raise bad_field(None, path, error) from None


def checked_write(call: WriteCall, limits: Limits) -> WriteCall:
    if not call.batch.length or not call.timeout >= 0:
        raise RecordError("a write needs records, and a timeout of at least 0")
    check_values(call.batch, limits)
    return call._replace(sizes=measure(call.batch, limits))


def _span(value: Any) -> int:
    """The most steps that a unit's arguments can stand for."""
    if isinstance(value, msgspec.Struct):
        return max(map(_span, msgspec.structs.astuple(value)), default=1)
    if isinstance(value, tuple):
        return max([len(value), *map(_span, value)])
    return abs(value) if type(value) is int else 1


def _check_size(count: int, engine: LocalEngine, most_bytes: int, whole_records: bool = True) -> None:
    """A read may give a record many times, so a short request could ask for any amount of memory."""
    records = engine.replica.state.records
    each = max(records.bytes // max(records.count, 1) * whole_records, _LEAST_RECORD_BYTES)
    if count * each > most_bytes:
        raise ConfigError(
            f"{count:,} records of about {each:,} bytes are more than the server's limit for a message, "
            f"{most_bytes:,} bytes: read fewer at once, or raise --max-message"
        )


def check_call(call: Any, engine: LocalEngine, most_bytes: int) -> None:
    """Goes by the types of the call's fields, so it also covers commands that are yet to be written."""
    if type(call) is ReadCall and not (call.timeout >= 0 and call.waited >= 0):
        raise ConfigError("a read needs a timeout of at least 0")
    if type(call) is Reconfigure:
        call.changes = checked(call.changes)
    for value in call if isinstance(call, tuple) else msgspec.structs.astuple(call):
        if type(value) is Read:
            if not 0 < value.n < 2**62:
                raise ConfigError(f"n cannot be {value.n}")
            span = _span(value.unit) if value.unit.__struct_fields__ else 1
            if not value.leasing:
                units = max(value.n, np.size(getattr(call, "ids", ())))
                _check_size(units * span, engine, most_bytes, value.fields is None)
        elif type(value) is Change:
            if value.ids.dtype != np.int64 or value.ids.shape != (value.values.length,):
                raise RecordError("an update needs one value for each id")
            check_values(value.values, engine.limits)
    if type(ids := getattr(call, "ids", None)) is np.ndarray:
        if ids.dtype != np.int64 or ids.ndim != 1:
            raise RecordError("ids must be a list of integers")
        if type(values := getattr(call, "priorities", None)) is np.ndarray and not (
            values.dtype == np.float64 and values.shape == ids.shape and np.isfinite(values).all()
        ):
            raise RecordError("priorities must be finite, with one for each id")
        if hasattr(call, "fields") and len(ids) > engine.replica.state.records.count:
            _check_size(len(ids), engine, most_bytes)
