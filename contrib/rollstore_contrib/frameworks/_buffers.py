"""Opening and tidying the buffer that a plug-in has to itself."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import rollstore
from rollstore import Buffer

Target = str | os.PathLike[str] | Mapping[str, Any]


def open_own(target: Target, name: str, indexed: list[str]) -> Buffer:
    """Plug-ins delete what a run no longer needs. Another program's buffer has another `indexed`, so it is
    refused.
    """
    settings = dict(target) if isinstance(target, Mapping) else {"path": os.fspath(target)}
    return rollstore.open({"name": name} | settings, indexed=indexed)


def ids_of(buffer: Buffer, field: str, where: Mapping[str, Any] | None = None) -> np.ndarray:
    """`field` is any small one, so that the rest is not loaded."""
    parts = [batch.ids for batch in buffer.scan(65536, fields=[field], where=where)]
    return np.concatenate([np.zeros(0, np.int64), *parts])


def keep_marks(buffer: Buffer, names: Collection[str]) -> None:
    for name in buffer.stats()["marks"].keys() - names:
        buffer.unmark(name)


def go_back(buffer: Buffer, mark: str | None, version: int, field: str) -> bool:
    """Rewind, and delete what later weights made. Without that mark, empty the buffer and return False."""
    found = mark in buffer.stats()["marks"]
    if found:
        buffer.rewind(mark, max_version=version)
    else:
        keep_marks(buffer, ())
        buffer.delete(ids_of(buffer, field))
    buffer.delete(buffer.set_aside().ids)
    return found
