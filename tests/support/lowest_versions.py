"""Prints pip constraints that hold each dependency to the lower bound that pyproject.toml declares.

They cover what `rollstore[EXTRA, ...]` brings, for the extras that are given as arguments.
"""

import re
import sys
import tomllib
from pathlib import Path

_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)(\[(?P<extras>[^]]*)\])?(>=(?P<bound>[\d.]+))?")


def lowest_versions(project, extras):
    """Where two extras name one package, the higher bound holds."""
    bounds = {}
    waiting = [*project["dependencies"], f"{project['name']}[{','.join(extras)}]"]
    while waiting:
        name, its_extras, bound = _REQUIREMENT.match(waiting.pop()).group("name", "extras", "bound")
        if name == project["name"]:
            for extra in its_extras.replace(",", " ").split():
                waiting += project["optional-dependencies"][extra]
        elif bound:
            bounds.setdefault(name, []).append(bound)
        else:
            raise SystemExit(f"pyproject.toml gives {name} no lower bound")
    return {name: max(each, key=lambda bound: [*map(int, bound.split("."))]) for name, each in bounds.items()}


if __name__ == "__main__":
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    for name, version in sorted(lowest_versions(pyproject["project"], sys.argv[1:]).items()):
        print(f"{name}=={version}")
