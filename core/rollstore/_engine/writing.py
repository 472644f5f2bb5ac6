"""Writes for one handle: building the entry, waiting for room, and explaining a refusal."""

from typing import Any

import numpy as np

from rollstore._engine.interface import Steps
from rollstore._engine.session import Session
from rollstore._engine.stage import Stage
from rollstore._engine.waiting import Patience, logger
from rollstore._errors import EndedError, FullError, RecordError, RollstoreError, WaitTimeoutError
from rollstore._records import intake
from rollstore._records.batch import Batch
from rollstore._records.fields import cast_fields
from rollstore._records.values import Limits
from rollstore._settings import Settings
from rollstore._state import entries, room, writes
from rollstore._state.state import Outcome, Refusal

_STAGED_RECORDS = 256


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
        session, patience = self._session, None
        entry = write_entry(batch, sizes, self._replica.state.settings, key, timeout > 0)
        while True:
            with session:
                session.run_timers()
                session.regain_places()
                number, outcome = session.commit(entry, batch)
                if outcome == Refusal.PARKED:
                    session.parked.add(number)
                    session.keep_alive()
            if outcome == Refusal.PARKED:
                patience = patience or Patience(timeout)
                outcome = yield from self._wait_for_room(number, entry, patience)
                if outcome == Refusal.WITHDRAWN and patience.left:
                    continue  # by an expiry, while this process was paused
            if isinstance(outcome, tuple):
                return np.arange(outcome[0], outcome[0] + outcome[1])
            with session:
                raise self._error(outcome, entry, timeout)

    def _wait_for_room(self, number: int, entry: entries.Write, patience: Patience) -> Steps[Outcome]:
        session, jammed_since = self._session, None
        try:
            while True:
                with session:
                    session.catch_up()
                    if not self._jammed(entry):
                        jammed_since = None
                    elif jammed_since is None and number not in session.on_record.parked_outcomes:
                        jammed_since = patience.waited
                        logger.warning("%s", self._describe(entry, round(jammed_since)))
                    # A reader of single records may yet turn up, so a jam is an error only once it lasts.
                    grace = self._replica.state.settings.lease_seconds
                    hopeless = jammed_since is not None and patience.waited - jammed_since >= grace
                    if number not in session.on_record.parked_outcomes and (hopeless or not patience.left):
                        session.commit(entries.Withdraw(number))
                    outcome = session.on_record.parked_outcomes.get(number)
                    if outcome is not None:
                        session.parked.discard(number)
                        if hopeless and outcome == Refusal.WITHDRAWN:
                            raise FullError(
                                f"{self._describe(entry, round(patience.waited))} Nothing was written."
                            )
                        return outcome
                    pause = session.pause(patience, lambda waited: self._describe(entry, waited))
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
            text += f"which holds {self._bounds()}."
        elif state.settings.on_full == "error" and state.ratio_allows_write():
            text = f"{name!r} has no room for {entry.count:,} more: it holds {self._bounds()}."
        else:
            kind, text = WaitTimeoutError, self._describe(entry, timeout)
        return kind(f"{text} Nothing was written.")


class QuickWriting:
    """Single records for a private buffer. Their ids are certain, so they can be stored at the next call."""

    def __init__(self, session: Session, limits: Limits) -> None:
        self._session, self._replica, self._limits = session, session.replica, limits
        self._stage: Stage | None = None
        self._sizes = np.zeros(1, np.int64)
        self._revision = 0
        self._ids = np.empty((0, 1), np.int64)
        self._count = 0
        self._misses = 0

    def write(self, record: dict[str, Any], version: Any, episode: Any) -> np.ndarray | None:
        if version is None:
            version = -1
        elif type(version) is not int or not 0 <= version < 2**53:
            return None
        if episode is not None and (type(episode) is not int or not 0 <= episode < 2**63):
            return None
        replica = self._replica
        with replica.lock:
            if (not self._count or self._count == len(self._ids)) and not self._begin(record):
                return None
            if not self._stage.add(record, version, episode):  # type: ignore[union-attr]
                self._stage_failed()
                return None
            replica.flush_stage = self._flush
            self._count += 1
            replica.changes.notify()
            return self._ids[self._count - 1]  # type: ignore[no-any-return]

    def _stage_failed(self) -> None:
        if self._count:
            self._flush()
        self._stage = None

    def _begin(self, record: dict[str, Any]) -> bool:
        with self._session:
            state = self._replica.state
            count = min(room.sure_room(state), _STAGED_RECORDS)
            if count > 0 and (self._stage is None or self._revision != state.revision):
                self._stage, self._revision = self._learn(record), state.revision
            if count <= 0 or self._stage is None:
                return False
            self._ids = np.arange(state.next_id, state.next_id + count).reshape(-1, 1)
            return True

    def _learn(self, record: dict[str, Any]) -> Stage | None:
        """Check one record in full. All with the same layout then pass too."""
        self._misses += 1
        stage = Stage.like(record) if self._misses < 8 or not self._misses % 64 else None
        if stage is None:
            return None
        batch = intake.to_batch(record, self._limits)
        self._sizes = intake.measure(batch, self._limits)
        cast = cast_fields(batch, self._replica.state.settings.fields)._columns
        flags = (record.get(name, False) for name in intake.END_FLAGS)
        unchanged = all(cast[path].layout() == column.layout() for path, column in batch._columns.items())
        return stage if unchanged and all(np.size(f) == 1 and not np.iscomplexobj(f) for f in flags) else None

    def _flush(self) -> None:
        assert self._stage is not None
        if self._count > 1:
            self._misses = 0
        self._replica.flush_stage, self._count = None, 0
        batch = self._stage.drain()
        self._session.commit(
            write_entry(batch, self._sizes, self._replica.state.settings, None, False), batch
        )
