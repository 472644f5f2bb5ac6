import os
import subprocess
import sys

import pytest

from tests.support.release import MissingHistory, build_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Builds release 0.1.0 from the history. Gives a function that starts a program on it."""
    folder = tmp_path_factory.mktemp("release")
    try:
        packages = build_release(folder)
    except MissingHistory as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))
    prelude = f"import sys, rollstore\nassert rollstore.__file__.startswith({str(folder)!r})\n"

    def start(program, *arguments):
        return subprocess.Popen(
            [sys.executable, "-u", "-c", prelude + program, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    return start
