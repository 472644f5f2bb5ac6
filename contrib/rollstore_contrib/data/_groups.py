"""Arrays that no layout claims: one table, or a group for each episode."""

import dataclasses
from collections.abc import Iterator

from rollstore_contrib.data._arrays import Arrays, bytes_of
from rollstore_contrib.data._blocks import Block
from rollstore_contrib.data._names import natural_order, usual_field


def guessed_blocks(arrays: Arrays) -> Iterator[Block]:
    if "data" in arrays and isinstance(arrays["data"], Arrays) and not any(map(usual_field, arrays)):
        _leave_out(arrays, ["data"], "not being under 'data'")
        arrays = arrays["data"]
    names = sorted(arrays, key=natural_order)
    groups = [name for name in names if isinstance(arrays[name], Arrays)]
    episodes = [name for name in groups if any(map(usual_field, arrays[name]))]
    if any(map(usual_field, names)) or not (episodes or groups == names):
        for columns in arrays.columns():
            yield dataclasses.replace(Block.of_columns(columns), rectangular=True)
        return
    arrays.source.note("Each group of the file is an episode.")
    _leave_out(arrays, episodes or groups, "being no episode")
    for name in episodes or groups:
        for columns in arrays[name].columns():
            yield dataclasses.replace(Block.of_columns(columns), rectangular=True, episode=name)


def _leave_out(arrays: Arrays, kept: list[str], reason: str) -> None:
    if others := sorted(set(arrays) - set(kept)):
        left_out = sum(bytes_of(arrays[name]) for name in others)
        whole = left_out + sum(bytes_of(arrays[name]) for name in kept)
        arrays.source.leave_out(", ".join(others), reason, left_out / max(whole, 1))
