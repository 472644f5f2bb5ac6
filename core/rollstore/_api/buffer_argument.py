"""How the user of a command names a buffer: by an argument, by ROLLSTORE_URL, or by the flags for Ray."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, get_args

from rollstore._config.config import StorageConfig, make_config

URL_VARIABLE = "ROLLSTORE_URL"
_ID_OR_SETTING = re.compile(r"\d+|\w+=.*", re.DOTALL)


class _WithFlags(str):
    """The argument, with the settings that flags add to it. A Ray buffer needs no text."""

    settings: dict[str, Any]

    def __new__(cls, text: str, settings: dict[str, Any] | None = None) -> Self:
        argument = super().__new__(cls, text)
        argument.settings = settings or {}
        return argument


def argument_config(
    argument: str, name: str | None, settings: Mapping[str, Any] | None = None
) -> StorageConfig:
    """The config for a command's buffer argument and its `--name`."""
    settings = {**(settings or {}), **({} if name is None else {"name": name})}
    if isinstance(argument, _WithFlags):
        return make_config(str(argument) or None, argument.settings | settings)
    return make_config(argument, settings)


def takes_buffer(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags for Ray, and ROLLSTORE_URL as the default of its argument `buffer`.

    The command annotates its arguments with `typer.Argument`, and passes `buffer` to `open_argument`.
    """
    import typer

    own = inspect.signature(command, eval_str=True).parameters
    arguments = [
        name
        for name, parameter in own.items()
        if any(isinstance(each, typer.models.ArgumentInfo) for each in get_args(parameter.annotation))
    ]
    after_buffer = arguments[arguments.index("buffer") + 1 :]

    @functools.wraps(command)
    def with_flags(ray: bool, ray_namespace: str | None, ray_address: str | None, **given: Any) -> None:
        in_ray = ray or ray_namespace is not None or ray_address is not None
        default = os.environ.get(URL_VARIABLE, "").strip()
        if given["buffer"] == "":  # an unset variable in a script must not stand for the default buffer
            raise typer.BadParameter("it is empty", param_hint="BUFFER")
        if after_buffer and given["buffer"] is not None and (default or in_ray):
            _pass_on_if_no_buffer(given, own[after_buffer[0]])
        text = given["buffer"] or default
        if not (text or in_ray) and own["buffer"].default is inspect.Parameter.empty:
            raise typer.BadParameter(
                f"give a URL, a path or a config file, or set {URL_VARIABLE}", param_hint="BUFFER"
            )
        for name in after_buffer:
            if given[name] is None and own[name].default is inspect.Parameter.empty:
                raise typer.BadParameter("it is missing", param_hint=name.upper())
        if ray_address is not None:
            os.environ["RAY_ADDRESS"] = ray_address
        settings = {"wrap_in_ray": True} | ({"ray_namespace": ray_namespace} if ray_namespace else {})
        command(**given | {"buffer": _WithFlags(text, settings) if in_ray else text or None})

    def flag(name: str, kind: Any, default: Any, text: str) -> inspect.Parameter:
        option = typer.Option(f"--{name.replace('_', '-')}", help=text, rich_help_panel="Ray")
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
        )

    optional = ("buffer", *after_buffer)
    parameters = [
        *(
            each.replace(kind=each.KEYWORD_ONLY, default=None if name in optional else each.default)
            for name, each in own.items()
        ),
        flag("ray", bool, False, "The buffer is in the running Ray cluster. --name is enough to find it."),
        flag("ray_namespace", str | None, None, "Its namespace, if that is not 'rollstore'. Implies --ray."),
        flag("ray_address", str | None, None, "The cluster, in place of RAY_ADDRESS. Implies --ray."),
    ]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags


def _pass_on_if_no_buffer(given: dict[str, Any], follower: inspect.Parameter) -> None:
    """Arguments are filled from the left, so without a buffer the next one has landed in its place."""
    first, name = given["buffer"], follower.name
    if follower.default is follower.empty:
        if given[name] is None:
            given["buffer"], given[name] = None, first
    elif _ID_OR_SETTING.fullmatch(first) and not os.path.exists(first):  # a list, which may be empty
        given["buffer"], given[name] = None, [first, *(given[name] or ())]
