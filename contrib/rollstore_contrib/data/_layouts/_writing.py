"""A buffer's steps as whole episodes, which is how the libraries store them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rollstore import Batch
from rollstore_contrib.data._format import DataError
from rollstore_contrib.data._names import FLAGS, usual_field
from rollstore_contrib.data._report import logger

_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def whole_episodes(
    batches: Iterator[Batch], library: str, chained: bool
) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """The steps of each, with the id of the first. Holds only the episodes that are under way.

    `chained` is for a library that keeps each observation once, and so needs next_obs to be the next obs.
    """
    running: dict[int, tuple[int, list[dict[str, Any]]]] = {}
    splits = without_rewards = 0
    needed = ("obs", "action", "next_obs") if chained else ("obs", "action")
    for batch in batches:
        rows = zip(batch.records(), batch.ids.tolist(), batch.episodes.tolist(), strict=True)
        for step, step_id, episode in rows:
            if lacking := [name for name in needed if step.get(name) is None]:
                raise DataError(f"record {step_id} has no {lacking[0]!r}, which {library}'s episodes need")
            _refuse_other_names(step, step_id, library)
            without_rewards += "reward" not in step
            if chained and episode in running and not _same(running[episode][1][-1]["next_obs"], step["obs"]):
                yield running.pop(episode)
                splits += 1
            running.setdefault(episode, (step_id, []))[1].append(step)
            if step.get("terminated") or step.get("truncated"):
                yield running.pop(episode)
    yield from running.values()
    if splits:
        logger.warning("Episodes were cut at %d steps whose next_obs is not the next step's obs.", splits)
    if without_rewards:
        logger.warning("%d steps have no 'reward', and were written with 0.", without_rewards)


def _refuse_other_names(step: dict[str, Any], step_id: int, library: str) -> None:
    """Or its rewards would be written as 0, and its ends as truncations."""
    has_flag = bool(step.keys() & {"terminated", "truncated"})
    for name in step:
        field = usual_field(name)
        if (field == "reward" and field not in step) or (field in FLAGS and not has_flag):
            raise DataError(
                f"record {step_id} has {name!r}, but {library}'s episodes are made from 'reward', "
                "'terminated' and 'truncated': write the records under those names"
            )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    floats = all(getattr(value, "dtype", np.dtype(object)).kind == "f" for value in (first, second))
    return bool(np.array_equal(first, second, equal_nan=floats))


def arrays_of_episodes(
    batches: Iterator[Batch], library: str, chained: bool = False
) -> Iterator[dict[str, Any]]:
    """Each field as an array along the steps, or a dict or tuple of arrays. Text has the dtype object.

    The first episode decides on the fields and their shapes. One that never ends is marked truncated.
    """
    forms: dict[str, Any] | None = None
    left_out: set[str] = set()
    for step_id, steps in whole_episodes(batches, library, chained):
        last, terminated = np.arange(len(steps)) == len(steps) - 1, bool(steps[-1].get("terminated"))
        episode: dict[str, Any] = {"terminated": last & terminated}
        episode["truncated"] = last & (bool(steps[-1].get("truncated")) or not terminated)
        for name in dict.fromkeys(["reward", *(name for step in steps for name in step), *(forms or ())]):
            values = episode.get(name)
            if values is None:
                values = _stacked([step.get(name, 0.0 if name == "reward" else None) for step in steps])
            if values is not None and (forms is None or forms.get(name) == _form(values)):
                episode[name] = values
            elif name in _STEP_FIELDS or (forms is not None and name in forms):
                raise DataError(
                    f"{name!r} is missing or changes its type or shape in the episode of record {step_id}, "
                    f"and {library} needs the same in every step"
                )
            else:
                left_out.add(name)
        forms = forms or {name: _form(values) for name, values in episode.items()}
        yield episode
    if forms is None:
        raise DataError(f"the buffer holds no steps, and {library} cannot load an empty data set")
    if left_out:
        logger.warning(
            "Left out, for not having one type and shape throughout: %s.", ", ".join(sorted(left_out))
        )


def _stacked(items: list[Any]) -> Any:
    """None if they have no common form."""
    first = items[0]
    if isinstance(first, dict) or (
        isinstance(first, list) and not all(isinstance(p, int | float) for p in first)
    ):
        keys = list(first) if isinstance(first, dict) else range(len(first))
        if not all(type(item) is type(first) and len(item) == len(first) for item in items):
            return None
        parts = [
            _stacked([item.get(key) if isinstance(item, dict) else item[key] for item in items])
            for key in keys
        ]
        if any(part is None for part in parts):
            return None
        return dict(zip(map(str, keys), parts, strict=True)) if isinstance(first, dict) else tuple(parts)
    if all(isinstance(item, str) for item in items):
        return np.array(items, object)
    try:
        array = np.array(items)
    except ValueError:
        return None
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.float32)
    return array if array.dtype.kind in "biuf" else None


def _form(values: Any) -> Any:
    return mapped(lambda array: (array.dtype == object, array.shape[1:]), values)


def mapped(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies a function to the arrays in dicts and tuples of one structure."""
    if isinstance(first, dict):
        return {key: mapped(function, part, *(other[key] for other in others)) for key, part in first.items()}
    if isinstance(first, tuple):
        return tuple(mapped(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def flattened(values: Any, separator: str, before_index: str = "") -> dict[str, np.ndarray]:
    """The arrays in dicts and tuples, by their paths."""
    parts = (
        values.items()
        if isinstance(values, dict)
        else ((f"{before_index}{n}", v) for n, v in enumerate(values))
    )
    found = {}
    for key, part in parts:
        nested = flattened(part, separator, before_index) if isinstance(part, dict | tuple) else {"": part}
        for inner, array in nested.items():
            if (path := f"{key}{separator}{inner}" if inner else key) in found:
                raise DataError(f"two fields would both be written as {path!r}")
            found[path] = array
    return found
