"""The indexed fields of whole units, as strategies see them."""

from collections.abc import Iterator, Mapping

import numpy as np

from rollstore._base.errors import ConfigError, MissingFieldError
from rollstore._base.names import unknown
from rollstore._format import notes
from rollstore._format.state.records import NO_VERSION, Records
from rollstore._format.state.selections import Selection
from rollstore._selection.where import check_indexed, matcher, parse_where


def refuse_text(records: Records, field: str, rows: np.ndarray, user: str) -> None:
    """The index has no number for text or for a mapping, and taking 0 for one would mislead in silence."""
    if field in records.noted and np.isin(records.noted[field].kind[rows], (notes.TEXT, notes.OTHER)).any():
        raise ConfigError(f"{user} needs numbers or arrays in the field {field!r}, not text or mappings")


def _numbers(records: Records, field: str, rows: np.ndarray) -> np.ndarray:
    if field == "_priority":
        return records.priority[rows]
    if field == "_version":
        return np.where(records.version[rows] == NO_VERSION, np.nan, records.version[rows])
    return np.where(records.noted[field].kind[rows] > notes.TEXT, records.noted[field].number[rows], np.nan)


def unit_values(selection: Selection, field: str, anchors: np.ndarray, user: str) -> np.ndarray:
    """The mean over each unit's members, or NaN if one of them has no value."""
    if not len(anchors):
        return np.zeros(0)
    rows, sizes = selection.members(anchors)
    refuse_text(selection.records, field, rows, user)
    numbers = _numbers(selection.records, field, rows)
    with np.errstate(invalid="ignore", over="ignore"):
        return numbers if sizes is None else np.add.reduceat(numbers, sizes.cumsum() - sizes) / sizes


class IndexedFields(Mapping[str, np.ndarray]):
    """Of some units. It works a field out only when it is asked for."""

    def __init__(self, selection: Selection, anchors: np.ndarray, indexed: tuple[str, ...]) -> None:
        self._selection, self._anchors, self._indexed = selection, anchors, indexed

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._indexed:
            raise MissingFieldError(unknown("indexed field", name, self._indexed))
        return unit_values(self._selection, name, self._anchors, "Candidates.fields, unlike matches(),")

    def __contains__(self, name: object) -> bool:
        return name in self._indexed

    def __iter__(self) -> Iterator[str]:
        return iter(self._indexed)

    def __len__(self) -> int:
        return len(self._indexed)

    def matches(self, conditions: object) -> np.ndarray:
        check_indexed(where := parse_where(conditions), self._indexed)
        if not where or not len(self._anchors):
            return np.ones(len(self._anchors), bool)
        rows, sizes = self._selection.members(self._anchors)
        mask = matcher(self._selection.records, where)(rows)
        return mask if sizes is None else np.logical_and.reduceat(mask, sizes.cumsum() - sizes)
