"""Writes for one handle: building the entry, waiting for room, and explaining a refusal."""

from typing import Any

import numpy as np

from rollstore._base.errors import (
    EndedError,
    FullError,
    RecordError,
    RollstoreError,
    TooLargeError,
    WaitTimeoutError,
)
from rollstore._base.waiting import Deadline, logger
from rollstore._batches import intake
from rollstore._batches.batch import Batch
from rollstore._engine.interface import Steps
from rollstore._engine.session import Session
from rollstore._format import entries
from rollstore._format.rules import room, writes
from rollstore._format.settings import Settings
from rollstore._format.state.state import Outcome, Refusal


def write_entry(
    batch: Batch, sizes: np.ndarray, settings: Settings, key: Any, may_wait: bool
) -> entries.Write:
    entry, meta = entries.Write(batch._length, sizes, may_wait, key=key), batch._meta
    if meta:
        entry.priorities, entry.versions = meta.get("priorities"), meta.get("versions")
        if "groups" in meta:
            entry.groups = meta["groups"].tolist()
            entry.group_sizes = meta["group_sizes"].tolist() if "group_sizes" in meta else None
        if "episodes" in meta:
            entry.episodes = meta["episodes"].tolist()
            terminated, truncated = (intake.flag(batch, name) for name in intake.END_FLAGS)
            entry.episode_ends = (terminated | truncated).tolist()
    if settings.required_fields and (lacking := intake.lacking(batch, settings.required_fields)).any():
        entry.set_aside = lacking
    return entry


class Writing:
    def __init__(self, session: Session) -> None:
        self._session, self._replica = session, session.replica

    def write(self, batch: Batch, sizes: np.ndarray, key: Any, timeout: float) -> Steps[np.ndarray]:
        session, deadline = self._session, None
        entry = write_entry(batch, sizes, self._replica.state.settings, key, timeout > 0)
        while True:
            with session:
                session.run_timers()
                session.regain_places()
                number, outcome = session.commit(entry, batch)
            if outcome == Refusal.PARKED:
                deadline = deadline or Deadline(timeout)
                outcome = yield from self._wait_for_room(number, entry, deadline)
                if outcome == Refusal.WITHDRAWN and deadline.left:
                    continue  # by an expiry, while this process was paused
            if isinstance(outcome, tuple):
                return np.arange(outcome[0], outcome[0] + outcome[1])
            with session:
                raise self._error(outcome, entry, timeout)

    def _wait_for_room(self, number: int, entry: entries.Write, deadline: Deadline) -> Steps[Outcome]:
        session, jammed_since = self._session, None
        try:
            while True:
                with session:
                    session.catch_up()
                    if not self._jammed(entry):
                        jammed_since = None
                    elif jammed_since is None and number not in session.on_record.parked_outcomes:
                        jammed_since = deadline.waited
                        logger.warning("%s", self._describe(entry, round(jammed_since)))
                    # A reader of single records may yet turn up, so a jam is an error only once it lasts.
                    grace = self._replica.state.settings.lease_seconds
                    hopeless = jammed_since is not None and deadline.waited - jammed_since >= grace
                    if number not in session.on_record.parked_outcomes and (hopeless or not deadline.left):
                        session.commit(entries.Withdraw(number))
                    outcome = session.on_record.parked_outcomes.get(number)
                    if outcome is not None:
                        session.parked.discard(number)
                        if hopeless and outcome == Refusal.WITHDRAWN:
                            raise FullError(
                                f"{self._describe(entry, round(deadline.waited))} Nothing was written."
                            )
                        return outcome
                    pause = session.pause(deadline, lambda waited: self._describe(entry, waited))
                yield pause
        finally:
            with self._replica.lock:
                if number in session.parked:
                    session.parked.discard(number)
                    if not session.closed:
                        session.commit(entries.Withdraw(number))

    def _jammed(self, entry: entries.Write) -> bool:
        state = self._replica.state
        load = writes.load_of(state, entry) if state.records.groups.open else None
        return load is not None and room.jammed_by_groups(state, load)

    def _bounds(self) -> str:
        state = self._replica.state
        held = {"capacity": state.records.count, "max_bytes": state.records.bytes}
        held["max_groups"] = state.records.group_count
        bounds = ((name, getattr(state.settings, name)) for name in held)
        return ", ".join(f"{held[name]:,} of {name}={bound:,}" for name, bound in bounds if bound)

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
        return text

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
            size = int(np.broadcast_to(entry.sizes, entry.count).sum())
            group = f", for a group of {max(entry.group_sizes)}" if entry.group_sizes else ""
            text = f"{entry.count:,} records of {size:,} bytes{group} can never fit in {name!r}, "
            kind, text = TooLargeError, f"{text}which holds {self._bounds()}."
        elif state.settings.on_full == "error" and state.ratio_allows_write():
            text = f"{name!r} has no room for {entry.count:,} more: it holds {self._bounds()}."
        else:
            kind, text = WaitTimeoutError, self._describe(entry, timeout)
        return kind(f"{text} Nothing was written.")
