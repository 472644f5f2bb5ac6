"""`rollstore stats` and `rollstore head`. They never create or change a buffer."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollstore._api.buffer import Buffer
from rollstore._base.errors import ConfigError, RecordError
from rollstore._cli.output import AsJson, console, print_json, show, table
from rollstore._cli.records import entries_of, print_entries
from rollstore._extensions.registry import installed_plugins
from rollstore.plugins import open_argument

if TYPE_CHECKING:
    from rich.console import RenderableType

BufferArgument = Annotated[str, typer.Argument(metavar="BUFFER", help="A URL, a path or a config file.")]
NameOption = Annotated[str | None, typer.Option(help="The buffer's name in that storage.")]


def stats(
    buffer: BufferArgument,
    name: NameOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep looking, with rates, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds between looks.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show a buffer's depth, staleness and totals, its clients, and why they may be waiting."""
    with open_argument(buffer, name, create=False) as opened, contextlib.suppress(KeyboardInterrupt):
        looks = _with_rates(opened, interval) if watch else iter([opened.stats()])
        if watch and not as_json and (terminal := console()).is_interactive:
            from rich.live import Live

            with Live(console=terminal, auto_refresh=False) as live:
                for figures in looks:
                    live.update(_overview(figures), refresh=True)
        for figures in looks:
            if as_json:
                print_json(figures)
            else:
                show(_overview(figures))
                if watch:
                    print()


def _with_rates(buffer: Buffer, interval: float) -> Iterator[dict[str, Any]]:
    figures, now = buffer.stats(), time.monotonic()
    yield figures | {"rates": None}
    while True:
        before, then = figures["totals"], now
        time.sleep(interval)
        figures, now = buffer.stats(), time.monotonic()
        rates = {name: (total - before[name]) / (now - then) for name, total in figures["totals"].items()}
        yield figures | {"rates": rates}


def _overview(figures: dict[str, Any]) -> "RenderableType":
    from rich.console import Group

    statuses = list(max(figures["subscriptions"].values(), key=len, default=()))
    subscriptions = [
        (name, *(counts.get(s, 0) for s in statuses)) for name, counts in figures["subscriptions"].items()
    ]
    totals = [("total", *figures["totals"].values())]
    if rates := figures.get("rates"):
        totals.append(("per second", *(f"{rate:,.{0 if rate >= 10 else 1}f}" for rate in rates.values())))
    return Group(
        table(_facts(figures)),
        "",
        table(subscriptions, ["subscription", *(status.replace("_", " ") for status in statuses)]),
        "",
        table(totals, ["", *figures["totals"]]),
        *_titled(list(map(_client_row, figures["clients"])), ["client", "holds"]),
        *_titled([(each["affects"], each["message"]) for each in figures["stalls"]], ["may wait", "because"]),
    )


def _titled(rows: list[tuple[str, str]], headers: list[str]) -> list["RenderableType"]:
    return ["", table(rows, headers)] if rows else []


def _client_row(client: dict[str, Any]) -> tuple[str, str]:
    def lasting(what: str, seconds: float | None) -> str:
        return what if seconds is None else f"{what} for {seconds:,.0f} s"

    def summed(what: str, held: list[dict[str, Any]]) -> list[str]:
        seconds = max((each["seconds"] for each in held if each["seconds"] is not None), default=None)
        return [lasting(what.format(sum(each["records"] for each in held)), seconds)] if held else []

    holds = [
        *summed("{:,} leased records", client["leases"]),
        *summed("room for {:,} records", client["reservations"]),
        *summed("{:,} records that wait for room", client["waiting_writes"]),
    ]
    if client["writers"]:
        holds.append(lasting("the stream", client["writer_seconds"]))
    if client["open_episodes"]:
        holds.append(f"{client['open_episodes']:,} open episodes")
    if client["silent_seconds"] is not None:
        holds.append(f"last heard {client['silent_seconds']:,.0f} s ago")
    return client["label"], "; ".join(holds) or "nothing"


def _facts(figures: dict[str, Any]) -> Iterator[tuple[str, object]]:
    from rich.filesize import decimal

    settings = figures["settings"]
    yield "buffer", figures["name"]
    yield "records", _out_of(figures["size"], settings["capacity"], "{:,}".format)
    yield "payload", _out_of(figures["bytes"], settings["max_bytes"], decimal)
    if figures["groups"] != figures["size"] or figures["incomplete_groups"] or settings["max_groups"]:
        groups = _out_of(figures["groups"], settings["max_groups"], "{:,}".format)
        yield "groups", f"{groups}, {figures['incomplete_groups']:,} incomplete"
    if (newest := figures["max_version"]) is not None:
        oldest = figures["min_version"]
        yield "versions", f"{oldest} to {newest}, staleness {newest - oldest}"
    yield "stream", f"{figures['stream']}, writers: {figures['writers']}"
    if figures["waiting_writes"]:
        yield "waiting writes", figures["waiting_writes"]
    for name, kept in figures["marks"].items():
        yield f"mark {name}", f"keeps {kept['records']:,} records, {decimal(kept['bytes'])}"
    if figures["reserved"]:
        yield "reserved", f"room for {figures['reserved']:,} records"
    for name, reasons in figures["dropped"].items():
        if counts := [f"{count:,} {reason.replace('_', ' ')}" for reason, count in reasons.items() if count]:
            yield "dropped", f"for {name}: {', '.join(counts)}"


def _out_of(used: int, bound: int | None, shown: Any) -> str:
    return f"{shown(used)} of {shown(bound)} ({used / bound:.0%})" if bound else str(shown(used))


def head(
    buffer: Annotated[
        str, typer.Argument(metavar="BUFFER", help="A URL, a path, a config file, or data to import.")
    ],
    name: NameOption = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many records.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Show the oldest records, and leave them in place."""
    try:
        with open_argument(buffer, name, create=False) as opened:
            batches = opened.scan(min(count, 256))
            entries = list(itertools.islice(itertools.chain.from_iterable(map(entries_of, batches)), count))
    except (ConfigError, RecordError):
        if not buffer:  # a Ray buffer that is only named
            raise
        previews = installed_plugins()[0].hook.rollstore_preview(source=buffer, name=name, count=count)
        if not previews:
            raise
        entries = previews[0]
    if not entries and not as_json:
        print("The buffer holds no records.", file=sys.stderr)
    print_entries(entries, as_json)
