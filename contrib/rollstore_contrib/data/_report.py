"""What an import did."""

import dataclasses
import logging
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

logger = logging.getLogger("rollstore")


@dataclasses.dataclass
class ImportReport:
    """`mapping` gives the source's column for each field. `inferred` and `warnings` are sentences.

    `layout` names the layout that was recognised. After a dry run, `preview` holds the first records.
    """

    records: int = 0
    episodes: int = 0
    terminated: int = 0
    truncated: int = 0
    mapping: dict[str, str] = dataclasses.field(default_factory=dict)
    inferred: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    layout: str | None = None
    preview: list[dict[str, Any]] | None = None

    def __str__(self) -> str:
        total = f"{'Imported' if self.preview is None else 'Would import'} {self.records:,} records"
        if self.episodes:
            total += f" in {self.episodes:,} episodes"
            total += f" ({self.terminated:,} terminated, {self.truncated:,} truncated)"
        mapping = [f"  {field:<10} <- {column}" for field, column in self.mapping.items()]
        previews = enumerate(self.preview or [], 1)
        shown = [line for number, record in previews for line in (f"\nRecord {number}", *_fields(record))]
        layout = [f"Layout: {self.layout or 'none known, so it is guessed'}."]
        return "\n".join(
            [
                f"{total}.",
                *layout * bool(self.layout or self.preview is not None),
                *mapping,
                *self.inferred,
                *shown,
            ]
        )


def _fields(record: dict[Any, Any], prefix: str = "  ") -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and value:
            yield from _fields(value, f"{prefix}{name}.")
            continue
        kind = f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
        with np.printoptions(precision=4, threshold=16):
            text = textwrap.shorten(
                repr(value) if isinstance(value, str) else str(value), 100, placeholder=" ..."
            )
        yield f"{prefix + str(name):<24} {kind:<16} {text}"


def add_once(sentences: list[str], sentence: str) -> None:
    if sentence not in sentences:
        sentences.append(sentence)
