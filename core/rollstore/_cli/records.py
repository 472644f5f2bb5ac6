"""Prints records with their metadata."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rollstore._batches.batch import Batch
from rollstore._cli.output import print_json, show, table

_PREVIEW_CHARACTERS = 300


def print_entries(entries: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(entries)
        return
    for entry in entries:
        fields = list(_fields(entry.pop("record")))
        title = ", ".join(f"{key} {_preview(value)}" for key, value in entry.items() if value is not None)
        show(title, style="bold")
        if fields:
            show(table(fields))
        print()


def entries_of(batch: Batch) -> Iterator[dict[str, Any]]:
    metadata = {
        "id": batch.ids.tolist(),
        "priority": batch.priorities.tolist(),
        "version": [None if version < 0 else version for version in batch.versions.tolist()],
        "group": batch.groups.tolist(),
        "episode": [None if episode < 0 else episode for episode in batch.episodes.tolist()],
        "uses": batch.uses.tolist(),
        "record": batch.records(),
    }
    return (dict(zip(metadata, values, strict=True)) for values in zip(*metadata.values(), strict=True))


def _fields(record: dict[Any, Any], prefix: str = "  ") -> Iterator[tuple[str, str, str]]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from _fields(value, f"{prefix}{key}.")
        elif isinstance(value, np.ndarray):
            yield f"{prefix}{key}", f"{value.dtype}{list(value.shape)}", _preview(value)
        else:
            yield f"{prefix}{key}", type(value).__name__, _preview(value)


def _preview(value: Any) -> str:
    # `legacy` prints a scalar without its type. NumPy 1.26 knows no later style than this one.
    with np.printoptions(precision=4, threshold=16, edgeitems=3, legacy="1.21"):
        text = " ".join(str(value).split()) if isinstance(value, np.ndarray) else repr(value)
    return text if len(text) <= _PREVIEW_CHARACTERS else f"{text[:_PREVIEW_CHARACTERS]}..."
