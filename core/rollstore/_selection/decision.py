"""Says why a read cannot be served."""

from rollstore._base.errors import ConfigError, EndOfStream, RollstoreError, WriterLostError
from rollstore._engine.interface import Read
from rollstore._format.state.records import DELAYED, LEASED
from rollstore._format.state.state import State
from rollstore._selection.own_strategy import OwnStrategy


def end_of_stream(state: State, name: str) -> RollstoreError:
    if state.stream.status == "lost":
        return WriterLostError(
            f"{name!r} has nothing more to give, and its last writer died without releasing it"
        )
    return EndOfStream(f"{name!r} has nothing more to give, and its stream has ended")


def refuse_hopeless(state: State, name: str, read: Read, leasing: bool) -> None:
    settings = state.settings
    most = min(settings.capacity or read.n, (read.unit._noun == "groups" and settings.max_groups) or read.n)
    draws_repeats = not leasing and (read.strategy._random or isinstance(read.strategy, OwnStrategy))
    if read.n > most and not read.partial and not draws_repeats:
        raise ConfigError(
            f"{name!r} holds at most {most} {read.unit._noun}, so it can never give {read.n} at once"
        )


def describe_shortfall(state: State, name: str, read: Read, count: int, waited: float, leasing: bool) -> str:
    records, settings, noun = state.records, state.settings, read.unit._noun
    if not leasing and records.count < (settings.min_size or 0):
        return f"{name!r} had {records.count} of min_size={settings.min_size} records after {waited:g} s."
    if not leasing and not state.ratio_allows_sample():
        return (
            f"{name!r} gave no sample for {waited:g} s: readers are {-state.samples_owed():,.0f} samples "
            f"ahead of samples_per_insert={settings.samples_per_insert:g}."
        )
    notes = []
    if noun == "groups" and records.groups.open:
        notes.append(f"{len(records.groups.open)} more are incomplete")
    if noun not in ("records", "groups") and records.count and records.episodes.number.values is None:
        notes.append("no record was written with episode=")
    elif noun == "episodes" and records.count:
        notes.append("an episode counts only if it has ended and lost no step")
    if leasing and (subscription := records.subscriptions.get(read.subscription)):
        counts = {"leased": subscription.counts[LEASED], "delayed": subscription.counts[DELAYED]}
        notes += [f"{number} records are {what}" for what, number in counts.items() if number]
    if read.min_version is not None:
        notes.append(f"counting from version {read.min_version}")
    if state.parked:
        notes.append(f"{len(state.parked)} writes wait for room")
    detail = f" ({'; '.join(notes)})" if notes else ""
    return f"{name!r} had {count} of {read.n} {noun} after {waited:g} s{detail}."
