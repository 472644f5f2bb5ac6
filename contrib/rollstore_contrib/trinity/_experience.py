"""Experiences, and how they and other items become records and come back."""

import contextlib
import dataclasses
import enum
import functools
import importlib
import importlib.util
import math
import secrets
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from rollstore import Batch, RecordError

_TENSORS = "_tensors"  # the field that lists the path of each array that was a tensor
_ITEM = "_item"  # the field for an item that is neither an experience nor a mapping
_VECTORS = {
    "tokens": np.int32,
    "logprobs": np.float32,
    "advantages": np.float32,
    "returns": np.float32,
    "action_mask": np.bool_,
    "chosen": np.int32,
    "rejected": np.int32,
}


@dataclasses.dataclass
class EID:
    """Names an experience. The properties name its step, run and task."""

    batch: int | str = 0
    task: int | str = 0
    run: int = 0
    step: int = 0
    suffix: str = dataclasses.field(default_factory=lambda: secrets.token_hex(3))

    def _joined(self, *parts: object) -> str:
        return "/".join(map(str, (self.batch, self.task, *parts)))

    @property
    def uid(self) -> str:
        return self._joined(self.run, self.step, self.suffix)

    @property
    def sid(self) -> str:
        return self._joined(self.step)

    @property
    def rid(self) -> str:
        return self._joined(self.run)

    @property
    def tid(self) -> str:
        return self._joined()


_EID_PARTS = [field.name for field in dataclasses.fields(EID)]


@dataclasses.dataclass(kw_only=True, eq=False)
class Experience:
    """One rollout. Its vectors are arrays or tensors; lists become tensors if torch is installed."""

    eid: EID = dataclasses.field(default_factory=EID)
    tokens: Any = None
    prompt_length: int = 1
    reward: float | None = None
    logprobs: Any = None
    advantages: Any = None
    returns: Any = None
    action_mask: Any = None
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    prompt_text: str | None = None
    response_text: str | None = None
    messages: list[dict[str, Any]] | None = None
    chosen: Any = None
    rejected: Any = None
    experience_type: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        given: Any = self.eid
        self.eid = EID(**given) if isinstance(given, Mapping) else given or EID()
        self.info, self.metrics = self.info or {}, self.metrics or {}
        for name, dtype in _VECTORS.items():
            if isinstance(values := getattr(self, name), list):
                setattr(self, name, _tensor(np.array(values, dtype)))
        self.experience_type = "single_turn"
        if self.action_mask is not None:
            self.experience_type = "multi_turn"
        elif self.chosen is not None and self.rejected is not None:
            self.experience_type = "dpo"
        elif self.tokens is not None:
            mask = np.ones(max(len(self.tokens) - self.prompt_length, 0), bool)
            self.action_mask = mask if isinstance(self.tokens, np.ndarray) else _tensor(mask)


_FIELDS = [field.name for field in dataclasses.fields(Experience)]
_ARGUMENTS = [field.name for field in dataclasses.fields(Experience) if field.init]


def _record_of(item: Any) -> dict[str, Any]:
    if hasattr(item, "tokens"):
        fields = {name: value for name in _FIELDS if (value := getattr(item, name, None)) is not None}
        fields |= {
            name: value for name, value in getattr(item, "__dict__", {}).items() if name not in _FIELDS
        }
        eid = fields.get("eid") or EID()
        fields["eid"] = eid if isinstance(eid, Mapping) else {part: getattr(eid, part) for part in _EID_PARTS}
    elif hasattr(item, "to_dict"):
        fields = item.to_dict()
    else:
        fields = dict(item) if isinstance(item, Mapping) else {_ITEM: item}
    tensors: list[list[Any]] = []
    record: dict[str, Any] = _plain(fields, [], tensors)
    return record | {_TENSORS: tensors} if tensors or "eid" in record else record


def records_of(items: Iterable[Any]) -> list[dict[str, Any]]:
    if isinstance(items, Mapping | str | bytes) or not isinstance(items, Iterable):
        raise RecordError(f"expected a list of items, got one {type(items).__name__}. Nothing was written.")
    return [_record_of(item) for item in items]


def number_in_info(record: dict[str, Any], name: str) -> float:
    """0 if it is missing."""
    info = record.get("info")
    value = info.get(name) if isinstance(info, dict) else None
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := 0.0 if value is None else float(value)):
            return number
    raise RecordError(f"info[{name!r}] must be a finite number, got {value!r}. Nothing was written.")


def _plain(value: Any, path: list[Any], tensors: list[list[Any]]) -> Any:
    """The buffer turns tensors into arrays, so note where they are."""
    if isinstance(value, Mapping):
        return {key: _plain(item, [*path, key], tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, [*path, index], tensors) for index, item in enumerate(value)]
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        tensors.append(path)
    return value.value if isinstance(value, enum.Enum) else value


def items_of(batch: Batch) -> list[Any]:
    return [_item_of(record) for record in batch.records()]


def _item_of(record: dict[str, Any]) -> Any:
    # What was imported from Trinity has no list, and all its vectors were tensors.
    vectors = [[name] for name in _VECTORS if "eid" in record and isinstance(record.get(name), np.ndarray)]
    for *parents, last in record.pop(_TENSORS, vectors):
        holder = functools.reduce(lambda outer, key: outer[key], parents, record)
        holder[last] = _tensor(holder[last])
    eid = record.get("eid")
    if not isinstance(eid, dict) or not eid.keys() <= set(_EID_PARTS):
        return record.get(_ITEM, record)
    if trinity := _trinity():
        return _trinitys_experience(trinity, record)
    experience = Experience(eid=EID(**record.pop("eid")))
    vars(experience).update(record)  # with the fields of other versions of Trinity
    return experience


@functools.cache
def _trinity() -> ModuleType | None:
    try:
        return importlib.import_module("trinity.common.experience")
    except ImportError:
        return None


def _trinitys_experience(trinity: ModuleType, record: dict[str, Any]) -> Any:
    """Trinity's batching needs its own class and enum, and a tensor for each vector."""
    for name, dtype in _VECTORS.items():
        if isinstance(values := record.get(name), list | np.ndarray):
            record[name] = _tensor(np.array(values, dtype) if isinstance(values, list) else values)
    # For what was written as a mapping, this works out the type and the action mask.
    derived = Experience(**{name: record[name] for name in _ARGUMENTS if name in record})
    fields = vars(derived) | record | {"eid": trinity.EID(**record["eid"])}
    fields |= {name: getattr(derived, name) for name in ("info", "metrics", "action_mask")}
    if hasattr(trinity, "ExperienceType"):  # later versions use the text
        fields["experience_type"] = trinity.ExperienceType(fields["experience_type"])
    # Not through the constructor, which takes every experience that has an action mask for multi-turn.
    experience = trinity.Experience.__new__(trinity.Experience)
    for field in dataclasses.fields(experience):
        if field.default_factory is not dataclasses.MISSING and field.name not in fields:
            fields[field.name] = field.default_factory()
    vars(experience).update(fields)
    return experience


@functools.cache
def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _tensor(array: np.ndarray) -> Any:
    # Through a batch, which knows the dtypes that NumPy and torch do not share. Cloned, since pickling a
    # view would take its neighbours along.
    return Batch({"value": array[None]}).to_torch()["value"][0].clone() if _has_torch() else array
