"""`rollstore set-aside list`, `requeue` and `delete`."""

import sys
from typing import Annotated, Any

import typer

from rollstore._api import managing
from rollstore._api.buffer_argument import argument_config, takes_buffer
from rollstore._api.handle import Handle
from rollstore._base.errors import CorruptionError
from rollstore._cli.asking import Yes, asking
from rollstore._cli.looking import BufferArgument, NameOption
from rollstore._cli.output import AsJson, print_result
from rollstore._cli.records import entries_of, print_entries

app = typer.Typer(help="List, requeue or delete the records that were set aside.", no_args_is_help=True)

_Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Ids that `set-aside list` shows.")]
_All = Annotated[bool, typer.Option("--all", help="All that are set aside.")]
_Reason = Annotated[str | None, typer.Option(help="All with this reason, such as failed or lacking_fields.")]


@app.command("list")
@takes_buffer
def list_records(
    buffer: BufferArgument,
    name: NameOption = None,
    reason: _Reason = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="The most records to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show the oldest records that are set aside, and why."""
    with managing.existing(argument_config(buffer, name)) as handle:
        reasons = managing.set_aside_reasons(handle, reason)
        ids = list(reasons)
        entries = [
            {"id": each["id"], "reason": reasons[each["id"]]} | each for each in _entries(handle, ids[:count])
        ]
    print_entries(entries, as_json)
    more = f" These are the oldest {count:,}; --count shows more." if len(ids) > count else ""
    if more or not as_json:
        print(f"Set aside: {managing.in_words(len(ids))}.{more}", file=sys.stderr)


def _entries(handle: Handle, ids: list[int]) -> list[dict[str, Any]]:
    try:
        return list(entries_of(handle.get(ids, None))) if ids else []
    except CorruptionError as error:  # which may be why it was set aside
        if len(ids) > 1:
            return [entry for each in ids for entry in _entries(handle, [each])]
        return [{"id": ids[0], "error": str(error), "record": {}}]


@app.command()
@takes_buffer
def requeue(
    buffer: BufferArgument,
    ids: _Ids = None,
    every: _All = False,
    reason: _Reason = None,
    name: NameOption = None,
    as_json: AsJson = False,
) -> None:
    """Let records that were set aside be read again."""
    _check_choice(ids, every, reason)
    with managing.existing(argument_config(buffer, name)) as handle:
        count = managing.requeue_set_aside(handle, _chosen(handle, ids, reason))
    print_result(as_json, {"records": count}, f"Requeued {managing.in_words(count)}.")


@app.command()
@takes_buffer
def delete(
    buffer: BufferArgument,
    ids: _Ids = None,
    every: _All = False,
    reason: _Reason = None,
    name: NameOption = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove records that were set aside."""
    _check_choice(ids, every, reason)
    with managing.existing(argument_config(buffer, name)) as handle:
        count = managing.delete_set_aside(handle, _chosen(handle, ids, reason), asking(yes))
    print_result(as_json, {"records": count}, f"Deleted {managing.in_words(count)}.")


def _check_choice(ids: list[str] | None, every: bool, reason: str | None) -> None:
    if bool(ids) + every + (reason is not None) != 1:
        raise typer.BadParameter("give one of ids, --reason and --all")
    for text in ids or ():
        if not text.isdecimal():
            raise typer.BadParameter(f"{text!r} is not an id: give whole numbers with spaces between them")


def _chosen(handle: Handle, ids: list[str] | None, reason: str | None) -> list[int] | None:
    """None stands for all."""
    if reason is not None:
        return list(managing.set_aside_reasons(handle, reason))
    return [int(text) for text in ids] if ids else None
