"""Bounds on what a source may ask of memory and disk."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from rollstore import ConfigError

_Positive = Annotated[int, msgspec.Meta(gt=0)]


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    line_bytes: _Positive = 256 << 20
    decompressed_bytes: _Positive = 1 << 30  # of one piece that has to be in memory at once
    archive_bytes: _Positive = 64 << 30
    depth: Annotated[int, msgspec.Meta(gt=0, le=200)] = 32

    def check(self, name: str, amount: int, what: str) -> None:
        if amount > (limit := getattr(self, name)):
            raise ValueError(f"{what} exceeds the limit {name} = {limit:,}; --limit {name}=N raises it")

    def check_nesting(self, value: Any) -> None:
        level, depth = [value], 0
        while level := [item for item in level if isinstance(item, dict | list)]:
            depth += 1
            self.check("depth", depth, "the nesting")
            level = [part for item in level for part in (item.values() if isinstance(item, dict) else item)]


def limits_of(given: Mapping[str, Any] | None) -> Limits:
    try:
        return msgspec.convert(given or {}, Limits, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"limits: {error}. The limits are {', '.join(Limits.__struct_fields__)}.") from None
