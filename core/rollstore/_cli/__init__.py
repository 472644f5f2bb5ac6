"""The `rollstore` command. Results go to stdout; progress and errors go to stderr."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer
from typer.main import get_command_name

from rollstore._api.buffer_argument import takes_buffer
from rollstore._base.errors import ConfigError, RollstoreError
from rollstore._cli import backends, check, copying, looking, managing, metrics, repair, serve, set_aside
from rollstore._extensions.registry import installed_plugins


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollstore {version('rollstore')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A queue, replay buffer and data set for reinforcement-learning experience."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # those tracebacks can show variables, and so passwords
    )
    app.callback()(_options)
    for command in (backends.backends, check.check, serve.serve):
        app.command()(command)
    app.command("list")(takes_buffer(managing.list_buffers))
    for on_a_buffer in (
        looking.stats,
        metrics.metrics,
        looking.head,
        managing.configure,
        managing.release,
        managing.destroy,
        copying.snapshot,
        copying.restore,
        copying.copy,
        repair.verify,
        repair.compact,
    ):
        app.command()(takes_buffer(on_a_buffer))
    app.add_typer(set_aside.app, name="set-aside")
    manager, failures = installed_plugins()
    for implementation in manager.hook.rollstore_commands.get_hookimpls():
        before = list(app.registered_commands)
        try:
            implementation.function(*(app for _ in implementation.argnames))
            _refuse_repeated_names(app)
        except Exception as error:  # a broken plugin must not take the other commands with it
            app.registered_commands = before
            failures[implementation.plugin_name] = f"{implementation.plugin_name} failed: {error!r}"
    return app


def _refuse_repeated_names(app: typer.Typer) -> None:
    names = [
        command.name or get_command_name(getattr(command.callback, "__name__", ""))
        for command in app.registered_commands
    ] + [group.name for group in app.registered_groups]
    for name in {name for name in names if names.count(name) > 1}:
        raise ConfigError(f"there is already a command {name!r}")


def main() -> None:
    try:
        build_app()(prog_name="rollstore")
    except RollstoreError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(1)
