"""What each process writes down for itself, outside the buffer, and the audit that compares it all."""

import dataclasses
import json
import os
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import Batch


def fingerprints(batch: Batch) -> list[int]:
    """For each record its serial number, followed by a checksum of all its fields."""
    columns = [np.ascontiguousarray(batch[name]).reshape(len(batch), -1) for name in sorted(batch.keys())]
    rows = np.hstack([column.view(np.uint8) for column in columns])
    return [
        serial << 32 | zlib.crc32(row) for serial, row in zip(batch["serial"].tolist(), rows, strict=True)
    ]


def note(folder: Path, role: str, event: str, records: list[int], **details: Any) -> None:
    # A file for each process, so that the torn line of a killed one is followed by nothing.
    with open(folder / f"{role}.{os.getpid()}.log", "a") as log:
        log.write(json.dumps({"role": role, "event": event, "records": records, **details}) + "\n")


@dataclasses.dataclass
class Audit:
    """Follows the logs as they grow."""

    folder: Path
    offered: dict[str, set[int]] = dataclasses.field(default_factory=dict)
    stored: set[int] = dataclasses.field(default_factory=set)
    held: set[int] = dataclasses.field(default_factory=set)
    trained: Counter[int] = dataclasses.field(default_factory=Counter)
    returns: list[float] = dataclasses.field(default_factory=list)
    _offsets: Counter[Path] = dataclasses.field(default_factory=Counter)

    def catch_up(self) -> None:
        for path in self.folder.glob("*.log"):
            with open(path, "rb") as log:
                log.seek(self._offsets[path])
                *lines, _unfinished = log.read().split(b"\n")
            for line in lines:
                self._offsets[path] += len(line) + 1
                self._count(json.loads(line))

    def _count(self, entry: dict[str, Any]) -> None:
        match entry["event"]:
            case "offered":
                self.offered.setdefault(entry["role"], set()).update(entry["records"])
            case "stored":
                self.stored.update(entry["records"])
                self.returns.append(entry["episode_return"])
            case "held":
                self.held.update(entry["records"])
            case "trained":
                self.trained.update(entry["records"])

    def counts(self) -> dict[str, int]:
        offered, delivered = set[int]().union(*self.offered.values()), self.trained.keys()
        return {
            # A collector that dies inside `write` cannot log the outcome, and either is right.
            "written": len(self.stored | (offered & delivered)),
            "delivered": len(offered & delivered),
            "lost": len(self.stored - delivered),
            "altered": len(delivered - offered),
            "redelivered": len(self.held & delivered),
            "trained_twice": sum(count > 1 for count in self.trained.values()),
        }
