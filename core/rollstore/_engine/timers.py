"""Turns the passing of time on this machine into entries. Clocks are never compared between machines."""

import math
from collections.abc import Callable

from rollstore._format import entries
from rollstore._format.entries_2 import GiveUpWaiting, Revoke
from rollstore._format.rules.handles import holds_something
from rollstore._format.state.state import EntryId, State


def _waits_after_the_end(state: State) -> bool:
    return state.stream.status != "open" and any(state.records.waiting_subscriptions())


class Timers:
    """Each timer starts when this process first sees its cause, so it can run late but never early.

    A handle's silence, a lease's age and a group's timeout count only watched time: time in which this
    process could read the log. While it could not, the others may have been unable to append.
    """

    def __init__(self, clock: Callable[[], float], always_watching: bool) -> None:
        self.clock, self._always_watching = clock, always_watching
        self.next_check = -math.inf  # on the clock
        self.own_handle: int | None = None  # if just one uses this replica; nobody here watches that one
        self._watched, self._last_look = 0.0, clock()
        self._heard: dict[int, float] = {}
        self._started: dict[tuple[str, int], float] = {}
        self._leased: dict[EntryId, float] = {}  # only with `max_lease_seconds`

    def _now(self, kind: str = "silence") -> float:
        return self.clock() if self._always_watching or kind == "delay" else self._watched

    def count_look(self, state: State) -> None:
        """Count the time since the last look at the log, but only a little of a long gap."""
        now = self.clock()
        self._watched += min(now - self._last_look, state.settings.lease_seconds / 4)
        self._last_look = now

    def need_watching(self, state: State) -> bool:
        if self._always_watching:
            return False
        for handle, known in state.handles.items():
            if (known.writers or known.leases) and handle != self.own_handle:
                return True
        return bool(
            state.parked
            or any(held.handle != self.own_handle for held in state.reservations)
            or (state.records.groups.open and state.settings.group_timeout)
            or _waits_after_the_end(state)
        )

    @staticmethod
    def look_interval(state: State) -> float:
        return min(state.settings.lease_seconds / 8, 1.0)  # another handle may shorten lease_seconds

    def hear(self, handle: int) -> None:
        self._heard[handle] = self._now()

    def start(self, state: State, kind: str, subject: int) -> None:
        seconds = self._seconds(state, kind, subject)
        if seconds is None:
            self._started.pop((kind, subject), None)  # should its cause return, it starts afresh
        else:
            started = self._started.setdefault((kind, subject), self._now(kind))
            self.next_check = min(self.next_check, self.clock() + started + seconds - self._now(kind))

    def start_lease(self, state: State, lease: EntryId) -> None:
        if seconds := state.settings.max_lease_seconds:
            left = self._leased.setdefault(lease, self._now()) + seconds - self._now()
            self.next_check = min(self.next_check, self.clock() + left)

    def start_all(self, state: State) -> None:
        """For a state that was loaded or reconfigured."""
        self.next_check = -math.inf
        for handle, known in state.handles.items():
            self._heard.setdefault(handle, self._now())
            for lease in known.leases:
                self.start_lease(state, EntryId(handle, lease))
        for position in state.delays:
            self.start(state, "delay", position)
        for group_id in state.records.groups.open.values():
            self.start(state, "group", group_id)
        self.start(state, "waiting", state.progress)

    @staticmethod
    def _seconds(state: State, kind: str, subject: int) -> float | None:
        if kind == "delay":
            return state.delays[subject].delay if subject in state.delays else None
        if kind == "waiting":
            return (
                state.settings.lease_seconds
                if subject == state.progress and _waits_after_the_end(state)
                else None
            )
        return state.settings.group_timeout if state.records.groups.is_open(subject) else None

    def _time_left_of_leases(self, state: State) -> list[tuple[EntryId, float]]:
        seconds, handles = state.settings.max_lease_seconds or 0, state.handles
        self._leased = {
            lease: since
            for lease, since in self._leased.items()
            if seconds and lease.handle in handles and lease.sequence in handles[lease.handle].leases
        }
        return [(lease, since + seconds - self._now()) for lease, since in self._leased.items()]

    def due(self, state: State, own_handle: int) -> list[entries.Entry]:
        """The entries to append now. It also sets `next_check`."""
        now, silence = self._now(), state.settings.lease_seconds
        due: list[entries.Entry] = []
        waits = [silence]
        self._heard = {handle: self._heard.get(handle, now) for handle in state.handles}
        for handle, known in state.handles.items():
            if holds_something(state, handle):
                left = self._heard[handle] + silence - now
                if left <= 0 and handle != own_handle:
                    due.append(entries.Expire(handle, known.sequence))
                waits.append(left if left > 0 else silence / 10)
        for lease, left in self._time_left_of_leases(state):
            if left > 0:
                waits.append(left)
            else:
                due.append(Revoke(*lease))
        groups = []
        for (kind, subject), started in list(self._started.items()):
            seconds = self._seconds(state, kind, subject)
            if seconds is None:
                del self._started[kind, subject]
            elif (left := started + seconds - self._now(kind)) > 0:
                waits.append(left)
            elif kind == "delay":
                due.append(entries.EndDelay(subject))
            elif kind == "group":
                groups.append(subject)
            elif not state.undescribed and len(state.records.stranded(state.records.table.living())):
                due.append(GiveUpWaiting(subject))
        if groups:
            due.append(entries.TimeOutGroups(groups))
        self.next_check = self.clock() + (
            0 if due else min(waits)
        )  # look again until the entries have landed
        return due
