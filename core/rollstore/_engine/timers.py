"""Turns the passing of time on this machine into entries. Clocks are never compared between machines."""

import math
from collections.abc import Callable

from rollstore._format import entries
from rollstore._format.rules.handles import holds_something
from rollstore._format.state.state import State


class Timers:
    """Each timer starts when this process first sees its cause, so it can run late but never early."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.heard: dict[int, float] = {}
        self._started: dict[tuple[str, int], float] = {}
        self.next_check = -math.inf

    def start(self, state: State, kind: str, number: int) -> None:
        seconds = self._seconds(state, kind, number)
        if seconds is not None:
            started = self._started.setdefault((kind, number), self.clock())
            self.next_check = min(self.next_check, started + seconds)

    def start_all(self, state: State) -> None:
        """For a state that was loaded or reconfigured."""
        self.next_check = -math.inf
        for handle in state.handles:
            self.heard.setdefault(handle, self.clock())
        for number in state.delays:
            self.start(state, "delay", number)
        for number in state.records.groups.open.values():
            self.start(state, "group", number)

    @staticmethod
    def _seconds(state: State, kind: str, number: int) -> float | None:
        if kind == "delay":
            return state.delays[number].delay if number in state.delays else None
        return state.settings.group_timeout if state.records.groups.is_open(number) else None

    def due(self, state: State, own_handle: int) -> list[entries.Entry]:
        now, silence = self.clock(), state.settings.lease_seconds
        due: list[entries.Entry] = []
        deadlines = [now + silence]
        self.heard = {number: self.heard.get(number, now) for number in state.handles}
        for number, handle in state.handles.items():
            if holds_something(state, number):
                deadline = self.heard[number] + silence
                if deadline <= now and number != own_handle:
                    due.append(entries.Expire(number, handle.number))
                deadlines.append(deadline if deadline > now else now + silence / 10)
        groups = []
        for (kind, number), started in list(self._started.items()):
            seconds = self._seconds(state, kind, number)
            if seconds is None:
                del self._started[kind, number]
            elif started + seconds > now:
                deadlines.append(started + seconds)
            elif kind == "delay":
                due.append(entries.EndDelay(number))
            else:
                groups.append(number)
        if groups:
            due.append(entries.TimeOutGroups(groups))
        self.next_check = now if due else min(deadlines)  # look again until the entries have landed
        return due
