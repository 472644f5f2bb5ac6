"""Pins what users may rely on. Lines may be added to public_api.txt; a released one is never changed.

A signature that gains a parameter with a default gets a second line beside its released one.
`python -m tests.compatibility.test_public_api` adds the lines that are missing.
"""

import ast
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import typer.main

from rollstore._cli import build_app

ROOT = Path(__file__).resolve().parents[2]
NOT_PARAMETERS = ("self", "_ray_trace_ctx")  # `ray.remote` adds the second to a class's methods
NEED_TORCH = (
    "rollstore_contrib.trainers.torch",
    "rollstore_contrib.trainers.rllib",
    "rollstore_contrib.trainers.sb3",
    "rollstore_contrib.trainers.torchrl",
)
FRAMEWORKS = "rollstore_contrib.frameworks."  # tests/contrib/frameworks checks these


def pinned_lines():
    return Path(__file__).with_name("public_api.txt").read_text().splitlines()


def public_modules():
    for file in sorted(ROOT.glob("*/rollstore*/**/*.py")):
        top, *parts = file.relative_to(ROOT).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if top in ("core", "backends", "contrib") and not any(part.startswith("_") for part in parts):
            yield ".".join(parts)


def importable_modules():
    """A framework's plug-in imports only where that framework is installed."""
    for name in public_modules():
        if not name.startswith(FRAMEWORKS) or importlib.util.find_spec(name.removeprefix(FRAMEWORKS)):
            yield name


def signature(function):
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name not in NOT_PARAMETERS
    ]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r"<function (\S+) at \w+>", r"\1", text)


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if inspect.isfunction(thing) else "")
        return
    own = [base for base in thing.__mro__ if base.__module__.startswith("rollstore")]
    takes_arguments = any(inspect.isfunction(vars(base).get("__init__")) for base in own)
    made_by_users = (
        takes_arguments
        and "handle" not in signature(thing.__init__)
        and "*args" not in signature(thing.__init__)
    )
    yield name + (signature(thing.__init__) if made_by_users else "")
    if issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__bases__)
    for member in sorted({member for base in own for member in vars(base) if not member.startswith("_")}):
        value = getattr(thing, member)
        yield f"{name}.{member}" + (signature(value) if inspect.isroutine(value) else "")


def lines_of(modules):
    for module in map(importlib.import_module, modules):
        for name in getattr(module, "__all__", ()):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def command_lines(command=None, line="$ rollstore"):
    command = command or typer.main.get_command(build_app())
    yield from (f"{line} {flag}" for p in command.params for flag in p.opts + p.secondary_opts)
    for name, each in getattr(command, "commands", {}).items():
        yield f"{line} {name}"
        yield from command_lines(each, f"{line} {name}")


def _parameters(line):
    """A line's positional parameters, and its keyword-only ones, each with its default."""
    found = ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults

    def described(parameters, values):
        return [(each.arg, value and ast.dump(value)) for each, value in zip(parameters, values, strict=True)]

    rest = [("*", found.vararg is not None), ("**", found.kwarg is not None)]
    return described(positional, defaults), dict(described(found.kwonlyargs, found.kw_defaults) + rest)


def still_holds(pinned, present):
    """Whether every call that the pinned line allowed means the same under the present one."""
    if pinned == present or "(" not in pinned or pinned.partition("(")[0] != present.partition("(")[0]:
        return pinned == present
    plain = (re.sub(r"<[^<>]*>", lambda found: repr(found[0]), line) for line in (pinned, present))
    (old, old_keywords), (new, new_keywords) = map(_parameters, plain)
    added = new[len(old) :] + [each for each in new_keywords.items() if each[0] not in old_keywords]
    kept = new[: len(old)] == old and old_keywords.items() <= new_keywords.items()
    return kept and all(default is not None for _, default in added)


def assert_as_pinned(present, pinned):
    assert not [old for old in pinned if old not in present and not any(still_holds(old, n) for n in present)]
    assert not present - pinned, "add these lines to public_api.txt"


@pytest.mark.parametrize(
    ("present", "holds"),
    [
        ("f(a, b=1, *, c=2, d=None)", True),
        ("f(a, b=1, e=0, *, c=2)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, e=0, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_the_pin_allows_only_new_parameters_with_defaults(present, holds):
    assert still_holds("f(a, b=1, *, c=2)", present) == holds


def test_public_names_signatures_and_flags_are_as_pinned():
    apart = (*NEED_TORCH, FRAMEWORKS)
    present = {*lines_of(name for name in public_modules() if not name.startswith(apart)), *command_lines()}
    assert_as_pinned(present, {line for line in pinned_lines() if not line.startswith(apart)})


@pytest.mark.torch
def test_public_names_of_the_trainers_are_as_pinned():
    pinned = {line for line in pinned_lines() if line.startswith(NEED_TORCH)}
    assert_as_pinned(set(lines_of(NEED_TORCH)), pinned)


@pytest.mark.parametrize("folder", ["backends", "contrib"])
def test_plugins_import_only_public_names_of_the_core(folder):
    imported = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    from_core = {name for name in imported if name.startswith("rollstore.")}
    assert from_core and not [name for name in from_core if "._" in name]


if __name__ == "__main__":
    lines = sorted({*pinned_lines(), *lines_of(importable_modules()), *command_lines()})
    Path(__file__).with_name("public_api.txt").write_text("\n".join(lines) + "\n")
