"""RLlib: sample batches in JSON or Parquet, rows of single steps, and episodes in msgpack."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rollstore import Batch
from rollstore.plugins import require
from rollstore_contrib.data import Layout, Source, Steps, Table
from rollstore_contrib.data._formats.rllib import decode_episode, encode_episodes, is_episode, tuple_rows

_BATCHES = ("SampleBatch", "MultiAgentBatch")
_SPACES = {"obs": "obs", "new_obs": "obs", "actions": "actions", "prev_actions": "actions"}
_FLAGS = ("terminateds", "truncateds", "dones")
_LOOKAHEAD = 64
_ROW_GROUP_BYTES = 4 << 20


class Rllib(Layout):
    def read_table(self, table: Table) -> Iterator[Any] | None:
        first, source = table.first, table.source
        if first.keys() == {"item"} and is_episode(first["item"]):
            return (Steps(decode_episode(row["item"], source.options.limits)) for row in table.records())
        if isinstance(kind := first.get("type"), str) and kind in _BATCHES:
            return _batches(table.records(), source)
        if {"eps_id", "obs", "new_obs", "actions", "rewards"} <= first.keys() and np.ndim(
            first["eps_id"]
        ) == 0:
            return map(Steps, table.columns()) if np.size(first["rewards"]) == 1 else None
        return None

    def write(self, batches: Iterator[Batch], file: IO[bytes]) -> None:
        arrow, parquet = require("pyarrow", "Parquet"), require("pyarrow.parquet", "Parquet")
        schema, sizes = arrow.schema([("item", arrow.binary())]), [0]

        def row_group(item: bytes) -> int:
            sizes[0] += len(item)
            return sizes[0] // _ROW_GROUP_BYTES

        with parquet.ParquetWriter(file, schema, write_page_checksum=True) as writer:
            for _, items in itertools.groupby(encode_episodes(batches), row_group):
                writer.write_table(arrow.table([list(items)], schema=schema))


def _batches(records: Iterator[dict[str, Any]], source: Source) -> Iterator[Any]:
    batches = (each for record in records for each in _of_policies(record, source))
    spaces = _Spaces(source)
    held: list[tuple[int, dict[str, Any]]] = []
    for batch in itertools.chain(batches, [None]):
        if batch is not None:
            held.append((source.line, batch))
            if not spaces.learn(batch) and len(held) < _LOOKAHEAD:
                continue
        for source.line, each in held:
            yield spaces.steps(each)
        held.clear()


def _of_policies(record: dict[str, Any], source: Source) -> Iterator[dict[str, Any]]:
    policies = (
        record.get("policy_batches") if record.pop("type", None) == "MultiAgentBatch" else {None: record}
    )
    for policy, columns in (policies or {}).items():
        if columns is not None:  # Parquet fills in what a row lacks
            batch = {name: source.unpacked(value) for name, value in columns.items() if value is not None}
            yield batch if policy is None else batch | {"policy": policy}


def _length(value: Any) -> int | None:
    if isinstance(value, dict):
        return next(map(_length, value.values()), None)
    return len(value) if isinstance(value, list) or np.ndim(value) else None


def _count(batch: dict[str, Any]) -> int | None:
    name = next((name for name in ("rewards", "eps_id", *_FLAGS, "actions", "obs") if name in batch), None)
    if name is None:
        raise ValueError(f"the batch has no obs, actions or rewards, but {', '.join(batch)}")
    return _length(batch[name])


class _Spaces:
    """A Tuple space is a list for each part, where any other is a list for each step.

    With as many steps as parts, both look alike. Then another batch tells which it is, or the values do.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._tuples: dict[tuple[Any, ...], bool] = {}

    def learn(self, batch: dict[str, Any]) -> bool:
        """Returns whether the batch can be read without a guess."""
        if (steps := _count(batch)) is None:
            return True
        policy = batch.get("policy")
        return not [
            n for n in _SPACES if n in batch and not self._learn(batch[n], steps, (policy, _SPACES[n]))
        ]

    def _learn(self, value: Any, steps: int, path: tuple[Any, ...]) -> bool:
        if not isinstance(value, dict):
            if (found := _is_tuple(value, steps)) is not None:
                self._tuples.setdefault(path, found)
            if not self._tuples.get(path):
                return path in self._tuples
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return not [key for key, part in parts if not self._learn(part, steps, (*path, key))]

    def steps(self, batch: dict[str, Any]) -> Steps | dict[str, Any]:
        if (steps := _count(batch)) is None:  # one step, which has the type of a batch
            return batch
        self._learn_from_order(batch, steps)
        columns = {}
        for name, value in batch.items():
            if name in _SPACES:
                columns[name] = self._rows(value, steps, (batch.get("policy"), _SPACES[name]))
            elif _length(value) == steps or (name in ("rewards", "eps_id", *_FLAGS) and _length(value)):
                columns[name] = value
            elif name in _FLAGS:
                columns[name] = [False] * (steps - 1) + [value] * bool(steps)
            else:
                columns[name] = [value] * steps
        return Steps(columns)

    def _learn_from_order(self, batch: dict[str, Any], steps: int) -> None:
        """Along the axis of the steps, new_obs is the next obs, and an action is the next prev_action."""
        for space, first, second in (("obs", "new_obs", "obs"), ("actions", "actions", "prev_actions")):
            path = (batch.get("policy"), space)
            if (
                path not in self._tuples
                and steps > 1
                and all(type(batch.get(n)) is list for n in (first, second))
            ):
                by_step = batch[first][:-1] == batch[second][1:]
                by_part = [part[:-1] for part in batch[first]] == [part[1:] for part in batch[second]]
                if by_step != by_part:
                    self._tuples[path] = by_part

    def _rows(self, value: Any, steps: int, path: tuple[Any, ...]) -> Any:
        if isinstance(value, dict):
            return {key: self._rows(part, steps, (*path, key)) for key, part in value.items()}
        if self._tuples.get(path):
            return tuple_rows([self._rows(part, steps, (*path, n)) for n, part in enumerate(value)])
        if path not in self._tuples and steps > 1:
            self._source.warn(
                f"{path[1]} has as many values in a step as a batch has steps. It was read as one "
                "array for each step, which is wrong if its space is a Tuple."
            )
        return value


def _is_tuple(value: Any, steps: int) -> bool | None:
    if not isinstance(value, list) or not value or any(_length(part) != steps for part in value):
        return False
    if len(value) != steps or len({_kind(part) for part in value}) > 1:
        return True
    return None


def _kind(value: Any) -> Any:
    """The same for all steps of any space, but not always for the parts of a Tuple."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape
    if isinstance(value, list) and value:
        return len(value), _kind(value[0])
    return type(value)
