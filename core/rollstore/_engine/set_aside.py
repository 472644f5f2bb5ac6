"""Says why records are set aside: in a warning, and for `stats`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import asdict

from rollstore._format.settings import Settings
from rollstore._format.state.dropping import ASIDE_REASONS, AsideReason
from rollstore._format.state.records import Records


def meaning_of(reason: AsideReason, settings: Mapping[str, Any]) -> str:
    """What became of a record that was set aside for this reason."""
    match reason:
        case "failed":
            return "their delivery failed as often as max_deliveries allows"
        case "incomplete":
            return "their group was still incomplete at group_timeout or at the end of the stream"
        case "lacking_fields":
            needed = sorted({*settings["required_fields"]}.union(*settings["wait_for"].values()))
            return f"they, or members of their group, lack {' or '.join(map(repr, needed)) or 'a field'}"
        case "discarded":
            return "they are newer than the max_version of a rewind"
    return "release 0.1.0 kept no reason"


def reasons_of(records: Records, rows: np.ndarray) -> np.ndarray:
    """The reason of each of some rows that are set aside."""
    return np.array(ASIDE_REASONS, object)[records.aside_reason[rows]]  # type: ignore[no-any-return]


def counts_by_reason(records: Records) -> dict[AsideReason, int]:
    counts = np.bincount(records.aside_reason[records.set_aside_rows()], minlength=len(ASIDE_REASONS))
    return dict(zip(ASIDE_REASONS, counts.tolist(), strict=True))


class FirstOfEachReason:
    """Warns one handle, once for each reason."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self._seen: set[AsideReason] = set()

    def __call__(self, reason: AsideReason, count: int, settings: Settings) -> None:
        if reason not in self._seen:
            self._seen.add(reason)
            meaning = meaning_of(reason, asdict(settings))
            self._warn(
                f"{self._name!r} set aside {count:,} records as {reason!r}: {meaning}. "
                "set_aside() lists them. This handle will not warn of that reason again."
            )
