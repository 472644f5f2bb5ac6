"""A place in a scan as text, from which it resumes exactly whatever was deleted or written meanwhile."""

import base64
import dataclasses
import functools
import zlib
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollstore._base.errors import ConfigError

_decode = msgspec.msgpack.Decoder(tuple[bytes, str, bool, tuple[int, int], str]).decode


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """All that decides the order of a scan: above all, the ids that were stored when it started."""

    ids: np.ndarray
    seed: int
    shuffle: bool
    shard: tuple[int, int]
    units: str  # what the ids stand for

    @functools.cached_property
    def text(self) -> str:
        """It holds runs of ids, so it is short unless there are many gaps."""
        starts = np.flatnonzero(np.diff(self.ids, prepend=-2) != 1)
        runs = np.stack([np.diff(self.ids[starts], prepend=0), np.diff(starts, append=len(self.ids))])
        data = msgspec.msgpack.encode(
            (runs.astype("<i8").tobytes(), str(self.seed), self.shuffle, self.shard, self.units)
        )
        return base64.urlsafe_b64encode(zlib.compress(data)).decode()


class Cursor(NamedTuple):
    of: Pass
    epoch: int
    passed: int  # places of this epoch's order, with those of the records that had left
    given: int  # places in this epoch's batches

    def __str__(self) -> str:
        return f"{self.epoch}.{self.passed}.{self.given}.{self.of.text}"


def parse_cursor(text: Any) -> Cursor:
    try:
        *numbers, rest = str.split(text, ".")
        epoch, passed, given = (int(number) for number in numbers if number.isdecimal())
        runs, seed, shuffle, shard, units = _decode(zlib.decompress(base64.urlsafe_b64decode(rest)))
        steps, lengths = np.frombuffer(runs, "<i8").reshape(2, -1)
        ids = np.repeat(steps.cumsum() - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        return Cursor(Pass(ids, int(seed), shuffle, shard, units), epoch, passed, given)
    except (TypeError, ValueError, zlib.error, msgspec.DecodeError):
        raise ConfigError(f"after takes the cursor of a batch from scan, got {text!r:.80}") from None
