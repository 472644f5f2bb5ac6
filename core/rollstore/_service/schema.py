"""The closed set of types that a message may hold, derived from their definitions.

It starts from the messages and from Rollstore's own commands, pickers and units, and follows their
annotations. So a new command or a new argument of a read travels without a change here.
"""

import dataclasses
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import msgspec
import numpy as np

from rollstore._records.column_set import ColumnSet

Test = Callable[[Any], bool]
REQUIRED = object()
_BUILT_IN = (str, bytes, bool, types.NoneType, np.ndarray, ColumnSet, Exception)
_CONTAINERS = {tuple: tuple, list: list, frozenset: frozenset, Sequence: (list, tuple)}
_NAMES_A_FILE = {"path", "file", "directory"}


class Definition(NamedTuple):
    kind: type
    defaults: dict[str, Any]  # by field, in order; REQUIRED where there is none
    tests: dict[str, Test]  # a subclass of tuple without fields has one, for the whole, under ""


def family(base: type) -> Iterator[type]:
    """The class and those of its subclasses that Rollstore itself defines."""
    if base.__module__.startswith("rollstore."):
        yield base
        subclasses: list[type] = base.__subclasses__()
        for each in subclasses:
            yield from family(each)


def _defaults(kind: type) -> dict[str, Any]:
    if issubclass(kind, msgspec.Struct):
        pairs = [(field.name, field.default) for field in msgspec.structs.fields(kind)]
    elif dataclasses.is_dataclass(kind):
        pairs = [(field.name, field.default) for field in dataclasses.fields(kind) if field.init]
    elif issubclass(kind, tuple):
        given = getattr(kind, "_field_defaults", {})
        pairs = [(name, given.get(name, REQUIRED)) for name in getattr(kind, "_fields", ())]
    else:
        raise TypeError(f"{kind.__name__} is not a Struct, a dataclass or a tuple")
    absent = (msgspec.NODEFAULT, dataclasses.MISSING)
    return {name: REQUIRED if any(value is each for each in absent) else value for name, value in pairs}


def _is_instance(kinds: type | tuple[type, ...]) -> Test:
    return lambda value: isinstance(value, kinds)


def _either(tests: list[Test]) -> Test:
    first, rest = tests[0], _either(tests[1:]) if len(tests) > 1 else None
    return first if rest is None else lambda value: first(value) or rest(value)


class Schema:
    """`problems` says, for each class that was left out, why it cannot travel."""

    def __init__(self, roots: list[type], commands: type) -> None:
        self.by_name: dict[str, Definition] = {}
        self.problems: dict[type, str] = {}
        self._seen: set[type] = set()
        for kind in roots:
            self._add(kind)
        for kind in family(commands):
            if named := _NAMES_A_FILE.intersection(kind.__struct_fields__):  # type: ignore[attr-defined]
                self.problems[kind] = f"its {min(named)} would be one that a client chose"
            else:
                self._add(kind)
        self.of_records = {
            name: self._test(annotation)
            for name, annotation in typing.get_type_hints(ColumnSet).items()
            if name not in ("columns", "length")  # `record_bytes` carries these
        }
        self.by_kind = {definition.kind: definition for definition in self.by_name.values()}

    def _add(self, kind: type) -> None:
        if kind in self._seen:
            return
        self._seen.add(kind)
        try:
            defaults, hints = _defaults(kind), typing.get_type_hints(kind)
            tests = {name: self._test(hints[name]) for name in defaults}
            for base in vars(kind).get("__orig_bases__", ()):
                if get_origin(base) is tuple:
                    tests[""] = self._test(base)
                else:  # the result of a command
                    list(map(self._test, get_args(base)))
        except (TypeError, NameError) as error:
            self.problems[kind] = str(error)
        else:
            self.by_name[name_of(kind)] = Definition(kind, defaults, tests)

    def _test(self, annotation: Any) -> Test:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation in (Any, object) or isinstance(annotation, TypeVar):
            return lambda value: True  # anything of the closed set, since nothing else is ever decoded
        if origin is Annotated:
            return self._test(arguments[0])
        if origin is Literal:
            return lambda value: isinstance(value, str | int) and value in arguments
        if origin in (typing.Union, types.UnionType):
            return _either([self._test(each) for each in arguments])
        if origin is tuple and arguments[-1:] != (...,):
            tests = [self._test(each) for each in arguments]
            return lambda value: (
                isinstance(value, tuple)
                and len(value) == len(tests)
                and all(test(item) for test, item in zip(tests, value, strict=True))
            )
        if origin in _CONTAINERS:
            kinds, item = _CONTAINERS[origin], self._test(arguments[0])
            return lambda value: isinstance(value, kinds) and all(map(item, value))  # type: ignore[arg-type]
        if origin in (dict, Mapping):
            key, item = map(self._test, arguments)
            return lambda value: (
                type(value) is dict and all(map(key, value)) and all(map(item, value.values()))
            )
        return self._test_of_class(types.NoneType if annotation is None else origin or annotation)

    def _test_of_class(self, kind: Any) -> Test:
        if kind is int or kind is float:
            return _is_instance((int, kind))
        if not isinstance(kind, type):
            raise TypeError(f"{kind!r} is not plain data")
        if kind not in _BUILT_IN:
            if not kind.__module__.startswith("rollstore."):
                raise TypeError(f"{kind.__name__} is not plain data")
            for each in family(kind):
                self._add(each)
        return _is_instance(kind)


def name_of(kind: type) -> str:
    """With its module, since two classes may share a name."""
    return f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"
