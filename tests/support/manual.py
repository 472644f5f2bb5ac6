"""The manual's examples, taken from its pages so that tests run what people read.

tests/test_docs.py runs each page's `python` blocks as one program, and checks every `pip install` and `make`
line. A `text` block is output or a drawing. Any other block needs a test of its own that calls a function of
this module: `py` is Python that needs PyTorch, Ray, a server or names that the page leaves to the reader.

Write the call as `manual.run("ray.md", "py", ...)`, with the page, the language and `containing` as literal
positional arguments. That is how tests/test_docs.py finds the blocks that no test runs.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SETUP_COMMANDS = ("pip install ", "make ")


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str


def all_blocks(page):
    text = PAGES[page].read_text()
    return [
        Block(page, text.count("\n", 0, fence.start()) + 1, fence[2], textwrap.dedent(fence[3]))
        for fence in re.finditer(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL)
    ]


def matching(page, language, containing=""):
    found = [each for each in all_blocks(page) if each.language == language and containing in each.text]
    assert found, f"{page} has no {language} block that contains {containing!r}"
    return found


def commands_of(example):
    """The command lines of a `sh` or `console` block. In `console`, the lines without a prompt are output."""
    lines = re.sub(r"\\\n\s*", "", example.text).splitlines()
    if example.language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [line for line in lines if line.strip() and not line.startswith("#")]


def _replaced(texts, replace):
    for old, new in (replace or {}).items():
        assert any(old in text for text in texts), f"the example no longer has {old!r}"
        texts = [text.replace(old, str(new)) for text in texts]
    return texts


def blocks(page, language, containing="", /, *, replace=None):
    """The text of each block of this language that has the words `containing`.

    `replace` maps text to what stands in for it: the address of a test's server, or a shorter run.
    """
    return _replaced([each.text for each in matching(page, language, containing)], replace)


def block(page, language, containing="", /, *, replace=None):
    """The text of the only such block."""
    [text] = blocks(page, language, containing, replace=replace)
    return text


def run(page, language, containing="", /, *, folder, names=None, replace=None):
    """Run those blocks in this process and in `folder`, starting with `names`. Gives the names at the end."""
    names = {"__name__": "__main__", **(names or {})}
    found = matching(page, language, containing)
    with contextlib.chdir(folder):
        for each, text in zip(found, _replaced([each.text for each in found], replace), strict=True):
            exec(compile("\n" * each.line + text, PAGES[page], "exec"), names)  # tracebacks show the page
    return names


def shell(page, language, containing="", /, *, folder, replace=None):
    """Run those blocks' commands, except `pip install` and `make`, in one bash. Gives what they print.

    Each must succeed. What they leave running in the background is stopped.
    """
    commands = [command for each in matching(page, language, containing) for command in commands_of(each)]
    script = "\n".join(_replaced([each for each in commands if not each.startswith(SETUP_COMMANDS)], replace))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryFile("w+") as output:
        bash = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            bash.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGTERM)
        output.seek(0)
        printed = output.read()
    assert bash.returncode == 0, f"{script}\n\n{printed}"
    return printed
