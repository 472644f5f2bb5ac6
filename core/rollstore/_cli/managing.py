"""`rollstore list`, `destroy`, `configure` and `release`."""

import json
import sys
from typing import Annotated, Any

import typer

from rollstore._api import listing, managing
from rollstore._api.buffer_argument import argument_config
from rollstore._base.errors import RollstoreError
from rollstore._cli.asking import Yes, asking
from rollstore._cli.looking import BufferArgument, NameOption
from rollstore._cli.output import AsJson, print_json, print_result, printable, show, table
from rollstore._cli.pairs import settings_in
from rollstore._config.config import StorageConfig, stored_settings

_LISTED = ("size", "bytes", "writers", "subscriptions")


def list_buffers(
    buffer: Annotated[str, typer.Argument(metavar="STORAGE", help="A URL, a path or a config file.")],
    as_json: AsJson = False,
) -> None:
    """List the buffers in a storage, a server or a Ray cluster."""
    from rich.filesize import decimal

    config = argument_config(buffer, None)
    found = [_described(each) for each in listing.buffers_at(config)]
    names = ["name", "ray_namespace"] if config.wrap_in_ray else ["name"]
    rows = [
        [each[name] for name in names]
        + (
            ["?"] * len(_LISTED)
            if each["error"]
            else [each["size"], decimal(each["bytes"]), each["writers"], ", ".join(each["subscriptions"])]
        )
        for each in found
    ]
    if as_json:
        print_json(found)
    elif rows:
        show(table(rows, [*(n.replace("_", " ") for n in names), "records", "payload", *_LISTED[2:]]))
    else:
        print("There are no buffers there.", file=sys.stderr)
    if errors := [each["error"] for each in found if each["error"]]:
        print(*map(printable, errors), sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _described(config: StorageConfig) -> dict[str, Any]:
    known = {"name": config.name, "ray_namespace": config.ray_namespace if config.wrap_in_ray else None}
    try:
        with managing.existing(config) as handle:
            stats = managing.stats_of(handle)
    except RollstoreError as error:  # one damaged buffer must not hide the others
        return known | dict.fromkeys(_LISTED) | {"error": str(error)}
    return known | {name: stats[name] for name in _LISTED} | {"error": None}


def destroy(
    buffer: BufferArgument, name: NameOption = None, yes: Yes = False, as_json: AsJson = False
) -> None:
    """Remove a buffer and all its records. The other buffers in that storage stay."""
    config = argument_config(buffer, name)
    managing.destroy(config, asking(yes))
    print_result(as_json, {"name": config.name}, f"Destroyed {managing.place_of(config)}.")


def configure(
    buffer: BufferArgument,
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME=VALUE", help="Such as capacity=1000, or capacity=none for the default."),
    ] = None,
    name: NameOption = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Show a buffer's stored settings, or change them for all its clients."""
    config, changes = argument_config(buffer, name), settings_in(settings)
    with managing.existing(config) as handle:
        if changes:
            managing.configure(handle, changes, asking(yes))
        stored = managing.stats_of(handle)["settings"]
    if as_json:
        print_json(stored)
    else:
        show(table((setting, _as_typed(stored[setting])) for setting in changes or stored))
    for setting, value in stored_settings(config).items():
        if _as_typed(value) != _as_typed(stored[setting]):
            print(
                f"The config file has {setting}={printable(_as_typed(value))}, unlike the buffer. "
                "Clients cannot open the buffer with that file until the two agree.",
                file=sys.stderr,
            )


def _as_typed(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or "none"
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def release(
    buffer: BufferArgument,
    name: NameOption = None,
    client: Annotated[
        str | None, typer.Option(help="Treat this client as dead: its label, or its id in `stats --json`.")
    ] = None,
    subscription: Annotated[
        str | None, typer.Option(help="Give back all leases of this subscription.")
    ] = None,
    mark: Annotated[
        str | None, typer.Option(help="Forget this mark, and free the records that it keeps.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Free what a stuck client, a subscription's leases or a forgotten mark holds."""
    if sum(each is not None for each in (client, subscription, mark)) != 1:
        raise typer.BadParameter("give one of --client, --subscription and --mark")
    with managing.existing(argument_config(buffer, name)) as handle:
        if client is not None:
            count = managing.release_client(handle, client, asking(yes))
            sentence = f"Released {client!r}, which had leased {managing.in_words(count)}."
        elif subscription is not None:
            count = managing.release_leases(handle, subscription, asking(yes))
            sentence = f"Gave back {managing.in_words(count)}."
        elif mark is not None:
            count = managing.release_mark(handle, mark, asking(yes))
            sentence = f"Removed the mark {mark!r}, which kept {managing.in_words(count)}."
    print_result(as_json, {"records": count}, sentence)
