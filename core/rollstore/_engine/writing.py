"""Writes for one handle: building the entry, waiting for room, and explaining a refusal."""

from typing import Any

import numpy as np

from rollstore._base import signals
from rollstore._base.errors import (
    EndedError,
    FullError,
    RecordError,
    RollstoreError,
    TooLargeError,
    WaitTimeoutError,
)
from rollstore._base.logs import logger
from rollstore._base.waiting import Deadline, Steps
from rollstore._engine.session import Session
from rollstore._engine.stats import why_no_room
from rollstore._format import entries
from rollstore._format.entries_2 import extended
from rollstore._format.notes import notes_on
from rollstore._format.rules import room, writes
from rollstore._format.settings import Settings
from rollstore._format.state.state import Outcome, Refusal, State
from rollstore._records.column_set import ColumnSet
from rollstore._records.flags import episode_ends
from rollstore._records.sizes import total_bytes


def write_entry(
    batch: ColumnSet, sizes: np.ndarray, settings: Settings, key: Any, may_wait: bool, encoded: bool = True
) -> entries.Write:
    entry, meta = entries.Write(batch.length, sizes, may_wait, key=key), batch.meta
    broken = meta.episode_breaks is not None and meta.episode_breaks.any()
    attempts = meta.attempts.tolist() if meta.attempts is not None and meta.attempts.any() else None
    if (noted := settings.noted_fields) or attempts or meta.reservation is not None or broken:
        entry = extended(entry)
        entry.attempts, entry.reservation = attempts, meta.reservation
        entry.notes = {name: notes_on(batch, name) for name in noted}
        entry.episode_breaks = batch.metadata("episode_breaks").tolist() if broken else None
    entry.priorities, entry.versions = (
        None if meta.priorities is None else batch.metadata("priorities"),
        meta.versions,
    )
    if meta.groups is not None:
        entry.groups = meta.groups.tolist()
        entry.group_sizes = None if meta.group_sizes is None else meta.group_sizes.tolist()
    if meta.episode_keys is not None:
        entry.set_episodes(meta.episode_keys, episode_ends(batch), encoded)
    if settings.required_fields:
        lacking = np.any([batch.lacking(name) for name in settings.required_fields], axis=0)
        entry.set_aside = lacking if lacking.any() else None
    return entry


def sparing_users_keys(entry: entries.Write, state: State) -> entries.Write:
    """The entry upgrades the buffer if format 1 would soon forget a user's key in favour of an own one."""
    if entry.key is None or max(state.format, entry.needs_format()) > 1:
        return entry
    return extended(entry) if state.recent_keys.needs_two_windows(entry.key) else entry


