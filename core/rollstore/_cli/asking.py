"""Asks before a command destroys something."""

import sys
from typing import Annotated

import typer

from rollstore._api.managing import Confirm
from rollstore._base.errors import ConfigError
from rollstore._cli.output import printable

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def asking(yes: bool) -> Confirm:
    def confirm(consequence: str) -> None:
        if yes:
            return
        if not (sys.stdin and sys.stdin.isatty()):
            raise ConfigError(
                f"{printable(consequence)} There is no terminal to ask on, so nothing was changed: add --yes"
            )
        typer.confirm(f"{printable(consequence)} Go on?", abort=True, err=True)

    return confirm
