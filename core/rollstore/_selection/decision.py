"""Whether a read can be served, must wait or has ended, and why. Local, served and sharded reads all ask
here.
"""

from collections.abc import Callable

import msgspec

from rollstore._base.errors import ConfigError, EndOfStream, WaitTimeoutError, WriterLostError
from rollstore._format.state.state import State
from rollstore._format.state.subscriptions import DELAYED, LEASED, WAITING
from rollstore._selection.read import Read


class Status(msgspec.Struct, gc=False):
    """What a read finds. Each number is a count, so that the statuses of shards add up."""

    stream: str
    available: int  # units
    size: int
    min_size: int
    capacity: int  # 0 without a bound
    max_groups: int
    incomplete_groups: int
    waiting_writes: int
    has_episodes: int
    samples_ahead: float = 0  # of `samples_per_insert`, if that holds samples back
    samples_per_insert: float = 0
    delayed: int = 0
    leased: int = 0
    waiting: int = 0  # for fields
    own_leases: int = 0
    fills_budget: int = 0  # whether the available units use up the read's budget
    shards: int = 1


def status_of(state: State, handle: int, read: Read, available: int) -> Status:
    records, settings = state.records, state.settings
    status = Status(
        state.stream.status,
        available,
        records.count,
        settings.min_size or 0,
        settings.capacity or 0,
        settings.max_groups or 0,
        len(records.groups.open),
        len(state.parked),
        records.episodes.id_of.values is not None,
    )
    if read.subscription is not None:
        counts = records.subscriptions[read.subscription].counts
        status.delayed, status.leased, status.waiting = counts[DELAYED], counts[LEASED], counts[WAITING]
        if status.waiting:  # more will come
            status.stream = "open"
        if status.leased and (own := state.handles.get(handle)):
            status.own_leases = sum(held.subscription == read.subscription for held in own.leases.values())
    elif not state.ratio_allows_sample():
        status.samples_ahead, status.samples_per_insert = (
            -state.samples_owed(),
            settings.samples_per_insert or 0,
        )
    return status


def whole_stream(streams: list[str]) -> str:
    """Of several shards: open while any is."""
    return next(status for status in ("open", "lost", "ended") if status in streams)


def combined(statuses: list[Status]) -> Status:
    streams, *counts = zip(*map(msgspec.structs.astuple, statuses), strict=True)
    return Status(whole_stream(list(streams)), *map(sum, counts))


def least_units(read: Read, status: Status, last_try: bool) -> int:
    """The fewest units that the read accepts now, or 0 if it cannot be served now."""
    if read.leasing:
        least = 1 if status.stream != "open" or (read.partial and last_try) else read.n
        least = min(least, _most_at_once(read, status)) if read.budget else least
        return least if status.available >= least or status.fills_budget else 0
    allowed = status.size >= status.min_size and not status.samples_ahead
    return read.n if allowed and status.available >= (1 if read.may_repeat else read.n) else 0


def _most_at_once(read: Read, status: Status) -> int:
    return min(status.capacity or read.n, (read.unit.noun == "groups" and status.max_groups) or read.n)


def has_ended(status: Status) -> bool:
    """For a read that cannot be served: whether nothing more can come.

    Records that others have leased may come back. A reader with a lease of its own is told the end all
    the same, or two readers that each hold one would wait for each other.
    """
    return status.stream != "open" and not status.delayed and bool(status.own_leases or not status.leased)


def gives_up(
    read: Read, status: Status, name: str, timed_out_after: float | None, describe: Callable[[float], str]
) -> bool:
    """For a read that cannot be served: False to wait, True to return no records. Raises if it fails.

    `describe` gives the message of a timeout, from the seconds waited.
    """
    if has_ended(status):
        if status.stream == "lost":
            raise WriterLostError(
                f"{name!r} has nothing more to give, and its last writer died without releasing it"
            )
        raise EndOfStream(f"{name!r} has nothing more to give, and its stream has ended")
    if read.partial:
        return timed_out_after is not None
    if read.n > (most := _most_at_once(read, status)) and not read.may_repeat and not read.budget:
        raise ConfigError(
            f"{name!r} holds at most {most} {read.unit.noun}, so it can never give {read.n} at once"
        )
    if timed_out_after is not None:
        raise WaitTimeoutError(describe(timed_out_after))
    return False


def needs_episodes(read: Read) -> bool:
    return read.unit.noun not in ("records", "groups")


def explain(read: Read, status: Status, name: str, waited: float) -> str:
    """What the read has found while it waited. `_engine/stalls.py` adds why there is not more."""
    noun, when = read.unit.noun, f"after {waited:g} s" + f", in {status.shards} shards" * (status.shards > 1)
    if not read.leasing and status.size < status.min_size:
        return f"{name!r} had {status.size} of min_size={status.min_size} records {when}."
    if status.samples_ahead:
        return (
            f"{name!r} gave no sample for {waited:g} s: readers are {status.samples_ahead:,.0f} samples "
            f"ahead of samples_per_insert={status.samples_per_insert:g}."
        )
    notes = {
        f"{status.incomplete_groups} more are incomplete": noun == "groups" and status.incomplete_groups,
        "no record was written with episode=": needs_episodes(read)
        and status.size
        and not status.has_episodes,
        "an episode counts only if it has lost no step, and has ended at 'terminated' or 'truncated'": (
            noun == "episodes" and status.size and status.has_episodes
        ),
        read.unit.condition(): status.size and status.has_episodes,
        "counting those that match where=": read.where,
        f"counting those that differ in {read.varied!r}": read.varied is not None,
        "they do not use up the budget": read.budget and status.available,
        f"the buffer is at capacity={status.capacity}": read.budget and 0 < status.capacity <= status.size,
        f"counting from version {read.min_version}": read.min_version is not None,
        f"{status.waiting_writes} writes wait for room": status.waiting_writes,
    }
    detail = "; ".join(note for note, holds in notes.items() if note and holds)
    return f"{name!r} had {status.available} of {read.n} {noun} {when}{f' ({detail})' if detail else ''}."
