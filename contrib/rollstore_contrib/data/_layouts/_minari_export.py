"""Writes Minari's HDF5 storage. The spaces are inferred from the values."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import Batch
from rollstore.plugins import require
from rollstore_contrib.data._layouts._writing import arrays_of_episodes, flattened, mapped

_MINARI_VERSION = "0.5.4"


def write_minari(batches: Iterator[Batch], path: Path, dataset_id: str) -> None:
    path.parent.mkdir()
    spaces: dict[str, Any] = {}
    episodes = total = 0
    with require("h5py", "HDF5").File(path, "w", track_order=True) as root:
        for episode in arrays_of_episodes(batches, "Minari", chained=True):
            observations = mapped(
                lambda obs, later: np.concatenate([obs, later[-1:]]),
                episode.pop("obs"),
                episode.pop("next_obs"),
            )
            members = {"observations": observations, "actions": episode.pop("action")}
            for name, values in members.items():
                spaces[name] = _space(values, spaces.get(name))
            members |= {"rewards": episode.pop("reward"), "terminations": episode.pop("terminated")}
            members["truncations"] = episode.pop("truncated")
            infos = episode.pop("infos") if isinstance(episode.get("infos"), dict) else {}
            group = root.create_group(f"episode_{episodes}")
            group.create_group("infos")
            for name, values in flattened(members | {"infos": episode | infos}, "/", "_index_").items():
                group[name] = values
            group.attrs.update(id=episodes, total_steps=len(members["rewards"]))
            episodes, total = episodes + 1, total + len(members["rewards"])
    metadata = {
        "dataset_id": dataset_id,
        "minari_version": _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episodes,
        "total_steps": total,
        "dataset_size": round(path.stat().st_size / 1e6, 1),
        "observation_space": json.dumps(spaces["observations"]),
        "action_space": json.dumps(spaces["actions"]),
    }
    path.with_name("metadata.json").write_text(json.dumps(metadata))


def _space(values: Any, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """The space, as Minari writes it, that holds these values and those before."""
    if isinstance(values, dict | tuple):
        keys = list(values) if isinstance(values, dict) else range(len(values))
        parts = {key: _space(values[key], earlier and earlier["subspaces"][key]) for key in keys}
        if isinstance(values, dict):
            return {"type": "Dict", "subspaces": parts}
        return {"type": "Tuple", "subspaces": list(parts.values())}
    earlier = earlier or {}
    if values.dtype == object:
        return {
            "type": "Text",
            "min_length": 0,
            "max_length": max(1, earlier.get("max_length", 0), *map(len, values)),
            "charset": "".join(sorted(set(earlier.get("charset", "")).union(*values))),
        }
    if values.ndim == 1 and values.dtype.kind in "iu":
        start = min(earlier.get("start", 0), int(values.min()))
        stop = max(earlier.get("start", 0) + earlier.get("n", 1), int(values.max()) + 1)
        return {"type": "Discrete", "dtype": "int64", "start": start, "n": stop - start}
    if earlier:
        return earlier
    kind, shape = values.dtype.kind, values.shape[1:]
    whole = np.iinfo(values.dtype) if kind in "iu" else None
    bounds = (whole.min, whole.max) if whole else (0, 1) if kind == "b" else (-np.inf, np.inf)
    low, high = (np.full(shape, bound, values.dtype).tolist() for bound in bounds)
    return {"type": "Box", "dtype": values.dtype.name, "shape": shape, "low": low, "high": high}
