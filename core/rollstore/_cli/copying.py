"""`rollstore snapshot`, `restore` and `copy`."""

import dataclasses
from typing import Annotated, Any

import typer

from rollstore._api import copying
from rollstore._api.buffer import Buffer
from rollstore._api.buffer_argument import argument_config
from rollstore._api.managing import in_words, place_of
from rollstore._base.secrets import redact
from rollstore._cli.looking import BufferArgument, NameOption
from rollstore._cli.output import AsJson, print_result
from rollstore._cli.pairs import settings_in
from rollstore._config.config import StorageConfig
from rollstore._config.settings import STORED

_File = Annotated[
    str, typer.Argument(metavar="FILE", help="The snapshot: a path, or a URL that fsspec knows.")
]
_Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A setting of the new buffer; may be repeated."),
]


def snapshot(buffer: BufferArgument, file: _File, name: NameOption = None, as_json: AsJson = False) -> None:
    """Save a buffer to one file, also while it is in use."""
    config = argument_config(buffer, name)
    copying.save_snapshot(config, file)
    result = {"name": config.name, "file": redact(file)}
    print_result(as_json, result, f"Saved {place_of(config)} to {redact(file)}.")


def restore(
    file: _File,
    buffer: BufferArgument,
    name: NameOption = None,
    settings: _Settings = None,
    as_json: AsJson = False,
) -> None:
    """Make a new buffer from a snapshot, on any storage."""
    given = settings_in(settings)
    dest = argument_config(buffer, name, given)
    _finish("Restored", copying.restore_snapshot(file, dest), dest, given, as_json)


def copy(
    buffer: Annotated[str, typer.Argument(metavar="SOURCE", help="A URL, a path or a config file.")],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="The same, for the new buffer.")],
    name: Annotated[str | None, typer.Option(help="The source's name in its storage.")] = None,
    new_name: Annotated[str | None, typer.Option(help="The copy's name, if not the source's.")] = None,
    settings: _Settings = None,
    as_json: AsJson = False,
) -> None:
    """Copy a buffer to any storage, with its ids, settings, acknowledgements and marks."""
    source, given = argument_config(buffer, name), settings_in(settings)
    config = destination(dest, source.name, given, new_name)
    _finish("Copied", copying.copy(source, config), config, given, as_json)


def destination(
    argument: str, source_name: str, settings: dict[str, object], name: str | None = None
) -> StorageConfig:
    """It has the source's name, unless it is given another."""
    config = argument_config(argument, name, settings)
    is_named = name is not None or "name" in settings or config.name != StorageConfig.name
    return config if is_named else dataclasses.replace(config, name=source_name)


def _finish(verb: str, buffer: Buffer, config: StorageConfig, given: dict[str, Any], as_json: bool) -> None:
    with buffer:
        # NAME=none asks for the default, but in a config None keeps the source's value.
        if defaults := {name: value for name, value in given.items() if value is None and name in STORED}:
            buffer.reconfigure(**defaults)
        count = len(buffer)
    result = {"name": config.name, "path": redact(config.path), "records": count}
    print_result(as_json, result, f"{verb} {in_words(count)} to {place_of(config)}.")
