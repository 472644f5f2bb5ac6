from tests.compatibility.test_public_api import (
    FRAMEWORKS,
    assert_as_pinned,
    importable_modules,
    lines_of,
    pinned_lines,
)


def test_public_names_of_the_plug_ins_are_as_pinned():
    modules = tuple(name for name in importable_modules() if name.startswith(FRAMEWORKS))
    assert len(modules) >= 4
    assert_as_pinned(set(lines_of(modules)), {line for line in pinned_lines() if line.startswith(modules)})
