"""Runs the manual's examples. tests/support/manual.py says which test runs which block."""

import ast
import doctest
import importlib
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import manual

BLOCKS = [block for page in manual.PAGES for block in manual.all_blocks(page)]


@pytest.mark.parametrize("page", sorted({block.page for block in BLOCKS if block.language == "python"}))
def test_samples_run(page, tmp_path):
    (tmp_path / "samples.py").write_text("\n".join(manual.blocks(page, "python")))
    result = subprocess.run([sys.executable, "samples.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def blocks_that_tests_take():
    for path in manual.ROOT.glob("tests/**/test_*.py"):
        text = path.read_text()
        for node in ast.walk(ast.parse(text if "manual." in text else "")):
            match node:
                case ast.Call(ast.Attribute(ast.Name("manual"), "block" | "blocks" | "run" | "shell"), given):
                    if all(isinstance(each, ast.Constant) for each in given):
                        yield from manual.matching(*(each.value for each in given))


def only_sets_up(block):
    commands = manual.commands_of(block)
    return block.language in ("sh", "console") and all(c.startswith(manual.SETUP_COMMANDS) for c in commands)


def test_every_example_has_a_test():
    taken = set(blocks_that_tests_take())
    others = [
        block for block in BLOCKS if block.language not in ("python", "text") and not only_sets_up(block)
    ]
    assert [f"{block.page}:{block.line}" for block in others if block not in taken] == []


def named_in_the_manual(pattern):
    found = {
        (page, name.strip())
        for page, path in manual.PAGES.items()
        for names in re.findall(pattern, path.read_text(), re.MULTILINE)
        for name in names.split(",")
    }
    assert found
    return found


def test_every_extra_exists():
    project = tomllib.loads((manual.ROOT / "pyproject.toml").read_text())["project"]
    extras = named_in_the_manual(r"""["'](?:\.|rollstore)\[([\w, -]+)\]""")
    assert [(page, extra) for page, extra in extras if extra not in project["optional-dependencies"]] == []


def test_every_make_target_exists():
    targets = re.findall(r"^([\w-]+):", (manual.ROOT / "Makefile").read_text(), re.MULTILINE)
    named = named_in_the_manual(r"`make ([a-z-]+)") | {
        (block.page, target)
        for block in BLOCKS
        if block.language in ("sh", "console")
        for command in manual.commands_of(block)
        for target in re.findall(r"^make ([a-z-]+)", command)
    }
    assert [(page, target) for page, target in named if target not in targets] == []


@pytest.mark.parametrize(
    "module", ["rollstore._api.opening", "rollstore._batches.batch", "rollstore.strategies"]
)
def test_docstring_examples_run(module):
    result = doctest.testmod(importlib.import_module(module))
    assert result.attempted and not result.failed
