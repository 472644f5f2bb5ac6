"""What can travel follows from the definitions, so a new command or argument is tested here by itself."""

import contextlib
import dataclasses
import importlib
import pickle
import pkgutil
import subprocess
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
import pytest

import rollstore
from rollstore import ConfigError
from rollstore._config.config import StorageConfig
from rollstore._engine.commands import SaveSnapshot
from rollstore._engine.interface import Command
from rollstore._records.column_set import ColumnSet, Metadata
from rollstore._records.columns import columns_of_records, records_of
from rollstore._records.sizes import NO_LIMITS
from rollstore._selection.picking import Picker
from rollstore._selection.read import Read
from rollstore._selection.units import Unit
from rollstore._service import messages
from rollstore._service.schema import Schema, family, name_of
from rollstore._service.wire import MalformedError, schema
from rollstore.testing._examples import awkward_records
from tests.serving.tools import encoded, wire
from tests.support.helpers import assert_same


def sent(message):
    return wire.decode(memoryview(encoded(message)))


def example(annotation):
    """A value of this type that is nobody's default."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return arguments[-1]
    if origin in (typing.Union, types.UnionType):
        return example(arguments[0])
    if origin in (dict, Mapping):
        return {example(arguments[0]): example(arguments[1])}
    if origin in (tuple, list, frozenset, Sequence):
        return (list if origin is Sequence else origin)(
            example(each) for each in arguments if each is not ...
        )
    plain = {int: 3, float: 2.5, str: "text", bytes: b"\0", bool: True, typing.Any: ["any", (2**70,)]}
    plain |= {
        np.ndarray: np.arange(3),
        Exception: ConfigError("why"),
        StorageConfig: StorageConfig(capacity=3),
    }
    if (kind := origin or annotation) in plain:
        return plain[kind]
    if kind is ColumnSet:
        return ColumnSet({}, 3, example(Metadata), np.arange(4), frozenset({("a", "b")}))
    definition, hints = schema().by_kind[kind], typing.get_type_hints(kind)
    if "" in definition.tests:
        return kind(example(kind.__orig_bases__[0]))
    return kind(**{name: example(hints[name]) for name in definition.defaults})


def plain(value):
    if isinstance(value, msgspec.Struct):
        return [type(value), *map(plain, msgspec.structs.astuple(value))]
    if dataclasses.is_dataclass(value):
        return [type(value), *map(plain, dataclasses.astuple(value))]
    if isinstance(value, list | tuple):
        return [type(value), *map(plain, value)]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return repr(value)


def test_every_command_picker_and_unit_can_travel_but_one_that_names_a_file():
    for module in pkgutil.walk_packages(rollstore.__path__, "rollstore."):
        if not module.name.startswith(("rollstore._ray", "rollstore.__main__", "rollstore.testing")):
            importlib.import_module(module.name)
    found = Schema(messages.ON_THE_WIRE, Command)
    assert set(found.problems) == {SaveSnapshot}, found.problems
    assert {*family(Command), *family(Picker), *family(Unit), Read} - set(found.by_kind) == {SaveSnapshot}
    # A server must know them all without having imported more than the package.
    program = "from rollstore._service.wire import schema; print(*schema().by_name)"
    known = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    needed = {*family(Command), *family(Picker), *family(Unit)} - {SaveSnapshot}
    assert {name_of(kind) for kind in needed if "_sharding" not in kind.__module__} <= set(known)


def test_every_field_of_every_type_arrives():
    assert len(schema().by_kind) > 50
    for kind in schema().by_kind:
        message = example(kind)
        assert plain(sent(message)) == plain(message)


def test_a_definition_that_is_not_plain_data_is_noticed():
    class Careless(msgspec.Struct):
        test: Callable[[int], bool]

    assert "is not plain data" in Schema([Careless], Command).problems[Careless]


def test_awkward_records_arrive_unchanged():
    records = [*awkward_records(), *({"tokens": np.arange(n)[::step]} for n in range(4) for step in (1, -1))]
    for some in [records, *([record] for record in records), *([record] * 3 for record in records)]:
        batch = ColumnSet(columns_of_records(some, NO_LIMITS), len(some))
        arrived = sent(batch)
        assert_same(records_of(arrived.columns, len(some)), records_of(batch.columns, len(some)))


def tree(value):
    data = msgspec.msgpack.encode(value)
    return memoryview(len(data).to_bytes(8, "little") + data)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (memoryview(pickle.dumps(messages.Ping())), "malformed"),
        (tree(["os.system", {"command": "true"}]), "does not know 'os.system'"),
        (tree(["commands.SaveSnapshot", {"path": "/nowhere/file"}]), "does not know"),
        (tree(["messages.Stop", {}]), "does not know"),
        (tree(["read.Read", {"n": 1, "of_a_later_release": 1}]), "does not know 'read.Read.of_a_later"),
        (tree(["read.Read", {"n": "1"}]), "read.Read.n has the wrong type"),
        (tree(["read.Read", {"n": 1, "picker": ["messages.Ping", {}]}]), "picker has the wrong type"),
        (tree([9, "collections:OrderedDict", [3]]), "unknown strategy in the server"),
        (tree([8, "SystemExit", ""]), "malformed"),
        (tree([5, "|O", [1], 0]), "unknown dtype"),
        (tree([5, "<i8", [1000], 0]), "malformed"),
    ],
)
def test_nothing_outside_the_closed_set_is_built(data, problem):
    with pytest.raises((MalformedError, ConfigError), match=problem):
        wire.decode(data)


def test_what_cannot_travel_is_refused_before_it_leaves():
    with pytest.raises(ConfigError, match="its path would be one that a client chose"):
        encoded(SaveSnapshot("/nowhere/file"))
    for value in (object(), print, {1, 2}, contextlib, np.empty((1, 1), object)):
        with pytest.raises(ConfigError, match="cannot go to a server"):
            encoded(Read(1, finish=value))
