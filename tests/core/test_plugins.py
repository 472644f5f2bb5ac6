import sys
import tomllib

import numpy as np
import pytest

import rollstore
from rollstore import ConfigError, _cli
from rollstore._extensions import registry
from rollstore._extensions.hooks import Manager
from rollstore.plugins import hookimpl
from tests.support import manual
from tests.support.helpers import numbered, numbers


class Add:
    def __init__(self, amount):
        self.amount = amount

    @hookimpl
    def rollstore_before_write(self, batch):
        return batch.with_columns(n=batch["n"] + self.amount)


class KeepEven:
    def rollstore_before_write(self, batch):
        if (batch["n"] < 0).any():
            raise rollstore.RecordError("negative")
        return batch.select(batch["n"] % 2 == 0)


class Clumsy:
    def __init__(self):
        self.seen = []

    def rollstore_after_write(self, name, batch):
        self._note("write", batch.ids, batch["n"])

    def rollstore_after_read(self, batch):
        self._note("read", batch.ids, batch["n"])

    def rollstore_after_evict(self, ids):
        self._note("evict", ids, ids)

    def _note(self, event, ids, array):
        self.seen.append((event, ids.tolist()))
        array[:] = -1
        raise RuntimeError("clumsy")


def test_hooks_transform_filter_and_reject_in_order(open_buffer):
    buffer = open_buffer(hooks=[{"class": f"{__name__}:Add", "args": {"amount": 1}}, KeepEven()])
    assert buffer.write(numbered(0, 1, 2, 3), version=[5, 6, 7, 8], episode="e").tolist() == [0, 1]
    assert buffer.write({"n": 0}).tolist() == []
    with pytest.raises(rollstore.RecordError, match="negative"):
        buffer.write(numbered(1, -9))
    batch = buffer.take(9, partial=True, timeout=0)
    assert (numbers(batch), batch.versions.tolist(), batch.episodes.tolist()) == ([2, 4], [6, 8], [0, 0])


def test_observer_that_fails_loses_and_changes_nothing(open_buffer, caplog):
    observer = Clumsy()
    buffer = open_buffer(hooks=[observer], capacity=2, on_full="evict")
    buffer.write(rollstore.Batch({"n": np.arange(2)}))
    buffer.write({"n": 2})
    assert numbers(buffer.take(2)) == [1, 2]
    assert observer.seen == [("write", [0, 1]), ("write", [2]), ("evict", [0]), ("read", [1, 2])]
    assert caplog.text.count("RuntimeError: clumsy") == 4


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"rollstore_befor_write": lambda self: None}, "did you mean 'rollstore_before_write'"),
        ({"rollstore_before_write": lambda self, records: None}, "records"),
        ({}, "implements no hook"),
    ],
)
def test_wrong_hook_is_refused_on_opening(methods, message):
    with pytest.raises(ConfigError, match=message):
        rollstore.open(hooks=[type("Hook", (), methods)()])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one module and some entry points on the path."""

    def forget():
        registry.backend_entry_points.cache_clear()
        registry.installed_plugins.cache_clear()

    def install(name, source, group, entry):
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[rollstore.{group}]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)
        forget()

    yield install
    forget()


BACKEND = "from rollstore_backends.queue import QueueBackend\nclass Mine(QueueBackend): pass\n"


def test_broken_backend_hurts_only_those_who_choose_it(install):
    install("broken", "1 / 0", "backends", "broken = broken:Mine")
    install("sound", BACKEND, "backends", "sound = sound:Mine")
    assert rollstore.open("sound://").write({"n": 0}).tolist() == [0]
    with pytest.raises(ConfigError, match="'broken' could not be loaded: ZeroDivisionError"):
        rollstore.open("broken://")


def test_two_backends_with_one_name_are_an_error(install):
    for name in ("first", "second"):
        install(name, BACKEND, "backends", f"twin = {name}:Mine")
    with pytest.raises(ConfigError, match=r"both (first and second|second and first)"):
        rollstore.open("twin://")


def test_installed_plugin_registers_names_but_never_touches_records(install):
    source = BACKEND + (
        "class Last:\n    def pick(self, candidates, n, rng): return [len(candidates.ids) - 1]\n"
        "def rollstore_backends(): return {'mine': Mine}\n"
        "def rollstore_strategies(): return {'last': 'extras:Last'}\n"
        "def rollstore_formats(): return {'mine': 'extras:Last'}\n"
        "def rollstore_before_write(batch): raise ValueError\n"
    )
    install("faulty", "1 / 0", "plugins", "faulty = faulty")
    install("extras", source, "plugins", "extras = extras")
    buffer = rollstore.open("mine://")
    buffer.write(numbered(0, 1))
    assert numbers(buffer.take(1, strategy="last")) == [1]
    assert rollstore.plugins.file_format("mine").__name__ == "Last"


def test_hook_that_edits_in_place_leaves_the_callers_arrays():
    class Zero:
        def rollstore_before_write(self, batch):
            batch["n"][:] = 0

    buffer, column = rollstore.open(hooks=[Zero()]), np.arange(3)
    buffer.write(rollstore.Batch({"n": column}))
    assert (column.tolist(), numbers(buffer.take(3))) == ([0, 1, 2], [0, 0, 0])


def test_plugin_cannot_replace_a_command(monkeypatch):
    class Rival:
        def rollstore_commands(self, app):
            app.command("stats")(print)

    manager, failures = Manager(), {}
    manager.add(Rival(), "rival")
    monkeypatch.setattr(_cli, "installed_plugins", lambda: (manager, failures))
    assert print not in [command.callback for command in _cli.build_app().registered_commands]
    assert "already a command 'stats'" in failures["rival"]


def test_the_manuals_entry_point_registers_a_plugin(install):
    project = tomllib.loads(manual.block("plugins.md", "toml", replace={"my_package.plugin": "mine"}))[
        "project"
    ]
    [(group, entries)] = project["entry-points"].items()
    [(name, module)] = entries.items()
    source = BACKEND + "def rollstore_backends(): return {'mine': Mine}\n"
    install(module, source, group.removeprefix("rollstore."), f"{name} = {module}")
    assert rollstore.open("mine://").write({"n": 0}).tolist() == [0]
