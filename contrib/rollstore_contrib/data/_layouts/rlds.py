"""RLDS: rows with `is_first` and `is_last`, alone or as the `steps` of an episode.

The last row of an episode holds only its last observation, and says whether that is terminal.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rollstore_contrib.data import Arrays, Folder, Layout, Source, Steps, Table
from rollstore_contrib.data._layouts import _tfds

_MARKS = {"episode_start": "is_first", "final_row": "is_last", "terminated": "is_terminal"}
_NEXT_OBS = ("next_observation", "next_obs", "next_state")


class Rlds(Layout):
    def read_folder(self, folder: Folder) -> Iterator[Steps] | None:
        episodes = _tfds.examples(folder) if _tfds.has_steps(folder) else None
        return None if episodes is None else _nested(episodes, folder.source)

    def read_table(self, table: Table) -> Iterator[Steps] | None:
        if _holds_steps(table.first.get("steps")):
            return _nested(table.records(), table.source)
        fields = {field: found for field, name in _MARKS.items() if (found := table.find(name))}
        if not {"episode_start", "final_row"} <= fields.keys() or any(map(table.find, _NEXT_OBS)):
            return None
        observed = any(str(name).lower().startswith(("obs", "state")) for name in table.first)
        if not observed or np.size(table.first[fields["final_row"]]) != 1:
            return (
                None  # Dreamer has the same flags, but its actions and rewards lead to the row's observation
            )
        reward = table.find("reward")
        return (_steps(columns, fields, reward, None, table.source) for columns in table.columns())


def _holds_steps(steps: Any) -> bool:
    if isinstance(steps, Iterator) or not isinstance(steps, Iterable):
        return False  # a look would use up the first step
    first = steps if isinstance(steps, Mapping) else next(iter(steps), None)
    return isinstance(first, Mapping) and {"is_first", "is_last"} <= first.keys()


def _nested(episodes: Iterable[Mapping[str, Any]], source: Source) -> Iterator[Steps]:
    for number, episode in enumerate(episodes):
        steps = episode["steps"]
        members = dict(steps) if isinstance(steps, Mapping) else _transposed([_plain(step) for step in steps])
        if not members:
            continue
        fields = {field: name for field, name in _MARKS.items() if name in members}
        if any(name in members for name in _NEXT_OBS):  # then every row is a step
            fields["done"] = fields.pop("final_row")
        about = {name: _plain(value) for name, value in episode.items() if name not in ("steps", *members)}
        for columns in Arrays(members, source).columns():
            columns |= {name: [value] * len(columns["is_last"]) for name, value in about.items()}
            yield _steps(columns, fields, "reward", number, source)


def _steps(
    columns: dict[str, Any], fields: dict[str, str], reward: str | None, episode: Any, source: Source
) -> Steps:
    if reward in columns and "final_row" in fields:
        rows = zip(columns[reward], columns[fields["final_row"]], strict=True)
        numbers = (int, float, np.number)
        if any(last == 1 and isinstance(value, numbers) and abs(float(value)) > 0 for value, last in rows):
            source.warn(
                "some last rows have a reward, which RLDS calls invalid and which was dropped. To keep those "
                "rows as steps, give --map final_row=-."
            )
    return Steps(columns, fields, episode)


def _transposed(steps: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: [step.get(name) for step in steps] for name in dict.fromkeys(itertools.chain(*steps))}


def _plain(value: Any) -> Any:
    """TensorFlow gives tensors, and text as bytes."""
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    value = value.numpy() if hasattr(value, "numpy") else value
    return _tfds.text_or_bytes(value) if isinstance(value, bytes) else value
