"""Waits for room and holds it, through any engine."""

from rollstore._base.errors import ConfigError, EndedError, FullError, TooLargeError, WaitTimeoutError
from rollstore._base.waiting import Deadline, Steps
from rollstore._engine.interface import Command, Engine, Found
from rollstore._engine.local import LocalEngine
from rollstore._engine.stats import why_no_room
from rollstore._format import entries_2
from rollstore._format.rules import reservations, room
from rollstore._format.state.state import Refusal
from rollstore._records.column_set import no_records

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Reserve(Command[Found | str]):
    """Gives the reservation as a lease of no records, or else says what is in the way."""

    count: int
    explains: bool = False  # which costs too much for every try

    def run(self, engine: LocalEngine) -> Found | str:
        session = engine.session
        session.catch_up()
        if engine.settings.bounded and not engine.settings.capacity:
            raise ConfigError(f"reserve counts records, so {session.name!r} needs the setting capacity")
        outcome: object = reservations.refusal(engine.replica.state, self.count)
        if outcome is None:
            sequence, outcome = session.commit(entries_2.Reserve(self.count))
            if outcome == 0:
                session.leases.add(sequence)
                session.keep_alive()
                return Found(sequence, no_records())
        state, name = engine.replica.state, session.name
        if outcome == Refusal.ENDED:
            raise EndedError(f"the stream of {name!r} has ended; acquire() starts it again")
        bound = f"capacity={state.settings.capacity}"
        if outcome == Refusal.TOO_LARGE:
            raise TooLargeError(f"{self.count:,} records can never fit in {name!r}, which has {bound}")
        why = (
            f"{name!r} has no room to reserve for {self.count:,} more: of {bound}, {state.records.count:,} "
            f"are stored and {state.reserved:,} reserved, and {len(state.parked)} writes wait."
        )
        if self.explains or state.settings.on_full == "error":
            # While room is held, its holder may be about to complete them.
            if not state.reserved and room.jammed_by_groups(state, room.Usage(self.count, 0, 0)):
                why += (
                    f" {len(state.records.groups.open)} incomplete groups take up the room, and a new "
                    "attempt frees it only when it writes: raise the capacity or set group_timeout."
                )
            why += why_no_room(session)
        if state.settings.on_full == "error":
            raise FullError(why)
        return why

    def for_shards(self, shards: int) -> dict[int, Command[Found | str]]:
        raise ConfigError(
            "a buffer with shards cannot reserve room, since each shard has a capacity of its own and a "
            "record's shard is known only when it is written: use shards=1"
        )


def reserve(engine: Engine, count: int, timeout: float) -> Steps[int]:
    """Returns the reservation's name. It asks again and again, so a dead client leaves no turn behind."""
    deadline, pause = Deadline(timeout), _FIRST_PAUSE
    while not isinstance(found := engine.execute(Reserve(count, last_try := not deadline.left)), Found):
        if last_try:
            raise WaitTimeoutError(f"after {timeout:g} s, {found}")
        yield deadline.sleep(pause, lambda _, why=found: why)  # type: ignore[misc]
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return int(found.lease)
