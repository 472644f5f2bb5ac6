from tests.compatibility.test_public_api import (
    FRAMEWORKS,
    assert_as_pinned,
    importable_modules,
    lines_of,
    pinned_lines,
)
from tests.support import manual


def test_public_names_of_the_plug_ins_are_as_pinned():
    modules = tuple(name for name in importable_modules() if name.startswith(FRAMEWORKS))
    assert len(modules) >= 4
    assert_as_pinned(set(lines_of(modules)), {line for line in pinned_lines() if line.startswith(modules)})


def test_the_data_source_in_the_manual_s_command_for_slime_is_a_public_name():
    *_, option, path = manual.block("frameworks.md", "sh", "--data-source-path").split()
    assert option == "--data-source-path" and f"{path}(args)" in pinned_lines()
