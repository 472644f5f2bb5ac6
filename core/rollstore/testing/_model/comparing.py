"""Compares what a real call did with what the model says."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from rollstore._base.errors import BackendError, CorruptionError, RollstoreError
from rollstore._batches.batch import Batch
from rollstore.testing._expecting import Broken, expect, expect_equal, expect_identical
from rollstore.testing._model.reads import Row

T = TypeVar("T")


class Outcome(Generic[T]):
    """The value of a call, or the error with which the buffer refused it."""

    def __init__(self, call: Callable[..., T], /, *args: Any, **keywords: Any) -> None:
        self.error: RollstoreError | None = None
        try:
            self.value = call(*args, **keywords)
        except (BackendError, CorruptionError):
            raise
        except RollstoreError as error:
            self.error = error


def both_succeed(real: Outcome[Any], modelled: Outcome[Any]) -> bool:
    """False if both refuse in the same way."""
    if not isinstance(real.error, type(modelled.error)):
        expected = type(modelled.error).__name__ if modelled.error else "success"
        raise Broken(f"expected {expected}, got {real.error or 'success'!r}")
    return real.error is None


def first_ids(batch: Batch) -> list[int]:
    """The id with which each unit starts."""
    return list(batch.ids[batch.offsets[:-1]].tolist()) if len(batch) else []


def expect_batch(batch: Batch, units: list[list[Row]], all_fields: bool = True) -> None:
    rows = [row for unit in units for row in unit]
    expect_equal("batch.ids", batch.ids.tolist(), [row["ids"] for row in rows])
    if not rows:
        return
    expect_equal("the first id of each unit", first_ids(batch), [unit[0]["ids"] for unit in units])
    for name in ("priorities", "versions", "groups", "episodes", "uses"):
        expect_equal(f"batch.{name}", getattr(batch, name).tolist(), [row[name] for row in rows])
    for name in rows[0].keys() & {"probabilities", "weights", "sources"}:
        got, expected = getattr(batch, name).tolist(), [row[name] for row in rows]
        close = all(
            math.isclose(*pair, rel_tol=1e-6, abs_tol=1e-200) for pair in zip(got, expected, strict=True)
        )
        expect(close, f"batch.{name}: expected {expected}, got {got}")
    for record, row in zip(batch.records(), rows, strict=True):
        shown = record if all_fields else {name: record[name] for name in row["data"]}
        expect_identical(f"record {row['ids']}", shown, row["data"])
