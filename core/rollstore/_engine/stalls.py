"""Says what makes readers and writers wait, for `stats` and for the errors of calls that time out.

It goes by the figures of `stats` alone, so it says the same of one buffer and of the sum of its shards.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, get_args

from rollstore._engine.set_aside import meaning_of
from rollstore._selection.decision import needs_episodes
from rollstore._selection.read import Read

Figures = dict[str, Any]
Cause = Literal[
    "set_aside", "min_size", "sample_ratio", "waiting_for_fields", "leased", "delayed", "incomplete_groups",
    "open_episodes", "empty", "full", "unread", "leases_fill_capacity", "mark", "reservations",
]  # fmt: skip
CAUSES: tuple[Cause, ...] = get_args(Cause)

_MOST_NAMED = 3
_TAKE_ROOM: set[Cause] = {
    "unread", "leases_fill_capacity", "mark", "reservations", "waiting_for_fields", "delayed",
    "open_episodes",
}  # fmt: skip


class Stall(NamedTuple):
    affects: Literal["readers", "writers"]
    cause: Cause
    message: str
    subscription: str | None = None


def stalls_in(figures: Figures) -> list[Stall]:
    """All that can hold a call up now. The log does not say who waits to read, or for how many records."""
    return [*_of_ratio(figures), *(_of_room(figures) if _is_full(figures) else ()), *_of_readers(figures)]


def why_read_waits(figures: Figures, read: Read) -> str:
    """Sentences to follow `decision.explain`, each after a space."""
    left_out: set[Cause] = {"min_size", "incomplete_groups"}  # `explain` has these
    if not needs_episodes(read):
        left_out.add("open_episodes")
    if read.leasing and not figures["subscriptions"].get(read.subscription, {}).get("set_aside"):
        left_out.add("set_aside")
    stalls = (each for each in _of_readers(figures) if each.subscription in (None, read.subscription))
    return _sentences(each for each in stalls if each.cause not in left_out)


def why_write_waits(figures: Figures) -> str:
    """Sentences that say what takes up the room, each after a space."""
    stalls = (*_of_room(figures), *_of_readers(figures))
    return _sentences(each for each in stalls if each.cause in _TAKE_ROOM)


def _sentences(stalls: Iterable[Stall]) -> str:
    return "".join(f" {each.message[0].upper()}{each.message[1:]}." for each in stalls)


def _of_ratio(figures: Figures) -> Iterator[Stall]:
    if (ratio := figures["ratio"]) is not None and ratio["holds_back"]:
        owed = ratio["samples_owed"]
        yield Stall(
            ratio["holds_back"],
            "sample_ratio",
            f"readers are {abs(owed):,.0f} samples {'behind' if owed > 0 else 'ahead of'} "
            f"samples_per_insert={figures['settings']['samples_per_insert']:g}",
        )


def _of_readers(figures: Figures) -> Iterator[Stall]:
    settings, size = figures["settings"], figures["size"]
    for reason, count in figures["set_aside"].items():
        if count:
            message = f"{count:,} records are set aside as {reason!r}: {meaning_of(reason, settings)}"
            yield Stall("readers", "set_aside", message)
    if size < (settings["min_size"] or 0):
        message = f"samples wait for min_size={settings['min_size']:,} records, and {size:,} are stored"
        yield Stall("readers", "min_size", message)
    for name in figures["subscriptions"]:
        yield from _of_subscription(figures, name)
    if count := figures["incomplete_groups"]:
        ending = "" if settings["group_timeout"] else ", and no group_timeout ends them"
        yield Stall("readers", "incomplete_groups", f"{count:,} groups are incomplete{ending}")
    if count := figures["open_episodes"]:
        writers = [client["label"] for client in figures["clients"] if client["open_episodes"]]
        by = f"written by {_some_of(list(map(repr, writers)))}" if writers else "and their writers are gone"
        message = f"{count:,} episodes are open, {by}: no step of them has 'terminated' or 'truncated' yet"
        yield Stall("readers", "open_episodes", message)
    if not size:
        yield Stall("readers", "empty", f"no records are there to read, and {_stream(figures)}")


def _of_subscription(figures: Figures, name: str) -> Iterator[Stall]:
    counts, settings, where = figures["subscriptions"][name], figures["settings"], _in(figures, name)
    if count := counts.get("waiting"):
        fields = ", ".join(map(repr, settings["wait_for"][name]))
        message = f"{count:,} records wait for fields{where}: {fields}"
        yield Stall("readers", "waiting_for_fields", message, name)
    if count := counts["leased"]:
        message = f"{count:,} records are leased{where}, by {_holders(figures, 'leases', name)}"
        yield Stall("readers", "leased", message, name)
    if count := counts["delayed"]:
        yield Stall("readers", "delayed", f"{count:,} records are delayed{where} after a requeue", name)
    if figures["size"] and not _unread(counts):
        yield Stall("readers", "empty", f"no records are left to lease{where}, and {_stream(figures)}", name)


def _stream(figures: Figures) -> str:
    if figures["stream"] != "open":
        return "the stream has ended" if figures["stream"] == "ended" else "the last writer died"
    writers = [(client, client["writer_seconds"]) for client in figures["clients"] if client["writers"]]
    if writers:
        return f"the stream is kept open by {_longest_first(figures, writers)}"
    least = figures["settings"]["min_writers"]
    return (
        "no writer has acquired the stream" if least == 1 else f"the stream needs min_writers={least} to end"
    )


def _is_full(figures: Figures) -> bool:
    """Whether a write waits for room, or one of a record would. Reserving also waits, but unseen."""
    settings, ratio = figures["settings"], figures["ratio"]
    if figures["waiting_writes"] and not (ratio and ratio["holds_back"] == "writers"):
        return True
    size = figures["size"]
    if settings["on_full"] == "evict":
        staying = max(counts["leased"] for counts in figures["subscriptions"].values()) + figures["rewound"]
    else:
        staying = size - figures["consumed"]
    share = staying / size if size else 0
    needed = {
        "capacity": staying + figures["reserved"] + max(_largest_reservation(figures), 1),
        "max_bytes": share * figures["bytes"] + figures["bytes"] / max(size, 1),
        "max_groups": share * figures["groups"] + 1,
    }
    return any(settings[bound] and amount > settings[bound] for bound, amount in needed.items())


def _largest_reservation(figures: Figures) -> int:
    return max(
        (each["records"] for client in figures["clients"] for each in client["reservations"]), default=0
    )


def _of_room(figures: Figures) -> Iterator[Stall]:
    settings = figures["settings"]
    held = {"capacity": figures["size"], "max_bytes": figures["bytes"], "max_groups": figures["groups"]}
    message = "the buffer holds " + ", ".join(
        f"{amount:,} of {bound}={settings[bound]:,}" for bound, amount in held.items() if settings[bound]
    )
    if count := figures["waiting_writes"]:
        message += f", and {count:,} writes wait for room, by {_holders(figures, 'waiting_writes')}"
    yield Stall("writers", "full", message)
    for name, counts in figures["subscriptions"].items():
        if counts["ready"] and settings["on_full"] != "evict":
            message = f"{counts['ready']:,} records take room until the subscription {name!r} has read them"
            yield Stall("writers", "unread", message, name)
        if counts["leased"]:
            message = (
                f"{counts['leased']:,} leased records take room{_in(figures, name)} until they are "
                f"acknowledged, by {_holders(figures, 'leases', name)}"
            )
            yield Stall("writers", "leases_fill_capacity", message, name)
    if count := figures["rewound"]:
        marks = f" ({_some_of(list(map(repr, figures['marks'])))})" if figures["marks"] else ""
        message = (
            f"{count:,} records came back in a rewind to a mark{marks}, and take room until they are read"
        )
        yield Stall("writers", "mark", message)
    if count := figures["reserved"]:
        message = f"room for {count:,} records is reserved, by {_holders(figures, 'reservations')}"
        yield Stall("writers", "reservations", message)


def _unread(counts: dict[str, int]) -> int:
    return sum(counts.values()) - counts["set_aside"]


def _in(figures: Figures, subscription: str) -> str:
    return f" in {subscription!r}" if len(figures["subscriptions"]) > 1 else ""


def _holders(figures: Figures, kind: str, subscription: str | None = None) -> str:
    holders = []
    for client in figures["clients"]:
        if held := [each for each in client[kind] if each.get("subscription") == subscription]:
            ages = [each["seconds"] for each in held if each["seconds"] is not None]
            holders.append((client, max(ages, default=None)))
    return _longest_first(figures, holders)


def _longest_first(figures: Figures, holders: list[tuple[Figures, float | None]]) -> str:
    names = []
    for client, seconds in sorted(holders, key=lambda holder: -(holder[1] or 0)):
        name = repr(client["label"]) + ("" if seconds is None else f" for {seconds:,.0f} s")
        if (silent := client["silent_seconds"] or 0) > figures["settings"]["lease_seconds"]:
            name += f" (silent for {silent:,.0f} s, so perhaps dead)"
        names.append(name)
    return _some_of(names)


def _some_of(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