class Writing:
    def __init__(self, session: Session) -> None:
        self._session, self._replica = session, session.replica

    def write(self, batch: ColumnSet, sizes: np.ndarray, key: Any, timeout: float) -> Steps[np.ndarray]:
        session, deadline = self._session, None
        encoded = self._replica.encodes_entries
        entry = write_entry(batch, sizes, self._replica.state.settings, key, timeout > 0, encoded)
        while True:
            with session:
                session.run_timers()
                session.register_again()
                entry = sparing_users_keys(entry, self._replica.state)
                sequence, outcome = session.commit(entry, batch)
            if outcome == Refusal.PARKED:
                deadline = deadline or Deadline(timeout)
                outcome = yield from self._wait_for_room(sequence, entry, deadline)
                if outcome == Refusal.WITHDRAWN and deadline.left:
                    continue  # by an expiry, while this process was paused
            if outcome == Refusal.LACKS_NOTES:
                entry = write_entry(batch, sizes, self._replica.state.settings, key, timeout > 0, encoded)
                continue
            if isinstance(outcome, tuple):
                return np.arange(outcome[0], outcome[0] + outcome[1])
            with session:
                raise self._error(outcome, entry, timeout)

    def _wait_for_room(self, sequence: int, entry: entries.Write, deadline: Deadline) -> Steps[Outcome]:
        session, jammed_since = self._session, None
        try:
            while True:
                with session:
                    session.catch_up()
                    if not self._jammed(entry):
                        jammed_since = None
                    elif jammed_since is None and sequence not in session.on_record.parked_outcomes:
                        jammed_since = deadline.waited
                        logger.warning("%s", self._describe(entry, round(jammed_since)))
                    # A reader of single records may yet turn up, so a jam is an error only once it lasts.
                    grace = self._replica.state.settings.lease_seconds
                    hopeless = jammed_since is not None and deadline.waited - jammed_since >= grace
                    if sequence not in session.on_record.parked_outcomes and (hopeless or not deadline.left):
                        session.commit(entries.Withdraw(sequence))
                    outcome = session.on_record.parked_outcomes.get(sequence)
                    if outcome is not None:
                        session.parked.discard(sequence)
                        if hopeless and outcome == Refusal.WITHDRAWN:
                            raise FullError(
                                f"{self._describe(entry, round(deadline.waited))} Nothing was written."
                            )
                        return outcome
                    pause = session.pause(deadline, lambda waited: self._describe(entry, waited))
                yield pause
        finally:
            with signals.deferred, self._replica.lock:
                if sequence in session.parked:
                    session.parked.discard(sequence)
                    if not session.closed:
                        session.commit(entries.Withdraw(sequence))

    def _jammed(self, entry: entries.Write) -> bool:
        state = self._replica.state
        usage = writes.usage_of(state, entry) if state.records.groups.open else None
        return usage is not None and room.jammed_by_groups(state, usage)

    def _bounds(self) -> str:
        state = self._replica.state
        held = {"capacity": state.records.count, "max_bytes": state.records.bytes}
        held["max_groups"] = state.records.group_count
        bounds = ((name, getattr(state.settings, name)) for name in held)
        text = ", ".join(f"{held[name]:,} of {name}={bound:,}" for name, bound in bounds if bound)
        return f"{text}, and {state.reserved:,} more are reserved" if state.reserved else text

    def _describe(self, entry: entries.Write, waited: float) -> str:
        state, name = self._replica.state, self._session.name
        if not state.ratio_allows_write():
            return (
                f"{name!r} took no write for {waited:g} s: readers are {state.samples_owed():,.0f} samples "
                f"behind samples_per_insert={state.settings.samples_per_insert:g}."
            )
        text = f"{name!r} had no room for {entry.count:,} more after {waited:g} s: it holds {self._bounds()}."
        if self._jammed(entry):
            text += (
                f" {len(state.records.groups.open)} incomplete groups take up the room, and no reader can "
                "take them: raise the capacity or set group_timeout."
            )
        return text + why_no_room(self._session)

    def _error(self, outcome: int, entry: entries.Write, timeout: float) -> RollstoreError:
        state, name = self._replica.state, self._session.name
        kind: type[RollstoreError] = FullError
        if outcome == Refusal.ENDED:
            kind, text = EndedError, f"the stream of {name!r} has ended; acquire() starts it again."
        elif outcome == Refusal.GROUP_SIZE:
            kind, text = (
                RecordError,
                "group_size differs from that of the incomplete group with the same key.",
            )
        elif outcome == Refusal.TOO_LARGE:
            size = total_bytes(entry.sizes, entry.count)
            group = f", for a group of {max(entry.group_sizes)}" if entry.group_sizes else ""
            text = f"{entry.count:,} records of {size:,} bytes{group} can never fit in {name!r}, "
            kind, text = TooLargeError, f"{text}which holds {self._bounds()}."
        elif state.settings.on_full == "error" and state.ratio_allows_write():
            text = f"{name!r} has no room for {entry.count:,} more: it holds {self._bounds()}."
            text += why_no_room(self._session)
        else:
            kind, text = WaitTimeoutError, self._describe(entry, timeout)
        return kind(f"{text} Nothing was written.")
