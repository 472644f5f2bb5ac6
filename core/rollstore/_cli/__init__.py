"""The `rollstore` command. Results go to stdout; progress and errors go to stderr."""

import sys

import typer
from typer.main import get_command_name

from rollstore._base.errors import ConfigError, RollstoreError
from rollstore._cli import backends, check, looking, repair, serve
from rollstore._extensions.registry import installed_plugins


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="A queue, replay buffer and data set for reinforcement-learning experience.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # those tracebacks can show variables, and so passwords
    )
    for command in (
        backends.backends,
        check.check,
        looking.stats,
        looking.head,
        repair.verify,
        repair.compact,
        serve.serve,
    ):
        app.command()(command)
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
    ]
    for name in {name for name in names if names.count(name) > 1}:
        raise ConfigError(f"there is already a command {name!r}")


def main() -> None:
    try:
        build_app()(prog_name="rollstore")
    except RollstoreError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(1)
